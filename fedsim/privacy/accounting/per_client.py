"""One privacy account for each client, where clients differ in sampling rate, noise and steps.

Nothing is rounded to form groups: each client is accounted at its own rate, sigma and steps. Those
that agree in all three share one answer, so the work does not grow with the population.
"""

from bisect import bisect_left
from collections import defaultdict

import numpy as np
from numpy.typing import ArrayLike

from fedsim.errors import InputError
from fedsim.privacy.accounting import subsampled_gaussian as gaussian
from fedsim.privacy.accounting.rdp import Kinds


def calibrate_each(
    rates: np.ndarray, steps: np.ndarray, epsilon: float, delta: float, beside: Kinds = ()
) -> np.ndarray:
    """For each client, the noise multiplier with which its steps spend `epsilon`."""
    plans, places = _distinct(np.asarray(rates), _per_client("steps", steps, len(rates)))
    found = [gaussian.calibrate(rate, int(count), epsilon, delta, beside) for rate, count in plans]
    return np.array(found)[places]


class Accounts:
    """Turns the clients' step counts into epsilons. It keeps no count of its own."""

    def __init__(
        self, rates: ArrayLike, noise_multipliers: ArrayLike, delta: float, beside: Kinds = ()
    ) -> None:
        """Each client is charged `beside`, as well as its steps."""
        gaussian.check(delta=delta)
        rates = _per_client("sample_rate", rates, np.size(rates))
        sigmas = _per_client("noise_multiplier", noise_multipliers, len(rates))
        self._kinds, self._kind_of = _distinct(rates, sigmas)
        self._delta, self._beside = delta, beside
        # For each kind, the epsilon of the steps that `affordable` has priced.
        self._prices: dict[int, dict[int, float]] = defaultdict(dict)

    def each(self, steps: ArrayLike) -> np.ndarray:
        """Each client's epsilon."""
        cases, places = self._cases(steps)
        return np.array([self._epsilon(*case) for case in cases])[places]

    def largest(self, steps: ArrayLike) -> float:
        """The run's epsilon: the maximum of `each`, skipping the clients that cannot hold it."""
        cases, _ = self._cases(steps)
        largest = 0.0
        for ceiling, case in sorted(((self._ceiling(*case), case) for case in cases), reverse=True):
            if ceiling <= largest:
                break
            largest = max(largest, self._epsilon(*case))
        return largest

    def affordable(self, epsilon: float, wanted: ArrayLike) -> np.ndarray:
        """For each client, the most steps, up to those wanted, that stay within `epsilon`."""
        gaussian.check(epsilon=epsilon)
        cases, places = self._cases(wanted)
        return np.array([self._most_steps(*case, epsilon) for case in cases], int)[places]

    def _most_steps(self, kind: int, wanted: int, budget: float) -> int:
        def too_many(steps: int) -> bool:
            return steps > wanted or (
                self._ceiling(kind, steps) > budget and self._epsilon(kind, steps) > budget
            )

        if self._ceiling(kind, wanted) <= budget:
            return wanted
        steps = wanted
        if too_many(wanted):
            # Halving a power of two makes like clients ask the same, cached, questions.
            steps = max(bisect_left(range(2 ** wanted.bit_length()), True, key=too_many) - 1, 0)
        self._prices[kind][steps] = self._epsilon(kind, steps)
        return steps

    def _ceiling(self, kind: int, steps: int) -> float:
        """A quick upper bound on `_epsilon`."""
        rate, sigma = self._kinds[kind]
        # Stopping early is post-processing of the longer run, so it cannot cost more.
        prices = [price for longer, price in self._prices[kind].items() if steps <= longer]
        return min([gaussian.screen(rate, sigma, steps, self._delta, self._beside), *prices])

    def _epsilon(self, kind: int, steps: int) -> float:
        rate, sigma = self._kinds[kind]
        return gaussian.epsilon(rate, sigma, steps, self._delta, self._beside)

    def _cases(self, steps: ArrayLike) -> tuple[list[tuple[int, int]], np.ndarray]:
        counts = _per_client("steps", steps, len(self._kind_of))
        return _distinct(self._kind_of, counts.astype(np.int64))


def _distinct(first: np.ndarray, second: np.ndarray) -> tuple[list[tuple], np.ndarray]:
    """The pairs that occur, and the place of each client's among them."""
    (lefts, left), (rights, right) = (np.unique(c, return_inverse=True) for c in (first, second))
    codes, places = np.unique(left * len(rights) + right, return_inverse=True)
    columns = lefts[codes // len(rights)].tolist(), rights[codes % len(rights)].tolist()
    return list(zip(*columns, strict=True)), places


def _per_client(name: str, given: ArrayLike, clients: int) -> np.ndarray:
    """A checked value for each client. A single number stands for all of them."""
    values = np.full(clients, given, float) if np.ndim(given) == 0 else np.asarray(given, float)
    if values.shape != (clients,):
        raise InputError(f"{name} needs one value for each of {clients} clients: {values.shape}.")
    for value in np.unique(values):
        gaussian.check(**{name: value})
    return values
