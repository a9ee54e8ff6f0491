"""The seam between the two halves of a private statistic, and the sites of a simulation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from operator import add
from typing import Protocol

import numpy as np

from fedsim.data.federation import Indices
from fedsim.dpsgd.noise import NoiseSource
from fedsim.errors import RunError
from fedsim.privacy.statistics.queries import (
    Noised,
    Query,
    answer,
    exact_sum,
    noise_deviation,
    noised,
)


class Unanswered(RunError):
    """No deployed site answered a query."""


class Sites(Protocol):
    """Every site, with its values for one release: a table's numbers, or one model's `measure`."""

    def ask(self, query: Query, noise_multiplier: float, step: int) -> Noised:
        """The sum of the sites' answers. No two queries of a run have the same `step`."""


@dataclass(frozen=True)
class SimulatedSites:
    values: np.ndarray  # [rows, columns], client after client
    offsets: Indices  # [clients + 1]
    persons: Indices | None  # of each row
    level: str
    source: Callable[[int, int], NoiseSource]  # for a step and a client

    def ask(self, query: Query, noise_multiplier: float, step: int) -> Noised:
        if self.level == "client":
            owners = np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))
            deviation = noise_deviation(query, noise_multiplier, self.level)
            return noised(exact_sum(query, self.values, owners), deviation, self.source(step, 0))

        def of(client: int, own: slice) -> Noised:
            persons = None if self.persons is None else self.persons[own]
            source = self.source(step, client)
            return answer(query, self.values[own], persons, self.level, noise_multiplier, source)

        # A client with no rows answers too. Its silence would tell.
        spans = enumerate(pairwise(self.offsets.tolist()))
        return reduce(add, (of(client, slice(*span)) for client, span in spans))
