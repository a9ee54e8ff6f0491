"""From guesses at fair coins to a lower bound on epsilon (Steinke et al., arXiv 2305.08846).

It assumes only that the coins are independent, that each decides one unit of the data, and that the
scores come from what the mechanism released. Nothing is assumed about the noise.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit
from scipy.stats import binom

CONFIDENCE = 0.95

# The shares of all canaries that are guessed heads and tails: those with the highest and the lowest
# scores. They are fixed beforehand, and share the chance of a false alarm equally. Two guess no
# tails, since a canary that was never sampled looks like one that is absent.
_BETS = ((1 / 128, 0), (1 / 32, 0), (1 / 16, 1 / 16), (1 / 4, 1 / 4))
_PRECISION = 1e-4


@dataclass(frozen=True)
class Bound:
    epsilon: float
    guesses: int
    right: int


def lower_bound(scores: np.ndarray, coins: np.ndarray, delta: float) -> Bound:
    """A mechanism that is (epsilon, delta)-private gives one above epsilon at most 1 time in 20."""
    ranked, count = coins[np.argsort(scores, kind="stable")], len(coins)
    bounds = []
    for heads, tails in _guess_counts(count):
        right = int(ranked[count - heads :].sum() + (~ranked[:tails]).sum())
        bounds.append(Bound(_refuted(count, heads + tails, right, delta), heads + tails, right))
    return max(bounds, key=lambda bound: (bound.epsilon, bound.guesses))


def ceiling(canaries: int, delta: float) -> float:
    """The bound if every guess is right."""
    return max(_refuted(canaries, sum(n), sum(n), delta) for n in _guess_counts(canaries))


def p_value(canaries: int, guesses: int, right: int, epsilon: float, delta: float) -> float:
    """An upper bound on the chance of so many right guesses, under (epsilon, delta)."""
    at_least = binom.sf(np.arange(right, -1, -1) - 1, guesses, expit(epsilon))
    slopes = (at_least[1:] - at_least[0]) / np.arange(1, right + 1)
    return min(1.0, float(at_least[0] + 2 * canaries * delta * slopes.max(initial=0)))


def _guess_counts(canaries: int) -> list[tuple[int, int]]:
    return [(int(canaries * heads), int(canaries * tails)) for heads, tails in _BETS]


def _refuted(canaries: int, guesses: int, right: int, delta: float) -> float:
    """The largest epsilon that the guesses rule out, or 0."""
    low, high = 0.0, float(np.log1p(guesses))
    while high - low > _PRECISION:
        middle = (low + high) / 2
        if p_value(canaries, guesses, right, middle, delta) <= (1 - CONFIDENCE) / len(_BETS):
            low = middle
        else:
            high = middle
    return low
