"""What the Poisson-subsampled Gaussian mechanism spends, and how much noise a budget needs.

Neighbouring data sets differ by one unit, added or removed. The noise multiplier, sigma, is the
noise's standard deviation over the sensitivity. Rate 1 is the plain Gaussian mechanism.
"""

import logging
import math
from collections.abc import Callable, Mapping
from functools import cache, lru_cache

from fedsim.errors import InputError
from fedsim.privacy.accounting import prv, rdp
from fedsim.privacy.accounting.rdp import Kinds

logger = logging.getLogger(__name__)

# A rough look finds epsilon's size, so that the error allowed can be a share of it.
_ROUGH_ERROR, _ROUGH_CELLS = 0.07, 2**17
_ERROR, _CELLS = 0.007, 2**22  # At most a few hundred megabytes, and a second or two.
_MARGIN = 0.008  # Added to the answer, to cover its error.
_TOLERANCE = 0.02  # An answer that may be further above the truth is logged.
_LEAST_NOISE, _MOST_NOISE = 1e-50, 1e50  # Their squares stay far from overflow.
_MOST_STEPS = 10**15


def epsilon(
    sample_rate: float, noise_multiplier: float, steps: int, delta: float, beside: Kinds = ()
) -> float:
    """An upper bound on epsilon after `steps` steps, within 2% of the truth or logged as looser.

    Here and below, `beside` is whatever else the same account is charged.
    """
    check(sample_rate=sample_rate, noise_multiplier=noise_multiplier, steps=steps, delta=delta)
    return _epsilon(float(sample_rate), float(noise_multiplier), int(steps), float(delta), beside)


def joint_epsilon(spend: Mapping[tuple[float, float], int], delta: float) -> float:
    """The same for unlike steps. `spend` counts them by sample rate and noise multiplier."""
    for (rate, sigma), steps in spend.items():
        check(sample_rate=rate, noise_multiplier=sigma, steps=steps, delta=delta)
    kinds = ((float(rate), float(sigma), int(steps)) for (rate, sigma), steps in spend.items())
    return _joint_epsilon(tuple(sorted(kinds)), float(delta))


def screen(
    sample_rate: float, noise_multiplier: float, steps: int, delta: float, beside: Kinds = ()
) -> float:
    """A quick bound that `epsilon` never exceeds. The arguments are not checked."""
    if steps == 0 or sample_rate == 0:
        return _joint_epsilon(beside, delta)
    if noise_multiplier < _LEAST_NOISE:
        return math.inf
    return rdp.epsilon(((sample_rate, min(noise_multiplier, _MOST_NOISE), steps), *beside), delta)


def calibrate(
    sample_rate: float, steps: int, epsilon: float, delta: float, beside: Kinds = ()
) -> float:
    """A noise multiplier that spends between 99% and 100% of `epsilon` in `steps` steps."""
    check(sample_rate=sample_rate, steps=steps, epsilon=epsilon, delta=delta)
    if steps == 0 or sample_rate == 0:
        raise InputError("To calibrate the noise, steps and sample_rate must be above 0.")
    if sample_rate < 1 and -math.expm1(steps * math.log1p(-sample_rate)) <= delta:
        raise InputError(
            f"delta {delta:g} exceeds the chance that a unit is ever sampled, so any epsilon would "
            "be met with no noise at all. Choose a smaller delta."
        )
    return _calibrate(float(sample_rate), int(steps), float(epsilon), float(delta), beside)


_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "sample_rate": ("between 0 and 1", lambda x: 0 <= x <= 1),
    "noise_multiplier": ("finite and at least 0", lambda x: 0 <= x < math.inf),
    "steps": ("a whole number from 0 to 10^15", lambda x: 0 <= x <= _MOST_STEPS and x == int(x)),
    "epsilon": ("finite and above 0", lambda x: 0 < x < math.inf),
    "delta": ("above 0 and below 1", lambda x: 0 < x < 1),
}


def check(**arguments: float) -> None:
    """Raises an InputError that names the first argument outside its range."""
    for name, value in arguments.items():
        wanted, holds = _RANGES[name]
        if not holds(value):
            raise InputError(f"{name} must be {wanted}, not {value}.")


def _epsilon(rate: float, sigma: float, steps: int, delta: float, beside: Kinds = ()) -> float:
    return _joint_epsilon(((rate, sigma, steps), *beside), delta)


@lru_cache(maxsize=2**16)
def _joint_epsilon(kinds: Kinds, delta: float) -> float:
    kinds = tuple((q, min(sigma, _MOST_NOISE), steps) for q, sigma, steps in kinds if q and steps)
    if not kinds or min(sigma for _, sigma, _ in kinds) < _LEAST_NOISE:
        return math.inf if kinds else 0.0
    if not (loose := rdp.epsilon(kinds, delta)):
        return 0.0
    # Without their sampling, which can only help, the steps add up to exactly one Gaussian.
    mu = math.hypot(*(math.sqrt(steps) / sigma for _, sigma, steps in kinds))
    if all(rate == 1 for rate, *_ in kinds):
        return min(loose, gaussian_epsilon(mu, delta))
    lower, upper = _bounds(kinds, delta)
    if upper > (1 + _TOLERANCE) * lower:
        upper = min(upper, loose, gaussian_epsilon(mu, delta))
    if upper > (1 + _TOLERANCE) * lower:
        _warn_of_loose_bound(delta)
    return min(upper, loose)


def _bounds(kinds: Kinds, delta: float) -> tuple[float, float]:
    """A lower and an upper bound on epsilon, from the PRV accountant."""
    if (rough := _rough(kinds, delta)) is None:
        return 0.0, math.inf

    def bracket(share: float, removal: bool) -> prv.Bracket | None:
        return prv.bracket(kinds, removal, delta, share * abs(rough), _CELLS)

    if not (removal := bracket(_ERROR, removal=True)):
        return 0.0, math.inf
    # A fixed share, unlike the error itself, keeps the answer smooth in sigma and in the steps.
    upper = max(0.0, removal.high + max(removal.error, _MARGIN * removal.high))

    # Adding a unit has cost less than removing one wherever we looked, but we have no proof of it.
    for share in (_ROUGH_ERROR, _ERROR):
        addition = bracket(share, removal=False)
        added = addition.high + addition.error if addition else math.inf
        if added <= upper:
            break
    return max(0.0, removal.low - removal.error), max(upper, added)


@lru_cache(maxsize=2**10)
def _rough(kinds: Kinds, delta: float) -> float | None:
    """An estimate of epsilon, not a bound. It is negative where delta alone covers the loss."""
    scale = rdp.epsilon(kinds, delta)
    for _ in range(10):
        error = _ROUGH_ERROR * scale
        if not (found := prv.bracket(kinds, True, delta, error, _ROUGH_CELLS)):
            return None
        if abs(found.high) > scale / 2 or found.error > error:
            return found.high
        scale = max(abs(found.high), error)
    return 0.0


def gaussian_epsilon(mu: float, delta: float) -> float:
    """For Gaussians `mu` deviations apart (Balle and Wang, arXiv 1805.06530), rounded up."""
    from scipy.special import log_ndtr

    mu = max(mu, 1e-8)  # Any closer, and the two tails below would cancel.

    def holds(epsilon: float) -> bool:
        first = log_ndtr(mu / 2 - epsilon / mu)
        second = epsilon + log_ndtr(-mu / 2 - epsilon / mu)
        return second < first and first + math.log(-math.expm1(second - first)) <= math.log(delta)

    if holds(0):
        return 0.0
    low, high = 0.0, mu**2 / 2 + mu * math.sqrt(-2 * math.log(delta))
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high * (1 + 1e-4)


@cache  # Once, rather than for each of a thousand clients.
def _warn_of_loose_bound(delta: float) -> None:
    logger.warning(
        "At delta %g these settings are beyond the accountant's precision. Epsilon is still an "
        "upper bound, but may be more than 2%% above the true value.",
        delta,
    )


@lru_cache(maxsize=2**16)
def _calibrate(rate: float, steps: int, target: float, delta: float, beside: Kinds = ()) -> float:
    def spent(sigma: float) -> float:
        return _epsilon(rate, sigma, steps, delta, beside) / target

    def roughly_spent(sigma: float) -> float:
        rough = _rough(((rate, sigma, steps), *beside), delta) if rate < 1 else None
        return spent(sigma) if rough is None else (1 + _MARGIN) * rough / target

    # The search runs on the estimate, so the slower bound usually has only to confirm it.
    guess = _first_guess(rate, steps, target, delta)
    near = _search(roughly_spent, guess, low=0.995, high=0.9995, tries=30)
    if near and (sigma := _search(spent, near, low=0.99, high=0.9999, tries=4)):
        return sigma
    raise InputError(
        f"No noise multiplier can be shown to spend epsilon {target:g} at delta {delta:g}, with "
        f"sample_rate {rate:g} and {steps} steps. Choose a less extreme epsilon or delta."
    )


def _first_guess(rate: float, steps: int, target: float, delta: float) -> float:
    """Sigma by the central limit theorem, under which the steps add up to one Gaussian."""
    deviations, target = math.sqrt(-1.3 * math.log(delta)), min(target, 1e200)  # no overflow
    mu = 2 * target / (deviations + math.sqrt(deviations**2 + 2 * target))
    per_step = min(max(mu / (rate * math.sqrt(steps)), 1 / _MOST_NOISE), _MOST_NOISE)
    return math.log1p(per_step**2) ** -0.5


def _search(
    spent: Callable[[float], float], sigma: float, low: float, high: float, tries: int
) -> float | None:
    """A sigma with `low <= spent(sigma) <= high`, by the secant method on logarithms."""
    too_little, too_much = math.log(_LEAST_NOISE), math.log(_MOST_NOISE)
    slope, previous = -1.3, None
    for _ in range(tries):
        if low <= (share := spent(sigma)) <= high:
            return sigma
        x, y = math.log(sigma), math.log(max(2 * share / (low + high), 1e-3))
        too_little, too_much = (x, too_much) if y > 0 else (too_little, x)
        if previous and x != previous[0]:
            slope = min(-0.5, (y - previous[1]) / (x - previous[0]))
        previous, step = (x, y), x - y / slope
        sigma = math.exp(step if too_little < step < too_much else (too_little + too_much) / 2)
    return None
