"""What Poisson-subsampled Skellam noise spends. docs/secure-aggregation.md has the proof.

The clip is scaled to `SCALE`, and a noise multiplier sigma means a variance of `(sigma * SCALE)^2`.
"""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from fedsim.errors import InputError
from fedsim.privacy.accounting.per_client import Accounts
from fedsim.privacy.accounting.rdp import Kinds

SCALE = 2**15
LEAST_NOISE, MOST_NOISE = 1e-3, 1e4

Kind = tuple[float, float, int | None]  # of step: rate, sigma, coordinates; None for Gaussian noise

_ORDERS = np.array([*range(2, 64), *(round(2 ** (k / 8)) for k in range(48, 97))])
_ROUNDING = 1 + 1e-9


def sensitivities(coordinates: int) -> tuple[float, float]:
    """In the 1-norm and the 2-norm. Rounding moves each of two sums by up to 1/2 a coordinate."""
    root = math.sqrt(coordinates)
    return root * (SCALE + root), SCALE + root


def divergence(order: np.ndarray, variance: float, d1: float, d2: float) -> np.ndarray:
    """Rényi's, at integer orders (Agarwal, Kairouz and Liu, arXiv 2110.04995, corollary 3.6)."""
    excess = ((2 * order - 1) * d2**2 + 6 * d1) / (4 * variance**2)
    return order * d2**2 / (2 * variance) + np.minimum(excess, 3 * d1 / (2 * variance))


def subsampled(rate: float, order: int, divergences: np.ndarray) -> float:
    """The divergence at `order`, from those without sampling at the orders from 2 up."""
    if rate == 1:
        return float(divergences[order - 2])
    hits = np.arange(1, order + 1)
    log_ways = np.log((order + 1 - hits) / hits).cumsum()
    log_chance = log_ways + hits * math.log(rate) + (order - hits) * math.log1p(-rate)
    # Summing only the excess over 1, which takes two hits, keeps a moment near 1 precise.
    exponent = (hits[1:] - 1) * divergences[: order - 1]
    log_excess = log_chance[1:] + exponent + np.log(-np.expm1(-exponent))
    return float(np.logaddexp.reduce(log_excess, initial=0.0)) / (order - 1)


@lru_cache(maxsize=2**12)
def _one_step(rate: float, sigma: float, coordinates: int | None) -> np.ndarray:
    orders = np.arange(2, _ORDERS[-1] + 1)
    if coordinates is None:
        whole = orders / (2 * sigma**2)
    else:
        whole = divergence(orders, (sigma * SCALE) ** 2, *sensitivities(coordinates))
    return np.array([subsampled(rate, order, whole) for order in _ORDERS.tolist()])


def epsilon(spend: Mapping[Kind, int], delta: float) -> float:
    """For so many steps of each kind, by theorem 21 of Balle et al. (arXiv 1905.09982)."""
    taken = {kind: steps for kind, steps in spend.items() if steps and kind[0]}
    if not taken or min(sigma for _, sigma, _ in taken) < LEAST_NOISE:
        return math.inf if taken else 0.0
    total = sum(steps * _one_step(q, min(s, MOST_NOISE), d) for (q, s, d), steps in taken.items())
    bounds = total + np.log1p(-1 / _ORDERS) - np.log(delta * _ORDERS) / (_ORDERS - 1)
    return max(0.0, float(bounds.min()) * _ROUNDING)


def _gaussian(kinds: Kinds) -> dict[Kind, int]:
    return {(rate, sigma, None): steps for rate, sigma, steps in kinds}


def calibrate(
    rate: float, coordinates: int, steps: int, budget: float, delta: float, beside: Kinds = ()
) -> float:
    """The least noise multiplier, to 0.03%, that stays within the budget."""
    low, high = LEAST_NOISE, MOST_NOISE
    if epsilon({(rate, high, coordinates): steps} | _gaussian(beside), delta) > budget:
        raise InputError(f"privacy.epsilon: shared noise cannot reach {budget:g}. Raise it.")
    for _ in range(16):
        middle = math.sqrt(low * high)
        fits = epsilon({(rate, middle, coordinates): steps} | _gaussian(beside), delta) <= budget
        low, high = (low, middle) if fits else (middle, high)
    return high


class SkellamAccounts(Accounts):
    def __init__(
        self,
        rates: ArrayLike,
        sigmas: ArrayLike,
        delta: float,
        coordinates: int,
        beside: Kinds = (),
    ) -> None:
        super().__init__(rates, sigmas, delta, beside)
        self._coordinates = coordinates

    def _epsilon(self, kind: int, steps: int) -> float:
        rate, sigma = self._kinds[kind]
        return epsilon(
            _gaussian(self._beside) | {(rate, sigma, self._coordinates): steps}, self._delta
        )

    _ceiling = _epsilon  # which is quick, and the Gaussian's would be no bound
