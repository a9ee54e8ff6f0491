"""Buffered linear Toeplitz (BLT) noise: McMahan, Xu and Zhang, arXiv 2408.08868.

The rounds' clipped sums x are released as `x + C^-1 z`, which is post-processing of `C x + z`.
That is one Gaussian mechanism, even though each x depends on earlier releases (Denisov et al.,
arXiv 2202.08312, theorem 2.1). C is lower triangular, with c[t] on its t-th diagonal.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedsim.privacy.accounting import subsampled_gaussian as gaussian
from fedsim.privacy.accounting.rdp import Kinds

_BUFFERS = 3


@dataclass(frozen=True)
class Participation:
    separation: int  # the fewest rounds from one of a client's turns to its next
    most_turns: int | None = None


@dataclass(frozen=True)
class Toeplitz:
    """`c[0] = 1`, and `c[t] = sum(omega * theta^(t-1))`. With no buffers, noise is independent."""

    theta: tuple[float, ...] = ()
    omega: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if not (all(0 <= x <= 1 for x in (*self.theta, *self.omega)) and sum(self.omega) <= 1):
            raise ValueError("the sensitivity is known only if c is non-negative and never rises")

    def coefficients(self, rounds: int) -> np.ndarray:
        powers = np.power(self.theta, np.arange(max(0, rounds - 1))[:, None])
        return np.append(1.0, powers @ np.array(self.omega))[:rounds]

    def sensitivity(self, rounds: int, participation: Participation) -> float:
        """In clips. A client does most by taking its turns as early as it may (Kalinin and Lampert,
        arXiv 2405.13763, theorem 2).
        """
        apart, c = participation.separation, self.coefficients(rounds)
        by_turn = np.pad(c, (0, -rounds % apart)).reshape(-1, apart).cumsum(axis=0)
        if turns := participation.most_turns:
            by_turn[turns:] -= by_turn[:-turns].copy()
        return float(np.linalg.norm(by_turn.ravel()[:rounds]))

    def prefix_error(self, rounds: int) -> float:
        """The root mean square, over the rounds, of the noise that the model holds by then."""
        from scipy.signal import lfilter

        # As a power series, c is 1 + sum(omega x / (1 - theta x)), a ratio of two polynomials.
        below = np.atleast_1d(np.poly(self.theta))
        above = below + sum(
            weight * np.append(0, np.poly(np.delete(self.theta, place)))
            for place, weight in enumerate(self.omega)
        )
        held = lfilter(below, above, np.ones(rounds))
        return math.sqrt(np.square(held).cumsum().mean())

    @classmethod
    def fitted(cls, rounds: int, participation: Participation) -> "Toeplitz":
        """For the least error at a given epsilon. A poor fit costs accuracy, and never privacy."""
        from scipy.optimize import minimize
        from scipy.special import expit, logit, softmax

        def made(free: np.ndarray) -> Toeplitz:
            omega = softmax(np.append(free[_BUFFERS:], 0))[:-1]
            return cls(tuple(expit(free[:_BUFFERS]).tolist()), tuple(omega.tolist()))

        def loss(noise: Toeplitz) -> float:
            return math.log(noise.sensitivity(rounds, participation) * noise.prefix_error(rounds))

        theta = 1 - np.geomspace(0.5, 1 / (2 + rounds), _BUFFERS)
        start = np.append(logit(theta), np.log(1 - theta) / 2 - 0.5)
        found = minimize(lambda free: loss(made(free)), start, bounds=[(-15, 15)] * len(start))
        return min(cls(), made(found.x), key=loss)


@dataclass(frozen=True)
class ToeplitzAccount:
    """The one account of a run, as `Accounts` has many. A step is a round."""

    noise: Toeplitz
    participation: Participation
    noise_multiplier: float
    delta: float
    beside: Kinds = ()

    def largest(self, steps: ArrayLike) -> float:
        if not (rounds := int(np.max(steps))):
            return gaussian.epsilon(1, 1, 0, self.delta, self.beside)
        sigma = self.noise_multiplier / self.noise.sensitivity(rounds, self.participation)
        return gaussian.epsilon(1, sigma, 1, self.delta, self.beside)

    def each(self, steps: ArrayLike) -> np.ndarray:
        return np.array([self.largest(steps)])

    def affordable(self, epsilon: float, wanted: ArrayLike) -> np.ndarray:
        counts = range(1, int(np.max(wanted)) + 1)
        return np.array([bisect_left(counts, True, key=lambda n: self.largest(n) > epsilon)])
