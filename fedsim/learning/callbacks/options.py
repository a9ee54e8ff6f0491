"""Checks of the options that the built-in callbacks are made with."""

from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

from fedsim.errors import InputError


def count(key: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{key}: {value!r} is not a count. Give a whole number, 1 or more.")
    return int(value)


def number(key: str, value: Any, *, may_be_zero: bool = False) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and (value > 0 or (may_be_zero and value == 0))):
        wanted = "0 or more" if may_be_zero else "above 0"
        raise InputError(f"{key}: {value!r} will not do. Give a number, {wanted}.")
    return float(value)


def file_path(key: str, value: Any) -> Path:
    if not isinstance(value, str | PathLike) or not Path(value).name:
        raise InputError(f"{key}: {value!r} is not a path. Give a name to write to.")
    return Path(value)
