"""What the three levels share: accounts, a budget, and the source of their randomness.

Each level is one object that owns its sampling, sensitivity, noise and accounting, so that what is
accounted is what ran.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fedsim.dpsgd.noise import NoiseSource, SecureNoise, SeededNoise
from fedsim.dpsgd.statistics import ClipStatistics
from fedsim.privacy.accounting.per_client import Accounts, calibrate_each
from fedsim.privacy.ledger import Ledger
from fedsim.randomness import stream

LEAST_CLIP = 1e-12  # far below it, clipped values and their noise would underflow float32


@dataclass(frozen=True)
class Terms:
    """With an epsilon alone, the noise is calibrated to it. With both, epsilon is a limit."""

    clip: float
    delta: float
    epsilon: float | None
    noise_multiplier: float | None
    secure: bool
    seed: int


class Mechanism(ABC):
    level: ClassVar[str]
    unit: ClassVar[str]  # in plain words, as are the next two
    adversary: ClassVar[str]
    assumptions: ClassVar[str]

    def __init__(
        self, terms: Terms, units: int, rates: np.ndarray, steps_per_round: np.ndarray
    ) -> None:
        """`rates` and `steps_per_round` have an entry for each account."""
        self.terms = terms
        self.units = units
        self.rates = rates
        self.steps_per_round = steps_per_round
        given = np.nan if terms.noise_multiplier is None else terms.noise_multiplier
        self.noise_multipliers = np.full(len(rates), given, dtype=float)  # else, see `calibrate`
        self.calibrated_for: dict[str, Any] | None = None
        self.ledger = Ledger(len(rates), terms.secure)
        self.statistics = ClipStatistics()
        self.allowed_steps = np.zeros(len(rates), dtype=np.int64)  # nothing, until `allow`
        self.falls_short = False  # whether the budget cuts the planned rounds
        self._accounts: Accounts | None = None

    @abstractmethod
    def turns(self, rounds: range) -> np.ndarray:
        """In how many of these rounds each account stands to be charged."""

    def planned_steps(self, rounds: range) -> np.ndarray:
        return self.turns(rounds) * self.steps_per_round

    def calibrate(self, rounds: int, epsilon: float) -> None:
        # A client that is never picked may be, if the run is extended.
        turns = np.maximum(self.turns(range(1, rounds + 1)), 1)
        steps = turns * np.maximum(self.steps_per_round, 1)
        self.noise_multipliers = calibrate_each(self.rates, steps, epsilon, self.terms.delta)
        self.calibrated_for = {"rounds": rounds, "epsilon": epsilon}
        self._accounts = None

    def allow(self, rounds: range) -> None:
        """Work out now what the coming rounds can afford, so that none waits for an accountant."""
        self.allowed_steps = wanted = self.ledger.steps + self.planned_steps(rounds)
        if self.terms.epsilon is not None:
            self.allowed_steps = self.accounts.affordable(self.terms.epsilon, wanted)
        self.falls_short = bool((self.allowed_steps < wanted).any())

    @property
    def is_spent(self) -> bool:
        """Whether no account can afford another round."""
        can_pay = self.ledger.steps + self.steps_per_round <= self.allowed_steps
        return self.falls_short and not (can_pay & (self.steps_per_round > 0)).any()

    def admit(self, round: int, accounts: Sequence[int]) -> list[int]:
        """Charge the round to those of `accounts` that can afford it, and return them."""
        chosen = np.array(accounts, dtype=np.int64)
        cost = self.steps_per_round[chosen]
        can_pay = (cost > 0) & (self.ledger.steps[chosen] + cost <= self.allowed_steps[chosen])
        admitted = chosen[can_pay].tolist()
        self.ledger.charge(round, admitted, cost[can_pay].tolist())
        self.statistics = ClipStatistics()
        return admitted

    @property
    def has_noise(self) -> bool:
        return self.terms.noise_multiplier != 0

    @property
    def accounts(self) -> Accounts:
        if self._accounts is None:
            self._accounts = Accounts(self.rates, self.noise_multipliers, self.terms.delta)
        return self._accounts

    def epsilon(self) -> float | None:
        """The largest spend so far. None if there is no guarantee at all."""
        return self.accounts.largest(self.ledger.steps) if self.has_noise else None

    @property
    def clip(self) -> float:
        return self.terms.clip

    def state(self) -> dict[str, Any]:
        """What a resumed run takes over: above all the noise, which is never calibrated again."""
        return {"clip": self.clip, "calibrated_for": self.calibrated_for}

    def restore(self, state: dict[str, Any], noise_multipliers: np.ndarray) -> None:
        self.noise_multipliers, self._accounts = noise_multipliers, None
        self.calibrated_for = state["calibrated_for"]

    def _source(self, purpose: str, round: int, client: int = 0) -> NoiseSource:
        if self.terms.secure:
            return SecureNoise()
        return SeededNoise(stream(self.terms.seed, purpose, round, client))


class PerClientMechanism(Mechanism):
    """Each client has an account. The server knows whom it picks, so picking amplifies nothing."""

    def __init__(
        self,
        terms: Terms,
        units: int,
        rates: np.ndarray,
        steps_per_round: np.ndarray,
        cohort: Callable[[int], Sequence[int]],
    ) -> None:
        super().__init__(terms, units, rates, steps_per_round)
        self._cohort = cohort

    def turns(self, rounds: range) -> np.ndarray:
        turns = np.zeros(len(self.rates), dtype=np.int64)
        for round in rounds:
            turns[list(self._cohort(round))] += 1
        return turns
