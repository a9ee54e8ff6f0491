"""Refusing input far beyond any real use, before it takes time or memory.

docs/experiment.md states each limit. Those of tables are in data/tables/limits.py.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from fedsim.errors import InputError

EPOCHS, STEPS = 100_000, 1_000_000  # of one training
DRAWS = 500 * 10**6  # examples in one training, whose order takes 16 bytes for each
PRIVATE_ROUNDS = 1_000_000  # the budget is planned round by round, before the first
PARTS = 1_000  # of a built-in model: layers, blocks in a stage, or components
SEEDS = 1_000
ARMS = 10_000
NESTING = 50
DIGITS = 100  # of a whole number in the settings
FLOAT32 = 3.4e38
SETTINGS_BYTES = 100 * 10**6

TOO_DEEP = f"it is nested more than {NESTING} levels deep, which is the limit"
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check(place: object, count: int, limit: int, unit: str, cure: str = "Use fewer.") -> None:
    if count > limit:
        raise InputError(f"{place}: {count:,} {unit} are more than the limit of {limit:,}. {cure}")


def check_factor(name: str, value: object) -> None:
    """For a number that torch will apply to float32 weights. Infinity is a float32 too."""
    is_large = type(value) is float and FLOAT32 < abs(value) < math.inf
    if is_large or (type(value) is int and abs(value) >= 2**63):
        raise InputError(f"{name} is past the limit of {FLOAT32:g}, or 2^63 for a whole number")


def check_memory(place: object, size: int, what: str, cure: str) -> None:
    if lack := lack_of_memory(size):
        raise InputError(f"{place}: {what} {lack}. {cure}")


def lack_of_memory(size: int) -> str | None:
    """`size` is the least that something takes, in bytes, so that what could work is let in."""
    if size <= memory():
        return None
    return (
        f"would take at least {size / 1e9:,.1f} GB, and the limit is the {memory() / 1e9:,.1f} GB "
        "of memory here"
    )


@cache
def memory() -> float:
    """The machine's, or less in a container or under `ulimit -v`. Windows does not say."""
    if os.name != "posix":
        return math.inf
    import resource

    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    sizes.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # it is absent, or says "max"
            sizes.append(int(Path(file).read_text()))
    return min(size for size in sizes if size > 0)


@contextmanager
def nesting() -> Iterator[None]:
    """For parsers that recurse. Too deep a file is then a ValueError, as any other bad one is."""
    try:
        yield
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
