"""All that the rest of fedsim knows of a privacy level."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fedsim.clients.task import Recipe
from fedsim.data.federation import Indices
from fedsim.dpsgd.steps import Planner
from fedsim.learning.state import ModelState
from fedsim.rounds.aggregators import Aggregator, AllUpdates, WeightedMean
from fedsim.rounds.fedbuff import Buffer
from fedsim.rounds.records import Assignment, Outcome
from fedsim.rounds.samplers import Sampler
from fedsim.rounds.secure_sum import Encoding, FixedPoint, SecureSum
from fedsim.rounds.transforms import Transform


class PrivacyPlan:
    """As it stands, this is the plan of no privacy. Each level overrides what it changes."""

    level: ClassVar[str | None] = None
    unit: ClassVar[str] = "client"  # that it protects
    clips_examples: ClassVar[bool] = False  # in DP-SGD; else it is whole updates, if anything
    clients_add_noise: ClassVar[bool] = False  # else the server is trusted with their updates
    shares_noise: ClassVar[bool] = False  # so that only the sum has all of it
    has_secret_cohorts: ClassVar[bool] = False  # and so releases nothing but a sum
    disclosed_splits: ClassVar[tuple[str, ...]] = ("train", "test", "validation")  # their sizes

    def __init__(self, sampler: Sampler, weights: Indices) -> None:
        self.sampler = sampler
        self.weights = weights  # of each client in the mean
        self.buffer: Buffer | None = None  # in place of that mean
        self.secure_aggregation = False
        self.dp_sgd: Planner | None = None
        self.secure = False
        self.clip: float | None = None
        self.calibrated_for: dict[str, Any] | None = None  # the rounds and epsilon of its noise

    @property
    def is_private(self) -> bool:
        return self.level is not None

    # In a round

    def charge(self, round: int, clients: list[int]) -> set[int]:
        """The only way to spend budget. Returns those of `clients` that are paid for."""
        return set(clients)

    def client_recipe(self, recipe: Recipe) -> Recipe:
        return recipe

    def transforms(self) -> list[Transform]:
        return []

    def aggregator(
        self, start: ModelState, assignments: Sequence[Assignment], needs_only_mean: bool
    ) -> Aggregator:
        if self.buffer:
            return self.buffer.for_round(assignments[0].round, start, needs_only_mean)
        if self.secure_aggregation:
            encoding = self.encoding(assignments[0], int(self.weights.sum()))
            return SecureSum(encoding, len(self.weights))
        mean = WeightedMean(start, assignments, self.weights, has_losses=not self.is_private)
        return mean if needs_only_mean else AllUpdates(mean)

    def encoding(self, assignment: Assignment, total_weight: int) -> Encoding:
        """Of replies, for secure aggregation."""
        return FixedPoint(assignment.start, self.weights, total_weight, not self.is_private)

    def observed(self, outcome: Outcome) -> Outcome:
        """With what a simulation knows and the server is not told. It goes into the record."""
        return outcome

    # Where clients train in other processes

    def take_diagnostics(self) -> Any:
        """What this process has seen since it was last asked."""

    def add_diagnostics(self, diagnostics: Any) -> None: ...

    def can_afford(self, client: int) -> bool:
        return True

    def noise_for(self, client: int) -> dict[str, Any]:
        """What its site must be told to add its noise, once the round is charged."""
        return {}

    # The budget

    @property
    def is_spent(self) -> bool:
        return False

    def epsilon(self) -> float | None:
        """The largest spend so far. None if there is no guarantee at all."""
        return None

    def running_epsilon(self) -> float | None:
        """An upper bound on that, within 1% of it, at a cost that does not grow over a run."""
        return None

    def epsilons(self) -> np.ndarray | None:
        """Of each account."""
        return None

    def summary(self, is_running: bool, warning: str | None) -> dict[str, Any]:
        return {"epsilon": None, "delta": None, "privacy": None}

    # On disk

    def open_ledger(self, path: Path) -> None: ...

    def sync_ledger(self) -> None: ...

    def resume(self, state: dict[str, Any], ledger: Path, rounds_left: range) -> None:
        """Take up a stopped run's noise and spend."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
