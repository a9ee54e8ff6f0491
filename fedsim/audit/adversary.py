"""Scoring the canaries from what a level's adversary sees. It is never shown the coins."""

import numpy as np
from torch import Tensor

from fedsim.audit.canaries import direction
from fedsim.clients.engine import Updates
from fedsim.data.federation import Indices
from fedsim.rounds.records import Assignment
from fedsim.rounds.transforms import Results, each_chunk


class Adversary:
    """Adds up how far each canary's cell went its way, in units of all the cells' movement.

    That way alternates from round to round, so noise that is used again cancels. What other
    clients' replies foretell of a cell is taken off, so noise that they share cancels too.
    """

    def __init__(self, places: Tensor, owners: Indices) -> None:
        self._places = places
        self._owners = owners
        self._totals, self._sightings = np.zeros((2, len(owners)))
        self._begin_round()

    def see(self, update: Tensor, client: int | None = None) -> None:
        """A flat update: the round's noised mean, or what `client` replied."""
        cells = slice(None)
        if client is not None:
            cells = slice(*np.searchsorted(self._owners, [client, client + 1]))
        rise = update[self._places].cpu().double().sum(dim=0).numpy()
        if 0 < (spread := np.sqrt(np.mean(rise**2))) < np.inf:
            self._own[cells] = rise[cells] / spread
            self._everyones += rise / spread

    def end_round(self, round: int) -> None:
        seen = ~np.isnan(self._own)
        own, others = self._own[seen], (self._everyones - self._own)[seen]
        if squares := others @ others:
            own -= (own @ others) / squares * others
        self._totals[seen] += direction(round) * own
        self._sightings += seen
        self._begin_round()

    def _begin_round(self) -> None:
        self._own, self._everyones = np.full_like(self._totals, np.nan), np.zeros_like(self._totals)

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
