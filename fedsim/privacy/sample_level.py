"""DP-SGD inside each client (Abadi et al., arXiv 1607.00133)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from torch import Tensor

from fedsim.privacy.chance import Chance, SecureChance
from fedsim.privacy.dp_sgd import Clipping
from fedsim.privacy.mechanism import PerClientMechanism, Terms
from fedsim.privacy.tally import Tally


@dataclass(frozen=True)
class PrivateRound:
    """All that one client needs for its steps in one round."""

    batches: list[np.ndarray]  # of rows; some may be empty
    clipping: Clipping
    slots: Chance
    _noise: Chance
    _deviation: float

    def noise(self, like: Tensor) -> Tensor:
        """Fresh at every call."""
        return self._noise.normal(like, self._deviation)

    @property
    def spacing(self) -> float:
        return self._noise.spacing(self._deviation)

    def expected_noise(self, parameters: int) -> Tally:
        return Tally(noise=len(self.batches) * self._deviation * math.sqrt(parameters))


class Planner(Protocol):
    """What a client needs of the mechanism."""

    @property
    def tally(self) -> Tally: ...

    def plan(self, round: int, client: int, rows: np.ndarray) -> PrivateRound: ...


@dataclass(frozen=True)
class KeptDraws:
    """For second tries at one training. Drawn anew, batches and noise would be those that do not
    fail. Only one try is released, so it is safe to draw the same.
    """

    mechanism: Planner
    _first: dict[int, PrivateRound] = field(default_factory=dict)

    @property
    def tally(self) -> Tally:
        return self.mechanism.tally

    def plan(self, round: int, client: int, rows: np.ndarray) -> PrivateRound:
        plan = self.mechanism.plan(round, client, rows)
        first = self._first.setdefault(client, plan)
        if isinstance(first.slots, SecureChance) and isinstance(first._noise, SecureChance):
            return replace(first, slots=first.slots.rewound(), _noise=first._noise.rewound())
        return plan  # which is seeded, and so the same


class SampleLevel(PerClientMechanism):
    level = "sample"
    unit = "One training example, added to or removed from one client."
    adversary = "Everyone, the server included: each client noises every step that it takes."
    assumptions = (
        "Each client's number of training examples is public, and so are the cohorts. Which client "
        "holds each row is fixed beforehand. A person with several examples is protected less. "
        "Sample weights depend only on their own example."
    )

    def __init__(
        self,
        terms: Terms,
        sizes: np.ndarray,
        cohort: Callable[[int], Sequence[int]],
        *,
        batch_size: int,
        epochs: int = 1,
        steps: int | None = None,
        microbatch_size: int = 1,
    ) -> None:
        rates = np.minimum(1, batch_size / np.maximum(sizes, 1))
        each_round = steps or epochs * np.maximum(1, np.round(sizes / batch_size))
        steps_per_round = np.where(sizes > 0, each_round, 0).astype(np.int64)
        super().__init__(terms, int(sizes.sum()), rates, steps_per_round, cohort)
        self.expected_batches = np.minimum(sizes, batch_size)
        self._microbatch_size = microbatch_size

    def plan(self, round: int, client: int, rows: np.ndarray) -> PrivateRound:
        """Poisson batches, at the very rate and count that the client's account is charged."""
        size, steps = len(rows), int(self.steps_per_round[client])
        sampler = self._chance("poisson batches", round, client)
        picks = sampler.poisson_sample(steps * size, self.rates[client])
        batches = np.split(rows[picks % size], np.searchsorted(picks, size * np.arange(1, steps)))
        clipping = Clipping(self.clip, int(self.expected_batches[client]), self._microbatch_size)
        return PrivateRound(
            batches,
            clipping,
            self._chance("slots", round, client),
            self._chance("noise", round, client),
            float(self.noise_multipliers[client]) * clipping.sensitivity,
        )
