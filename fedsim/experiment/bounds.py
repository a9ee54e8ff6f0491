"""Holding settings to a depth and a size of number that the rest of the code can take."""

import re
import tomllib
from typing import Any

from fedsim import limits
from fedsim.errors import InputError

_STRING_OR_COMMENT = re.compile(r""""(?:\\.|[^"\\\n])*+"|'[^'\n]*'|#.*""")
# tomllib's time and memory grow with the square of a dotted key's parts.
_LONG_KEY = re.compile(rf"\.(?:[ \t]*+[\w-]++[ \t]*+\.){{{limits.NESTING}}}")
_TOO_LONG = f"a whole number has more than {limits.DIGITS} digits, which is the limit"


def parse_toml(text: str) -> dict[str, Any]:
    bare = _STRING_OR_COMMENT.sub("x", text)
    if _LONG_KEY.search(bare):
        raise InputError(f"{limits.TOO_DEEP}.")
    if re.search(f"(?<![0-9.])[0-9]{{{limits.DIGITS + 1}}}", bare):
        raise InputError(f"{_TOO_LONG}.")
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{limits.TOO_DEEP}.") from None
    check_bounds(table)
    return table


def check_bounds(settings: Any, keys: tuple[str, ...] = (), depth: int = 0) -> None:
    if type(settings) is int and abs(settings) >= 10**limits.DIGITS:
        raise InputError(f"{'.'.join(keys)}: {_TOO_LONG}.")
    if depth > limits.NESTING:
        raise InputError(f"{'.'.join(keys[:2]):.60}: {limits.TOO_DEEP}.")
    if isinstance(settings, dict):
        for key, value in settings.items():
            check_bounds(value, (*keys, str(key)), depth + 1)
    elif isinstance(settings, list | tuple):
        for value in settings:
            check_bounds(value, keys, depth + 1)
