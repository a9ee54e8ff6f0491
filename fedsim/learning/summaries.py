"""The extremes, moments and exact percentiles of many values.

A run takes them every round, so they must be cheap: values go to the host in one transfer, and of
a large group only those near a percentile are sorted.
"""

import math
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsim.learning.flat import flatten

STATISTICS = ("min", "max", "mean", "std")
# The median of a normal distribution, and one, two and three deviations to either side.
PERCENTILES = (0.13, 2.28, 15.87, 50.0, 84.13, 97.72, 99.87)

_BINS = 2048


def on_host(tensors: Collection[Tensor]) -> list[np.ndarray]:
    """Each tensor as a flat array of float32 or float64, all moved in one transfer."""
    flat = flatten(tensor.to_dense() for tensor in tensors).cpu()
    if flat.is_complex():
        raise ValueError("Complex values have no order, so no statistics. Measure their abs().")
    if flat.dtype != torch.float64:  # numpy has no bfloat16, and float32 would round integers
        flat = flat.float() if flat.is_floating_point() else flat.double()
    values = flat.numpy()
    bounds = accumulate((tensor.numel() for tensor in tensors), initial=0)
    return [values[start:end] for start, end in pairwise(bounds)]


class Summary(NamedTuple):
    statistics: dict[str, float]
    size: int
    zeros: int


def summarise(
    pieces: Collection[np.ndarray],
    statistics: Sequence[str] = STATISTICS,
    percentiles: Sequence[float] = PERCENTILES,
) -> Summary:
    values = np.concatenate([np.empty(0, np.float32), *pieces])
    names = [*statistics, *(f"percentile/{index}" for index in range(len(percentiles)))]
    low, high = (float(values.min()), float(values.max())) if len(values) else (math.nan, math.nan)
    if math.isnan(low):
        numbers = [math.nan] * len(names)
    else:
        known = {"min": low, "max": high, **_moments(values)}
        numbers = [known[name] for name in statistics]
        numbers += _percentiles(values, percentiles, low, high)
    zeros = int(np.count_nonzero(values == 0))
    return Summary(dict(zip(names, numbers, strict=True)), len(values), zeros)


def _moments(values: np.ndarray) -> dict[str, float]:
    # einsum, since `@` would wake the threads of numpy's BLAS, which then fight torch's.
    with np.errstate(invalid="ignore", over="ignore"):
        deviations = values.astype(np.float64)
        mean = float(np.einsum("i->", deviations)) / len(values)
        deviations -= mean
        variance = float(np.einsum("i,i->", deviations, deviations)) / len(values)
    return {"mean": mean, "std": math.sqrt(variance)}


def _percentiles(
    values: np.ndarray, levels: Sequence[float], low: float, high: float
) -> list[float]:
    positions = [level / 100 * (len(values) - 1) for level in levels]
    ranks = np.array([(math.floor(at), math.ceil(at)) for at in positions], dtype=np.intp)
    neighbours = _at_ranks(values, ranks, low, high).tolist()
    # Unlike `below + share * (above - below)`, this keeps an infinity from turning into NaN.
    return [
        below if below == above else (1 - at % 1) * below + at % 1 * above
        for at, (below, above) in zip(positions, neighbours, strict=True)
    ]


def _at_ranks(values: np.ndarray, ranks: np.ndarray, low: float, high: float) -> np.ndarray:
    """Exactly `np.sort(values)[ranks]`, from sorting only the histogram bins that hold a rank.

    On AMD's Zen 4, where numpy's AVX-512 sort is slow, this is several times faster than a sort.
    """
    if len(values) < _BINS or not 1e-30 < high - low < 1e30:  # few, or scaling would overflow
        return np.sort(values)[ranks]
    bins = ((values - low) * (_BINS / (high - low))).astype(np.intp)
    counts = np.bincount(bins)
    rank_bins = counts.cumsum().searchsorted(ranks, side="right")
    is_kept = np.zeros(len(counts), dtype=bool)
    is_kept[rank_bins] = True
    dropped_below = np.where(is_kept, 0, counts).cumsum()[rank_bins]
    return np.sort(values[is_kept.take(bins)])[ranks - dropped_below]
