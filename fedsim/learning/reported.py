"""Numbers that a method, a strategy or a callback reports. Each becomes a column of a run."""

import logging
from collections.abc import Mapping
from functools import cache
from itertools import filterfalse
from numbers import Real
from typing import Any

from torch import Tensor

MOST_NAMES = 100


logger = logging.getLogger(__name__)


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and 0 < len(name) <= 100


def check_names(reported: Mapping[Any, Any]) -> None:
    if len(reported) > MOST_NAMES:
        raise ValueError(f"metrics has {len(reported):,} names, and the limit is {MOST_NAMES}")
    for name in filterfalse(_is_name, reported):
        raise ValueError(f"a name in metrics should be text of 1 to 100 characters, not {name!r}")


def numbers(reported: Mapping[Any, Any]) -> dict[str, float]:
    """The entries that a column can hold. Callbacks and strategies may keep others there too."""
    found: dict[str, float] = {}
    for name, value in reported.items():
        value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        if isinstance(value, Real) and _is_name(name) and len(found) < MOST_NAMES:
            found[name] = float(value)
        else:
            warn_of_unrecorded()
    return found


@cache
def warn_of_unrecorded() -> None:
    logger.warning(
        "Some of your metrics are not recorded. A run keeps single numbers under short names, "
        "and at most %d from its clients and as many from its server.",
        MOST_NAMES,
    )
