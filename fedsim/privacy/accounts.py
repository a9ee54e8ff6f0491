"""One privacy account for each client, where clients differ in sampling rate, noise and steps.

Nothing is rounded to form groups: each client is accounted at its own rate, sigma and steps, and
clients that agree in all three share one cached answer.
"""

from bisect import bisect_left

import numpy as np
from numpy.typing import ArrayLike

from fedsim.errors import InputError
from fedsim.privacy import accounting


def calibrate_each(
    rates: np.ndarray, steps: np.ndarray, epsilon: float, delta: float
) -> np.ndarray:
    """For each client, the noise multiplier with which its steps spend `epsilon`."""
    plans = zip(rates, _per_client("steps", steps, len(rates)), strict=True)
    return np.array([accounting.calibrate(rate, int(n), epsilon, delta) for rate, n in plans])


class Accounts:
    """Turns the clients' step counts into epsilons. It keeps no count of its own."""

    def __init__(self, rates: ArrayLike, noise_multipliers: ArrayLike, delta: float) -> None:
        accounting.check(delta=delta)
        self._rates = _per_client("sample_rate", rates, np.size(rates))
        self._sigmas = _per_client("noise_multiplier", noise_multipliers, len(self._rates))
        self._delta = delta
        # For each client, steps that `affordable` has priced, and their epsilon.
        self._priced = [(0, 0.0)] * len(self._rates)

    def each(self, steps: ArrayLike) -> np.ndarray:
        """Each client's epsilon."""
        return np.array([self._epsilon(*account) for account in enumerate(self._counts(steps))])

    def largest(self, steps: ArrayLike) -> float:
        """The run's epsilon: the maximum of `each`, skipping the clients that cannot hold it."""
        counts = self._counts(steps)
        ceilings = np.array([self._ceiling(*account) for account in enumerate(counts)])
        largest = 0.0
        for client in np.argsort(-ceilings):
            if ceilings[client] <= largest:
                break
            largest = max(largest, self._epsilon(client, counts[client]))
        return largest

    def affordable(self, epsilon: float, wanted: ArrayLike) -> np.ndarray:
        """For each client, the most steps, up to those wanted, that stay within `epsilon`."""
        accounting.check(epsilon=epsilon)
        counts = self._counts(wanted)
        return np.array([self._most_steps(*account, epsilon) for account in enumerate(counts)], int)

    def _most_steps(self, client: int, wanted: int, budget: float) -> int:
        def too_many(steps: int) -> bool:
            return steps > wanted or (
                self._ceiling(client, steps) > budget and self._epsilon(client, steps) > budget
            )

        if self._ceiling(client, wanted) <= budget:
            return wanted
        steps = wanted
        if too_many(wanted):
            # Halving a power of two makes like clients ask the same, cached, questions.
            steps = bisect_left(range(2 ** wanted.bit_length()), True, key=too_many) - 1
        self._priced[client] = steps, self._epsilon(client, steps)
        return steps

    def _ceiling(self, client: int, steps: int) -> float:
        """A quick upper bound on `_epsilon`."""
        screen = accounting.screen(self._rates[client], self._sigmas[client], steps, self._delta)
        # Stopping early is post-processing of the longer run, so it cannot cost more.
        priced_steps, price = self._priced[client]
        return min(screen, price) if steps <= priced_steps else screen

    def _epsilon(self, client: int, steps: int) -> float:
        return accounting.epsilon(self._rates[client], self._sigmas[client], steps, self._delta)

    def _counts(self, steps: ArrayLike) -> list[int]:
        return [int(count) for count in _per_client("steps", steps, len(self._rates))]


def _per_client(name: str, given: ArrayLike, clients: int) -> list[float]:
    """A checked value for each client. A single number stands for all of them."""
    values = np.full(clients, given, float) if np.ndim(given) == 0 else np.asarray(given, float)
    if values.shape != (clients,):
        raise InputError(f"{name} needs one value for each of {clients} clients: {values.shape}.")
    for value in np.unique(values):
        accounting.check(**{name: value})
    return values.tolist()
