"""Rényi bounds on the subsampled Gaussian mechanism: loose, but quick and valid everywhere.

They hold for adding a unit and for removing one (Mironov et al., arXiv 1908.10530).
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

Kinds = tuple[tuple[float, float, int], ...]  # of step: a rate, a sigma, and how many are taken

_ORDERS = (
    *(1 + 2 ** (-k / 2) for k in range(40, 0, -1)),
    *sorted({float(round(2 ** (k / 3))) for k in range(3, 120)}),
)
_USUAL_ORDER = _ORDERS.index(8)
_LARGEST_EXACT_ORDER = 2**14
_ROUNDING = 1e-14  # A moment can be so close to 1 that rounding would hide the difference.


@lru_cache(maxsize=2**16)
def epsilon(kinds: Kinds, delta: float) -> float:
    """An upper bound on epsilon, by Theorem 21 of Balle et al. (arXiv 1905.09982)."""

    def bound(order: float) -> float:
        exponent = _total_moment(kinds, order) - math.log(delta) - math.log(order)
        return exponent / (order - 1) + math.log1p(-1 / order)

    return max(0.0, _at_best_order(bound))


def reach(kinds: Kinds, chance: float) -> float:
    """A size that the privacy loss, of any step or in total, exceeds with at most this chance."""
    # Chernoff's bound, with a union over both tails of each step and of the total.
    surprise = math.log(2 * (sum(steps for *_, steps in kinds) + 1) / chance)
    return _at_best_order(lambda order: (_total_moment(kinds, order) + surprise) / (order - 1))


def _total_moment(kinds: Kinds, order: float) -> float:
    return sum(steps * log_moment(rate, sigma, order) for rate, sigma, steps in kinds)


def _at_best_order(bound: Callable[[float], float]) -> float:
    """Every order gives a valid bound and high ones are slow, so just walk downhill."""
    best = bound(_ORDERS[_USUAL_ORDER])
    for orders in (_ORDERS[_USUAL_ORDER - 1 :: -1], _ORDERS[_USUAL_ORDER + 1 :]):
        for order in orders:
            if (value := bound(order)) >= best:
                break
            best = value
    return best


@lru_cache(maxsize=2**16)
def log_moment(rate: float, sigma: float, order: float) -> float:
    """An upper bound on log E[exp((order - 1) * loss)] for one step."""
    unsampled = order * (order - 1) / (2 * sigma**2)
    if rate == 1:
        return unsampled
    if 2 <= order <= _LARGEST_EXACT_ORDER:
        return _exact_log_moment(rate, sigma, int(order))
    # The moment is convex in the mixture, and that is nearly exact when there is little noise.
    return float(np.logaddexp(math.log1p(-rate), math.log(rate) + unsampled)) + _ROUNDING


def _exact_log_moment(rate: float, sigma: float, order: int) -> float:
    """The binomial sum of Opacus's `compute_rdp`, whose Python loop would dominate calibration."""
    hits = np.arange(1, order + 1)
    log_ways = np.log((order + 1 - hits) / hits).cumsum()
    log_chance = log_ways + hits * math.log(rate) + (order - hits) * math.log1p(-rate)
    # Summing only the excess over 1, which takes two hits, keeps a moment near 1 precise.
    exponent = (hits * (hits - 1))[1:] / (2 * sigma**2)
    log_excess = log_chance[1:] + exponent + np.log(-np.expm1(-exponent))
    return float(np.logaddexp.reduce(log_excess, initial=0.0))
