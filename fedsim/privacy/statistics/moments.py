"""The server's half of private counts, means and deviations, for columns of unknown range.

A histogram over fixed, signed powers of 4 finds each column's magnitude. A second, of even bins,
narrows that to a window. Values are then clipped to the window, and their moments summed. Each
query depends only on the noised answers before it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedsim.privacy.statistics.queries import Ask, Histograms, Moments, Noised
from fedsim.randomness import stream

STEPS = 3
SIGNIFICANT = 4.0  # deviations of noise, which one empty bin in 30,000 passes

_POWERS = 4.0 ** np.arange(-15, 27)  # from 1e-9 to 4e15
_EDGES = np.concatenate([-_POWERS[::-1], _POWERS])
_FEWEST_BINS, _MOST_BINS = 12, 384
_OFF_CENTRE = 0.25  # in radii: how far a mean usually lies from its window's centre
_REDRAWS = 200

Window = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    count: float  # of the units that have a value
    mean: float
    deviation: float  # never less than the noise lets one tell from 0


def magnitudes(columns: Sequence[int]) -> Histograms:
    """The first query."""
    return Histograms(columns=list(columns), edges=[_EDGES.tolist()] * len(columns))


def estimate_moments(ask: Ask, columns: Sequence[int]) -> list[Estimate | None]:
    """In `STEPS` queries. None for a column that the noise hides, or in which only zeros show."""
    read, sums = ask_for_moments(ask, columns)
    return read(sums)


def ask_for_moments(
    ask: Ask, columns: Sequence[int]
) -> tuple[Callable[[Noised], list[Estimate | None]], Noised]:
    """The last answer, and the function that reads it."""
    found = ask(first := magnitudes(columns))
    rough = [_rough_window(counts, found.deviation) for counts in found.by_column(first)]
    grids = [np.linspace(*(each or (-1.0, 1.0, 2))) for each in rough]
    second = Histograms(columns=list(columns), edges=[grid[1:-1].tolist() for grid in grids])
    found = ask(second)
    windows = [
        seen and _window(grid, counts, found.deviation)
        for seen, grid, counts in zip(rough, grids, found.by_column(second), strict=True)
    ]
    lows, highs = np.array([window or (-1, 1) for window in windows]).T
    last = Moments(
        columns=list(columns),
        centres=((lows + highs) / 2).tolist(),
        radii=((highs - lows) / 2).tolist(),
    )

    def read(sums: Noised) -> list[Estimate | None]:
        each = zip(windows, sums.by_column(last), last.centres, last.radii, strict=True)
        return [
            _estimate(own, centre, radius, sums.deviation) if window else None
            for window, own, centre, radius in each
        ]

    return read, ask(last)


def _rough_window(counts: np.ndarray, noise: float) -> tuple[float, float, int] | None:
    """Its two ends, and how many edges to give its bins: more rows can fill more."""
    if (fullest := _fullest(counts, noise, longest=3)) is None:
        return None
    filled = [fullest[0], fullest[1] - 1, *np.flatnonzero(counts > SIGNIFICANT * noise)]
    first, end = min(filled), max(filled) + 1
    if (first, end) == (len(_POWERS), len(_POWERS) + 1):
        return None
    bounds = np.concatenate([[4 * _EDGES[0]], _EDGES, [4 * _EDGES[-1]]])
    low, high = float(bounds[first]), float(bounds[end])
    clarity = counts[slice(*fullest)].sum() / noise if noise else math.inf
    bins = int(np.clip(clarity**2 / 6, _FEWEST_BINS, _MOST_BINS))
    return 2 * low - high, 2 * high - low, bins + 1  # with room for what the noise hid


def _window(grid: np.ndarray, counts: np.ndarray, noise: float) -> Window | None:
    """None if the counts show that the first histogram's find was only noise."""
    if (fullest := _fullest(counts, noise, least=SIGNIFICANT / 2)) is None:
        return float(grid[0]), float(grid[-1])
    runs = [fullest]  # and then any others: a second peak, or a long tail
    while lower := _fullest(counts[: runs[0][0]], noise):
        runs.insert(0, lower)
    while higher := _fullest(counts[(past := runs[-1][1]) :], noise):
        runs.append((past + higher[0], past + higher[1]))
    first, end = runs[0][0], runs[-1][1]
    if end - first == 1 and (first == 0 or end == len(counts) or grid[first] <= 0 < grid[end]):
        return None
    # Of a bell curve, the fullest run reaches 1.4 deviations each way. This doubles it.
    low = min(1.5 * first - end / 2 for first, end in runs)
    high = max(1.5 * end - first / 2 for first, end in runs)
    width = grid[1] - grid[0]
    return float(grid[0] + low * width), float(grid[0] + high * width)


def _fullest(
    counts: np.ndarray, noise: float, longest: int = _MOST_BINS, least: float = SIGNIFICANT
) -> tuple[int, int] | None:
    """The run of bins that stands out most from the noise, if one does."""
    if not len(counts):
        return None
    totals = np.append(0, counts.cumsum())
    firsts, ends = np.triu_indices(len(totals), 1)
    heights = (totals[ends] - totals[firsts]) / np.sqrt(ends - firsts)
    best = np.where(ends - firsts <= longest, heights, -np.inf).argmax()
    return (int(firsts[best]), int(ends[best])) if heights[best] > least * noise else None


def _estimate(sums: np.ndarray, centre: float, radius: float, noise: float) -> Estimate:
    count, total, squares = sums.tolist()
    count = max(count, noise, 1e-9)
    error = noise / count
    mean = float(np.clip(total / count / (1 + (error / _OFF_CENTRE) ** 2), -1, 1))
    variance = min(max((squares / count + 1) / 2 - mean**2, error / 2), 1)
    return Estimate(count, centre + radius * mean, radius * math.sqrt(variance))


def noise_errors(read: Callable[..., dict[str, float]], *answers: Noised) -> dict[str, float]:
    """How far the noise moves each figure, as a standard error. This only adds more of it to the
    answers and reads them again, so it is post-processing.
    """
    rng = stream(0, "standard errors")

    def redrawn(each: Noised) -> Noised:
        return Noised(rng.normal(each.vector, each.deviation), each.deviation)

    draws = [read(*map(redrawn, answers)) for _ in range(_REDRAWS)]
    known = {name: [d[name] for d in draws if not math.isnan(d[name])] for name in draws[0]}
    # From quantiles, as a ratio's tails are heavy.
    spans = {name: np.quantile(each, [0.1587, 0.8413]) for name, each in known.items() if each}
    return {name: float(high - low) / 2 for name, (low, high) in spans.items()}
