"""Scoring the canaries from what a level's adversary sees. It is never shown the coins."""

import numpy as np
from torch import Tensor

from fedsim.audit.canaries import Planting
from fedsim.clients.engine import Updates
from fedsim.privacy.accounting.toeplitz import Participation, Toeplitz
from fedsim.rounds.records import Assignment
from fedsim.rounds.transforms import Results, each_chunk

_LAGS = 8  # the earlier rounds from which a round's noise is predicted
_LEAST_SPREAD = 1e-5  # of a round, beside all rounds'. Less than that is rounding


class Adversary:
    """Adds up how far each canary's cell went its way, in units of all the cells' movement.

    That way alternates from round to round, so noise that is used again cancels. What other
    clients' replies foretell of a cell is taken off, so noise that they share cancels too.
    """

    turns_beyond_limits: int | None = None

    def __init__(self, places: Tensor, planting: Planting) -> None:
        self._places, self._planting = places, planting
        self._totals, self._sightings = np.zeros((2, len(planting.owners)))
        self._begin_round()

    def see(self, update: Tensor, client: int | None = None) -> None:
        """A flat update: the round's noised mean, or what `client` replied."""
        cells = slice(None) if client is None else self._planting.cells_of(client)
        rise = _rise(update, self._places)
        if 0 < (spread := np.sqrt(np.mean(rise**2))) < np.inf:
            self._own[cells] += rise[cells] / spread
            self._seen[cells] += 1
            self._everyones += rise / spread

    def end_round(self, round: int) -> None:
        seen = self._seen > 0
        own, others = self._own[seen], (self._everyones - self._own)[seen]
        if squares := others @ others:
            own -= (own @ others) / squares * others
        self._totals[seen] += self._planting.direction(round) * own
        self._sightings += self._seen
        self._begin_round()

    def _begin_round(self) -> None:
        self._own, self._everyones, self._seen = np.zeros((3, len(self._totals)))

    @property
    def scores(self) -> np.ndarray:
        return self._totals / np.sqrt(self._sightings.clip(1))

    def tap(self, assignment: Assignment, results: Results) -> Results:
        """A transform that sees each client's update as it leaves."""

        def seen(updates: Updates) -> Updates:
            for index, client in enumerate(updates.clients):
                self.see(updates.of(index), client)
            return updates

        return each_chunk(seen, results)


class MatchedFilter:
    """The adversary of public cohorts, whose noise may be correlated over the rounds.

    It knows the Toeplitz matrix C and each canary's turns p. The release is `x + C^-1 z`, so C
    times it has independent noise, and the best test is its inner product with `C p`.
    """

    def __init__(
        self, places: Tensor, planting: Planting, noise: Toeplitz, limits: Participation
    ) -> None:
        self._places, self._owners, self._noise = places, planting.owners, noise
        self._limits = limits
        self._turns, self._free_from = np.zeros((2, len(planting.sizes)), np.int64)
        self._cohort = np.zeros(len(planting.sizes), bool)
        self._rises: list[np.ndarray] = []
        self._patterns: list[np.ndarray] = []
        self.turns_beyond_limits = 0

    def tap(self, assignment: Assignment, results: Results) -> Results:
        """A transform that sees who was asked to train, and nothing of their updates."""
        self._cohort[assignment.clients] = True
        return results

    def see(self, update: Tensor) -> None:
        self._rises.append(_rise(update, self._places))

    def end_round(self, round: int) -> None:
        cohort, limits = self._cohort, self._limits
        self._patterns.append(cohort[self._owners])
        self._turns += cohort
        is_barred = (round < self._free_from) | (self._turns > (limits.most_turns or round))
        self.turns_beyond_limits += int(is_barred[cohort].sum())
        self._free_from[cohort] = round + limits.separation
        cohort[:] = False

    @property
    def scores(self) -> np.ndarray:
        from scipy.signal import fftconvolve

        column = self._noise.coefficients(len(self._rises))[:, None]
        seen, expected = (  # C times each, as [rounds, canaries]
            fftconvolve(column, np.array(each, float), axes=0)[: len(column)]
            for each in (self._rises, self._patterns)
        )
        least = _LEAST_SPREAD * np.sqrt(np.mean(seen**2))
        products, squares = np.zeros((2, len(self._owners)))
        for now in range(len(seen)):
            # The real noise may not be what C says. So what the last rounds still predict of this
            # one, over all the cells, is taken off, and the round is weighed by what is left.
            past = slice(max(0, now - _LAGS), now)
            weights = np.linalg.lstsq(seen[past].T, seen[now], rcond=_LEAST_SPREAD)[0]
            left, wanted = (each[now] - weights @ each[past] for each in (seen, expected))
            if variance := max(np.mean(left**2), least**2):
                products += wanted * left / variance
                squares += wanted**2 / variance
        return products / np.sqrt(np.where(squares > 0, squares, 1))


def _rise(update: Tensor, places: Tensor) -> np.ndarray:
    return update[places].cpu().double().sum(dim=0).numpy()
