"""From canaries' scores to a lower bound on epsilon, for a mechanism with Gaussian noise.

Such a mechanism trades an adversary's two errors as two Gaussians do that are `mu` deviations
apart. Right guesses at fair coins rule out small values of mu (Mahloujifar, Melis and Chaudhuri,
arXiv 2410.22235, Algorithm 3), and mu gives epsilon.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from fedsim.privacy.accounting.subsampled_gaussian import gaussian_epsilon

# The chances of a false alarm, which make one in 20.
_BY_GUESSES, _BY_FIT = 0.049, 0.001
# The shares of all canaries that are guessed heads and tails: those with the highest and the lowest
# scores. They are fixed beforehand, and share their chance of a false alarm equally. Two guess no
# tails, since a canary that was never sampled looks like one that is absent.
_BETS = ((1 / 128, 0), (1 / 32, 0), (1 / 32, 1 / 32), (1 / 16, 1 / 16), (1 / 4, 1 / 4))
_PRECISION, _LARGEST_MU = 1e-4, 16.0
_NORMAL = NormalDist()


@dataclass(frozen=True)
class Bound:
    epsilon: float
    guesses: int
    right: int


def lower_bound(scores: np.ndarray, coins: np.ndarray, delta: float) -> Bound:
    """It assumes nothing of the scores, but that they come from what the mechanism released."""
    ranked, count = coins[np.argsort(scores, kind="stable")], len(coins)
    bounds = []
    for heads, tails in _guess_counts(count):
        right = int(ranked[count - heads :].sum() + (~ranked[:tails]).sum())
        bounds.append(Bound(_refuted(count, heads + tails, right, delta), heads + tails, right))
    return max(bounds, key=lambda bound: (bound.epsilon, bound.guesses))


def fitted_bound(scores: np.ndarray, coins: np.ndarray, delta: float) -> float:
    """From how far heads lie above tails. It takes the scores to be independent and Gaussian, as a
    sound mechanism makes them, and so notices a smaller loss of noise than guesses can.
    """
    heads, tails = scores[coins], scores[~coins]
    if not (deviation := math.sqrt((heads.var(ddof=1) + tails.var(ddof=1)) / 2)):
        return 0.0  # the guesses tell all that there is
    mu = min(float(heads.mean() - tails.mean()) / deviation, _LARGEST_MU)
    error = math.sqrt(1 / len(heads) + 1 / len(tails) + mu**2 / (2 * len(scores)))
    return gaussian_epsilon(mu + _NORMAL.inv_cdf(_BY_FIT) * error, delta)


def ceiling(canaries: int, delta: float) -> float:
    """The bound if every guess is right."""
    return max(_refuted(canaries, sum(n), sum(n), delta) for n in _guess_counts(canaries))


def rules_out(mu: float, canaries: int, guesses: int, right: int, chance: float) -> bool:
    """Whether, at this mu, so many right guesses are less likely than `chance`.

    If they were as likely, runs with one fewer right would have to be likely too, and so on down.
    `hits` and `misses` add up the least that a canary's chances of each then come to.
    """
    hits, misses = chance * right / canaries, chance * (guesses - right) / canaries
    for count in reversed(range(right)):
        least = _NORMAL.cdf(_NORMAL.inv_cdf(hits) - mu)
        if least <= misses:
            return False
        hits, misses = hits + count / (guesses - count) * (least - misses), least
        if hits + misses > guesses / canaries:  # its chance of being guessed at all
            return True
    return False


def _guess_counts(canaries: int) -> list[tuple[int, int]]:
    return [(int(canaries * heads), int(canaries * tails)) for heads, tails in _BETS]


def _refuted(canaries: int, guesses: int, right: int, delta: float) -> float:
    """The epsilon of the largest mu that the guesses rule out, or 0."""
    low, high = 0.0, _LARGEST_MU
    while high - low > _PRECISION:
        middle = (low + high) / 2
        if rules_out(middle, canaries, guesses, right, _BY_GUESSES / len(_BETS)):
            low = middle
        else:
            high = middle
    return gaussian_epsilon(low, delta)
