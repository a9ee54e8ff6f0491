"""A client's DP-SGD steps in one round, as the privacy plan hands them to an engine."""

import math
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from torch import Tensor

from fedsim.dpsgd.noise import NoiseSource, SecureNoise
from fedsim.dpsgd.optimizer import Clipping
from fedsim.dpsgd.statistics import ClipStatistics


@dataclass(frozen=True)
class PrivateRound:
    """All that one client needs for its steps in one round."""

    batches: list[np.ndarray]  # of rows; some may be empty
    clipping: Clipping
    slots: NoiseSource
    source: NoiseSource  # of its noise
    deviation: float
    persons: np.ndarray | None = None  # of every row, where a person's are clipped as one

    def noise(self, like: Tensor) -> Tensor:
        """Fresh at every call."""
        return self.source.normal(like, self.deviation)

    @property
    def spacing(self) -> float:
        return self.source.spacing(self.deviation)

    def expected_noise(self, parameters: int) -> float:
        """The sum of its norms, over the steps."""
        return len(self.batches) * self.deviation * math.sqrt(parameters)


class Length(Protocol):
    """Of one of a client's trainings in a round."""

    @property
    def training(self) -> int: ...

    @property
    def epochs(self) -> int: ...

    @property
    def steps(self) -> int | None: ...


class Planner(Protocol):
    """What a client needs of the mechanism."""

    @property
    def statistics(self) -> ClipStatistics: ...

    def plan(self, round: int, client: int, rows: np.ndarray, length: Length) -> PrivateRound: ...

    def expected_batch(self, client: int) -> int: ...

    def steps(self, client: int, length: Length) -> int:
        """Of one training."""

    def paid_steps(self, client: int) -> int:
        """What its account is charged for a round. All its trainings together may take no more."""


@dataclass(frozen=True)
class KeptDraws:
    """For second tries at one training. Drawn anew, batches and noise would be those that do not
    fail. Only one try is released, so it is safe to draw the same.
    """

    mechanism: Planner
    _first: dict[int, PrivateRound] = field(default_factory=dict)

    @property
    def statistics(self) -> ClipStatistics:
        return self.mechanism.statistics

    def expected_batch(self, client: int) -> int:
        return self.mechanism.expected_batch(client)

    def steps(self, client: int, length: Length) -> int:
        return self.mechanism.steps(client, length)

    def paid_steps(self, client: int) -> int:
        return self.mechanism.paid_steps(client)

    def plan(self, round: int, client: int, rows: np.ndarray, length: Length) -> PrivateRound:
        plan = self.mechanism.plan(round, client, rows, length)
        first = self._first.setdefault(client, plan)
        if isinstance(first.slots, SecureNoise) and isinstance(first.source, SecureNoise):
            return replace(first, slots=first.slots.rewound(), source=first.source.rewound())
        return plan  # which is seeded, and so the same
