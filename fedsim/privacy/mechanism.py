"""What the three levels share: accounts, a budget, and the source of their randomness.

Each level is one object that owns its sampling, sensitivity, noise and accounting, so that what is
accounted is what ran.
"""

import copy
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from fedsim.clients.engine import NOT_FINITE, Failure, shared
from fedsim.data.federation import Indices
from fedsim.dpsgd.noise import NoiseSource, SecureNoise, SeededNoise
from fedsim.dpsgd.statistics import ClipStatistics
from fedsim.privacy.accounting.per_client import Accounts, calibrate_each
from fedsim.privacy.guarantee import ThreatModel, guarantee
from fedsim.privacy.ledger import Ledger
from fedsim.privacy.plan import PrivacyPlan
from fedsim.privacy.secure_aggregation import PROMISE
from fedsim.randomness import stream
from fedsim.rounds.records import Assignment, Outcome
from fedsim.rounds.samplers import Sampler
from fedsim.rounds.transforms import Results, Transform

logger = logging.getLogger(__name__)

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


@dataclass
class Attendance:
    """Who really trained in a round. Epsilon does not cover it, so no strategy sees it."""

    losses: dict[int, float] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)


class Mechanism(PrivacyPlan, ABC):
    level: ClassVar[str]
    threat_model: ClassVar[ThreatModel]
    clip: float

    def __init__(
        self,
        terms: Terms,
        sampler: Sampler,
        sizes: Indices,
        rates: np.ndarray,
        steps_per_round: np.ndarray,
    ) -> None:
        """`rates` and `steps_per_round` have an entry for each account."""
        # What is protected has equal weight: each example, or each client.
        super().__init__(sampler, sizes if self.clips_examples else np.broadcast_to(1, len(sizes)))
        self.secure, self.clip = terms.secure, terms.clip
        self.sizes = sizes
        self.statistics = ClipStatistics()  # of the last round
        self.attendance: Attendance | None = None  # none where the updates never pass by here
        self.terms = terms
        self.rates = rates
        self.steps_per_round = steps_per_round
        given = np.nan if terms.noise_multiplier is None else terms.noise_multiplier
        self.noise_multipliers = np.full(len(rates), given, dtype=float)  # else, see `calibrate`
        self.ledger = Ledger(len(rates), terms.secure)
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
        if self.secure_aggregation:  # the run ends with the first budget
            turns = (self.allowed_steps - self.ledger.steps) // self.steps_per_round.clip(1)
            self.allowed_steps = self.ledger.steps + turns.min() * self.steps_per_round
        self.falls_short = bool((self.allowed_steps < wanted).any())

    @property
    def is_spent(self) -> bool:
        """Whether no account can afford another round."""
        return self.falls_short and not self._can_pay(slice(None)).any()

    def _admit(self, round: int, accounts: Sequence[int]) -> list[int]:
        """Charge the round to those of `accounts` that can afford it, and return them."""
        chosen = np.array(accounts, dtype=np.int64)
        admitted = chosen[self._can_pay(chosen)].tolist()
        self.ledger.charge(round, admitted, self.steps_per_round[admitted].tolist())
        self.attendance, self.statistics = None, ClipStatistics()
        return admitted

    def _can_pay(self, accounts: Any) -> np.ndarray:
        cost = self.steps_per_round[accounts]
        return (cost > 0) & (self.ledger.steps[accounts] + cost <= self.allowed_steps[accounts])

    def transforms(self) -> list[Transform]:
        return [self._withhold]

    def _withhold(self, assignment: Assignment, results: Results) -> Results:
        """Buffers, the loss and a method's metrics are not covered. Buffers leave as they came."""
        seen = self.attendance = self.attendance or Attendance()
        trained: list[int] = []
        losses = []
        for result in results:
            if isinstance(result, Failure):
                seen.failures[result.client] = result.reason
            else:
                trained += result.clients
                losses.append(result.losses)
                if result.metrics:
                    _warn_of_metrics()
                unchanged = shared(assignment.start.buffers)
                hidden = torch.zeros_like(losses[-1])
                result = replace(result, buffers=unchanged, losses=hidden, metrics={})
            yield result
            del result
        if trained:
            seen.losses |= zip(trained, torch.cat(losses).tolist(), strict=True)

    def observed(self, outcome: Outcome) -> Outcome:
        if (seen := self.attendance) is None:
            return outcome
        clients = sorted(seen.losses.keys() - outcome.failures.keys())
        sizes = dict(zip(clients, self.sizes[clients].tolist(), strict=True))
        finite = [client for client in clients if math.isfinite(seen.losses[client])]
        total = sum(sizes[client] for client in finite)
        failures = seen.failures | dict.fromkeys(sizes.keys() - finite, NOT_FINITE)
        used = outcome.clients if self.buffer else clients  # else those that trained just now
        return replace(
            outcome,
            clients=used,
            examples=int(self.sizes[used].sum()),
            train_loss=sum(sizes[c] * seen.losses[c] for c in finite) / total if total else None,
            failures=outcome.failures | seen.failures,
            hidden_failures=None if self.clips_examples else failures,
            clipped_share=self.statistics.clipped_share,
            signal_to_noise=self.statistics.signal_to_noise,
        )

    def take_diagnostics(self) -> tuple[Attendance | None, ClipStatistics]:
        taken = self.attendance, self.statistics.on_host()
        self.attendance, self.statistics = None, ClipStatistics()
        return taken

    def add_diagnostics(self, diagnostics: tuple[Attendance, ClipStatistics]) -> None:
        own, (theirs, statistics) = self.attendance or Attendance(), diagnostics
        self.attendance = Attendance(own.losses | theirs.losses, own.failures | theirs.failures)
        self.statistics.add(statistics)

    @property
    def has_noise(self) -> bool:
        return self.terms.noise_multiplier != 0

    @property
    def accounts(self) -> Accounts:
        if self._accounts is None:
            self._accounts = self._new_accounts()
        return self._accounts

    def _new_accounts(self) -> Accounts:
        return Accounts(self.rates, self.noise_multipliers, self.terms.delta)

    def epsilon(self) -> float | None:
        return self.accounts.largest(self.ledger.steps) if self.has_noise else None

    def running_epsilon(self) -> float | None:
        """The accountant's work grows with the steps, so past 256 turns it is asked ever more
        rarely: turns are rounded up to eight binary digits. Stopping short is post-processing.
        """
        if not self.has_noise:
            return None
        steps, each = self.ledger.steps, self.steps_per_round.clip(1)
        spare = np.maximum(np.frexp(steps // each)[1] - 8, 0)
        rounded = (-(-steps // each >> spare) << spare) * each
        return self.accounts.largest(np.maximum(steps, np.minimum(rounded, self.allowed_steps)))

    def epsilons(self) -> np.ndarray | None:
        return self.accounts.each(self.ledger.steps) if self.has_noise else None

    def guarantee(self, epsilon: float | None) -> dict[str, str]:
        return guarantee(self.level, self.threat_model, epsilon, self.terms.delta, self.secure)

    def statement(self, epsilon: float | None, steps: np.ndarray) -> dict[str, str]:
        """The guarantee, and what the run promises beside it. `steps` spend `epsilon`."""
        return self.guarantee(epsilon) | (
            {"Secure aggregation": PROMISE} if self.secure_aggregation else {}
        )

    def summary(self, is_running: bool, warning: str | None) -> dict[str, Any]:
        """A running run states no epsilon: a kill would leave its figure too low."""
        epsilon = None if is_running else self.epsilon()
        charged = self.noise_multipliers[self.ledger.steps > 0]
        unknown = {"Guarantee": "Not stated until the run ends. ledger.jsonl has the spend so far."}
        stated = unknown if is_running else self.statement(epsilon, self.ledger.steps)
        return {
            "epsilon": epsilon,
            "delta": None if epsilon is None else self.terms.delta,
            "privacy": {
                "level": self.level,
                "noise_multiplier": float(max(charged, default=self.noise_multipliers.max())),
                "secure": self.secure,
                "guarantee": stated | ({"Warning": warning} if warning else {}),
            },
        }

    def open_ledger(self, path: Path) -> None:
        self.ledger.open(path, self._ledger_header())

    def _ledger_header(self) -> dict[str, Any]:
        return {
            "level": self.level,
            "secure": self.secure,
            "sample_rates": self.rates.tolist(),
            "noise_multipliers": self.noise_multipliers.tolist(),
        }

    def sync_ledger(self) -> None:
        self.ledger.sync()

    def resume(self, state: dict[str, Any], ledger: Path, rounds_left: range) -> None:
        self.load_state_dict(state)
        self.ledger.read(ledger, rounds_left.start - 1, at_least=state["steps"])
        self.allow(rounds_left)

    def state_dict(self) -> dict[str, Any]:
        """Above all the noise, which is never calibrated again. `steps` only checks the ledger."""
        return {
            "clip": self.clip,
            "calibrated_for": self.calibrated_for,
            "noise_multipliers": self.noise_multipliers,
            "steps": self.ledger.steps.copy(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clip, self.calibrated_for = state["clip"], state["calibrated_for"]
        self.noise_multipliers, self._accounts = state["noise_multipliers"], None

    def _source(self, purpose: str, round: int, client: int = 0) -> NoiseSource:
        if self.secure:
            return SecureNoise()
        return SeededNoise(partial(stream, self.terms.seed, purpose, round, client))


@cache
def _warn_of_metrics() -> None:
    logger.warning("The numbers that clients report are left out, as epsilon does not cover them.")


class PerClientMechanism(Mechanism):
    """Each client has an account. The server knows whom it picks, so picking amplifies nothing."""

    clients_add_noise = True
    _has_warned = False

    def turns(self, rounds: range) -> np.ndarray:
        turns = np.zeros(len(self.rates), dtype=np.int64)
        sampler = copy.deepcopy(self.sampler)  # which may have a state
        for round in rounds:
            turns[sampler.draw(round).clients] += 1
        return turns

    def charge(self, round: int, clients: list[int]) -> set[int]:
        admitted = set(self._admit(round, clients))
        if not self._has_warned and any(self.sizes[c] and c not in admitted for c in clients):
            self._has_warned = True
            logger.warning("From round %d, clients that have spent their budget sit out.", round)
        return admitted

    def can_afford(self, client: int) -> bool:
        return bool(self._can_pay(client))

    def noise_for(self, client: int) -> dict[str, Any]:
        later = self.allowed_steps[client] - self.ledger.steps[client]
        return {
            "noise_multiplier": float(self.noise_multipliers[client]),
            "planned": int(self.steps_per_round[client] + later),
        }
