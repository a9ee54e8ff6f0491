"""Small panels of percentiles over the rounds, laid out here and drawn by the page's template.

A report has dozens of them, and matplotlib would spend most of the report's time on their axes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator

LOG_GROWTH = 1000  # past this growth, a linear axis flattens the rounds before it

_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 184, 8, 94  # of the axes, in a panel of 192 by 112 points
_STEPS = [1, 2, 5, 10]

Scale = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Panel:
    """Places are in points from the top left. A path is the `d` of an SVG path."""

    title: str
    colour: str
    bands: list[str]
    median: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_logarithmic: bool


def panel(title: str, rounds: np.ndarray, percentiles: np.ndarray, colour: str) -> Panel:
    """`percentiles` is (7, rounds), from lowest to highest. NaN leaves a gap."""
    if len(rounds) == 1:  # a band needs some width to be seen
        rounds, percentiles = rounds + np.array([-0.2, 0.0]), percentiles.repeat(2, axis=1)
    reach = np.nan_to_num(np.abs(percentiles)).max(axis=0)
    reach = reach[reach > 0]
    is_logarithmic = bool(len(reach) and reach.max() > LOG_GROWTH * reach[0])
    values, height = _logarithmic(reach) if is_logarithmic else _linear(percentiles)
    last = 1.02 * max(rounds.max(), 1)
    marked = MaxNLocator(3, integer=True, steps=_STEPS).tick_values(0, last)

    def across(at: np.ndarray) -> np.ndarray:
        return _LEFT + (_RIGHT - _LEFT) * at / last

    def down(value: np.ndarray) -> np.ndarray:
        return _BOTTOM + (_TOP - _BOTTOM) * height(value)

    x, y = across(rounds), down(percentiles)
    return Panel(
        title,
        colour,
        bands=[_path(x, lower, upper) for lower, upper in zip(y[:3], y[:3:-1], strict=True)],
        median=_path(x, y[3]),
        x_ticks=[
            (round(float(across(at)), 2), f"{at:,.0f}") for at in np.array(marked) if at <= last
        ],
        y_ticks=[(round(float(down(value)), 2), f"{value:zg}") for value in values],
        is_logarithmic=is_logarithmic,
    )


def _linear(percentiles: np.ndarray) -> tuple[np.ndarray, Scale]:
    """The ticks, and the scale from a value to its share of the axes' height."""
    low, high = np.nanmin(percentiles), np.nanmax(percentiles)
    margin = 0.05 * ((high - low) or abs(high) or 1)
    low, high = low - margin, high + margin
    ticks = np.array(MaxNLocator(4, steps=_STEPS).tick_values(low, high))
    return ticks[(low <= ticks) & (ticks <= high)], lambda value: (value - low) / (high - low)


def _logarithmic(reach: np.ndarray) -> tuple[np.ndarray, Scale]:
    """Powers of ten, mirrored below zero, and linear within the first round's reach."""
    low, high = np.floor(np.log10(reach[0])), np.ceil(np.log10(reach.max()))
    ticks = 10.0 ** (low + np.ceil((high - low) / 2) * np.arange(1, 3))

    def decades(value: np.ndarray) -> np.ndarray:
        return np.sign(value) * (np.log10(np.abs(value) + 10.0**low) - low)

    return np.array([*-ticks[::-1], 0, *ticks]), lambda v: (1 + decades(v) / decades(ticks[1])) / 2


def _path(x: np.ndarray, there: np.ndarray, back: np.ndarray | None = None) -> str:
    """Along `there` and, for a band, home along `back`. Each unbroken stretch is a part."""
    known = np.flatnonzero(np.isfinite(there if back is None else there + back))
    parts = []
    for places in filter(len, np.split(known, np.flatnonzero(np.diff(known) > 1) + 1)):
        points = [*zip(x[places].tolist(), there[places].tolist(), strict=True)]
        if back is not None:
            points += zip(x[places[::-1]].tolist(), back[places[::-1]].tolist(), strict=True)
        parts.append("M" + " ".join(f"{across:.2f},{down:.2f}" for across, down in points))
    return " ".join(parts)
