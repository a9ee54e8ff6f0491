"""Numerical composition of privacy loss random variables (Gopi et al., arXiv 2106.02848).

Opacus discretises. Its `PRVAccountant` would spend nearly all of its time choosing a
domain and integrating a mean, overflow at a loss of 709, and cover only the removal of a unit. So
the loss, the domain, the composition and the reading of epsilon are supplied here.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedsim.privacy.accounting import rdp
from fedsim.privacy.accounting.opacus_routines import prv_routines

# The trapezoid rule against a normal density is exact to rounding for a smooth integrand.
_NODES = np.linspace(-10, 10, 401)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()
_UNDERFLOW = 40  # deviations, past which a normal tail is zero in float64
_NEGLIGIBLE = 1e-40


class Bracket(NamedTuple):
    """The true epsilon lies between `low - error` and `high + error`."""

    low: float
    high: float
    error: float


@dataclass(frozen=True)
class Loss:
    """One step's privacy loss: the log likelihood ratio of its output, itself a random variable.

    The output is N(0, sigma^2) without the unit. With it, the mean is 1 with probability `rate`.
    For removal the ratio is "with" over "without", drawn with the unit. For addition, the reverse.
    """

    rate: float
    sigma: float
    removal: bool

    def cdf(self, loss: np.ndarray) -> np.ndarray:
        """The distribution function less 1: Opacus takes differences, so the tail stays exact."""
        from scipy.special import ndtr

        ratio = loss if self.removal else -loss
        low, high = self._log_ratio(np.array([-_UNDERFLOW, _UNDERFLOW]) * self.sigma + [0, 1])
        possible = (ratio > low) & (ratio < high)
        output = self._output(ratio[possible])
        above = ((ratio <= low) == self.removal).astype(float)
        if self.removal:
            above[possible] = (1 - self.rate) * ndtr(-output / self.sigma)
            above[possible] += self.rate * ndtr((1 - output) / self.sigma)
        else:
            above[possible] = ndtr(output / self.sigma)
        return -above

    def mean(self) -> float:
        absent, present = (self._log_ratio(x + self.sigma * _NODES) @ _WEIGHTS for x in (0, 1))
        return (1 - self.rate) * absent + self.rate * present if self.removal else -absent

    @property
    def _log_miss(self) -> float:
        return math.log1p(-self.rate) if self.rate < 1 else -math.inf

    def _log_ratio(self, output: np.ndarray) -> np.ndarray:
        sampled = math.log(self.rate) + (output - 0.5) / self.sigma**2
        return np.logaddexp(self._log_miss, sampled)

    def _output(self, log_ratio: np.ndarray) -> np.ndarray:
        """The inverse of `_log_ratio`."""
        if self.rate == 1:
            return 0.5 + self.sigma**2 * log_ratio
        excess = np.maximum(-1, np.expm1(-log_ratio) * (self.rate - 1) / self.rate)
        return 0.5 + self.sigma**2 * (log_ratio + np.log1p(excess))


def bracket(
    kinds: rdp.Kinds, removal: bool, delta: float, error: float, cells: int
) -> Bracket | None:
    """Epsilon to within `error`, or as near as a mesh of `cells` allows. None if out of reach.

    Each step's loss is rounded to a mesh and shifted to keep its mean. By Hoeffding's inequality
    the total then moves by more than `error` with a chance of at most `delta_error / 2`. What the
    domain cuts off or wraps around takes another hundredth of `delta_error`.
    """
    from scipy.fft import next_fast_len

    delta_error, steps = delta * 1e-5, sum(steps for *_, steps in kinds)
    # The Fourier transform's rounding grows with the power that it is raised to.
    rounding = 1e-15 * (steps + 10 * len(kinds))
    if rounding > delta / 2:
        return None
    reach = rdp.reach(kinds, chance=delta_error / 100)
    cells_per_error = math.sqrt(steps * math.log(4 / delta_error) / 2)
    error = max(error, 2 * reach * cells_per_error / cells)
    if error > reach:
        return None
    mesh = error / cells_per_error
    half = next_fast_len(math.ceil((reach + error) / mesh) + 2, real=True)

    try:
        with np.errstate(all="ignore"):
            masses, shift = _composed(kinds, removal, mesh, half)
    except RuntimeError:  # Opacus found that rounding had moved the mean by half a cell.
        return None
    # The steps' shifts add up and carry the domain along. It is a circle, so turn it back.
    turn = round(shift / mesh)
    losses, masses = (np.arange(1 - half, half + 1) - turn) * mesh + shift, np.roll(masses, turn)
    slack = delta_error + rounding
    low, high = _epsilons(losses, masses, mesh, deltas=(delta + slack, delta - slack))
    return Bracket(low, high, error)


def _composed(kinds: rdp.Kinds, removal: bool, mesh: float, half: int) -> tuple[np.ndarray, float]:
    """The total's masses on the mesh, whose zero is at `half - 1`, and how far they are shifted.

    Opacus joins unlike steps on a line, which cuts off what the shifts have wrapped round.
    """
    from scipy.fft import irfft, rfft

    prv = prv_routines()
    domain = prv.Domain((1 - half) * mesh, half * mesh, 2 * half)
    spectrum, shift = np.ones(half + 1, dtype=complex), 0.0
    for rate, sigma, steps in kinds:
        step = prv.discretize(Loss(rate, sigma, removal), domain)
        own = rfft(np.roll(step.pmf, 1 - half))
        # Powers are slow, and most of these would be far below the rounding that is allowed for.
        matters = own.real**2 + own.imag**2 > _NEGLIGIBLE ** (2 / steps)
        spectrum *= np.power(own, steps, out=np.zeros_like(own), where=matters)
        shift += steps * step.domain.shifts
    return np.roll(irfft(spectrum), half - 1), shift


def _epsilons(
    losses: np.ndarray, masses: np.ndarray, mesh: float, deltas: tuple[float, ...]
) -> list[float]:
    """Solves delta = E[max(0, 1 - exp(epsilon - loss))] for each delta."""
    from scipy.signal import lfilter

    losses, masses = losses[::-1], masses[::-1]
    above = masses.cumsum()
    # The sum of mass * exp(this loss - that loss) as a recurrence, in which nothing overflows.
    discounted = lfilter([1], [1, -math.exp(-mesh)], masses)
    curve = above - discounted

    def solve(delta: float) -> float:
        exceeds = curve > delta
        exceeds[-1] = True
        cell = exceeds.argmax() - 1
        if above[cell] <= delta or discounted[cell] <= 0:
            return float(losses[cell])
        return float(losses[cell] + min(0, math.log((above[cell] - delta) / discounted[cell])))

    return [solve(delta) for delta in deltas]
