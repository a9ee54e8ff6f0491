"""The types of the built-in methods' options. A slip in one is refused before any data is read."""

import math
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any, get_args

from fedsim import limits
from fedsim.errors import InputError


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _up_to(most: int) -> tuple[str, Callable[[Any], bool]]:
    return f"1 or more, and at most {most:,}", lambda n: type(n) is int and 1 <= n <= most


Count = Annotated[int, *_up_to(limits.EPOCHS)]
Components = Annotated[int, *_up_to(limits.PARTS)]
Positive = Annotated[float, "a number above 0", lambda value: _is_number(value) and value > 0]
NonNegative = Annotated[float, "a number, 0 or more", _is_number]
Name = Annotated[str, "a layer's name", lambda value: type(value) is str]


def check_option(name: str, value: Any, kind: Any) -> None:
    if type(None) in (choices := get_args(kind)):
        kind = None if value is None else choices[0]
    words, holds = getattr(kind, "__metadata__", ("", None))
    if holds and not holds(value):
        raise InputError(f"{name} should be {words}, not {value!r}")
    if holds:
        limits.check_factor(name, value)


def check_options(method: Any) -> None:
    for field in fields(method):
        check_option(field.name, getattr(method, field.name, None), field.type)
