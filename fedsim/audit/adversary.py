"""Scoring the canaries from what a level's adversary sees. It is never shown the coins."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from fedsim.audit.canaries import direction
from fedsim.clients.engine import Failure
from fedsim.clients.task import Task
from fedsim.data.federation import Indices
from fedsim.privacy.mechanism import Mechanism
from fedsim.rounds.averaging import RunningMean
from fedsim.rounds.private_grids import LocalLevelGrid, PrivateGrid, SampleLevelGrid
from fedsim.rounds.simulated_grid import Nodes


class Adversary:
    """Adds up how far each canary's cell went its way, in units of the whole slate's movement.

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


Watcher = Callable[[Tensor, int], None]


class _Watched(PrivateGrid):
    """Shows each client's reply as it leaves, and only then merges it with the others."""

    def __init__(self, mechanism: Mechanism, nodes: Nodes, watch: Watcher) -> None:
        super().__init__(mechanism, replace(nodes, merge=False))
        self._may_merge = nodes.merge
        self._watch = watch

    def _train(self, task: Task, clients: list[int]) -> Iterator[Any]:
        mean = RunningMean(task.start)
        for reply in super()._train(task, clients):
            if not isinstance(reply, Failure):
                reply = replace(reply, state=reply.state.to(task.start.parameters.device))
                self._watch(reply.state.parameters - task.start.parameters, reply.clients[0])
            if self._may_merge and not isinstance(reply, Failure) and reply.is_finite(task.start):
                mean.add(reply)
            else:
                yield reply
        if merged := mean.result():
            yield merged


class _WatchedSampleLevel(_Watched, SampleLevelGrid):
    pass


class _WatchedLocalLevel(_Watched, LocalLevelGrid):
    pass


# The levels that do not trust the server.
WATCHED_GRIDS = {"sample": _WatchedSampleLevel, "local": _WatchedLocalLevel}
