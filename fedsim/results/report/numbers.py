"""Numbers as a reader wants them."""

import math

from fedsim.privacy.guarantee import rounded_up
from fedsim.results.metrics import MISSING


def number(value: float | None) -> str:
    return MISSING if value is None or math.isnan(value) else f"{value:.4g}"


def epsilon(value: float | None, digits: int = 4) -> str:
    return MISSING if value is None or math.isnan(value) else rounded_up(value, digits)


def count(value: float | None, noun: str = "") -> str:
    """As in "1,000", "1 client" or "2 clients"."""
    if value is None or math.isnan(value):
        return MISSING
    plural = "s" if noun and value != 1 else ""
    return f"{value:,.0f} {noun}{plural}".strip()


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def byte_unit(size: float) -> tuple[int, str]:
    """The largest of which `size` is one or more."""
    power = min(4, int(math.log10(max(size, 1))) // 3)
    return 1000**power, ("bytes", "kB", "MB", "GB", "TB")[power]
