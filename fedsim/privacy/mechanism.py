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
from fedsim.errors import InputError
from fedsim.privacy.accounting.per_client import Accounts, calibrate_each
from fedsim.privacy.accounting.rdp import Kinds
from fedsim.privacy.guarantee import ThreatModel, guarantee
from fedsim.privacy.ledger import Ledger
from fedsim.privacy.plan import PrivacyPlan
from fedsim.privacy.secure_aggregation import PROMISE
from fedsim.privacy.statistics.budget import Statistics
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
        self.releases = Statistics()  # none, until `plan_statistics`
        self.planned_statistics = 0  # the steps charged for those, and still to be
        self._accounts: dict[int, Accounts] = {}  # by the steps of statistics that they include

    def plan_statistics(self, releases: Statistics) -> None:
        """Before the noise is calibrated. The scales are charged now."""
        self.releases, self.ledger.statistics_steps = releases, releases.scale_steps
        self.planned_statistics = releases.scale_steps + releases.score_steps

    @property
    def _planned_beside(self) -> Kinds:
        return self.releases.kinds(self.planned_statistics)

    def charge_scores(self, round: int) -> int | None:
        """Returns the number of their first step, or None if the budget has no room for them."""
        first, steps, limit = (
            self.ledger.statistics_steps,
            self.releases.score_steps,
            self.terms.epsilon,
        )
        if (
            first + steps > self.planned_statistics
            or (self.ledger.steps > self.allowed_steps).any()
        ):
            return None
        if limit is not None and self.accounts.each(0).max() > limit:
            return None
        self.ledger.charge_statistics(round, steps)
        return first

    @abstractmethod
    def turns(self, rounds: range) -> np.ndarray:
        """In how many of these rounds each account stands to be charged."""

    def planned_steps(self, rounds: range) -> np.ndarray:
        return self.turns(rounds) * self.steps_per_round

    def calibrate(self, rounds: int, epsilon: float) -> None:
        # A client that is never picked may be, if the run is extended.
        turns = np.maximum(self.turns(range(1, rounds + 1)), 1)
        steps = turns * np.maximum(self.steps_per_round, 1)
        self.noise_multipliers = calibrate_each(
            self.rates, steps, epsilon, self.terms.delta, self._planned_beside
        )
        self.calibrated_for = {"rounds": rounds, "epsilon": epsilon}
        self._accounts = {}

    def allow(self, rounds: range) -> None:
        """Work out now what the coming rounds can afford, so that none waits for an accountant."""
        self.planned_statistics = self.ledger.statistics_steps + self.releases.score_steps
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
        """With room for the scores that are still to come."""
        return self._accounts_with(self.planned_statistics)

    @property
    def _spent(self) -> Accounts:
        return self._accounts_with(self.ledger.statistics_steps)

    def _accounts_with(self, steps: int) -> Accounts:
        if steps not in self._accounts:
            self._accounts[steps] = self._new_accounts(self.releases.kinds(steps))
        return self._accounts[steps]

    def _new_accounts(self, beside: Kinds) -> Accounts:
        return Accounts(self.rates, self.noise_multipliers, self.terms.delta, beside)

    def epsilon(self) -> float | None:
        return self._spent.largest(self.ledger.steps) if self.has_noise else None

    def running_epsilon(self) -> float | None:
        """The accountant's work grows with the steps, so past 256 turns it is asked ever more
        rarely: turns are rounded up to eight binary digits. Stopping short is post-processing.
        """
        if not self.has_noise:
            return None
        steps, each = self.ledger.steps, self.steps_per_round.clip(1)
        spare = np.maximum(np.frexp(steps // each)[1] - 8, 0)
        rounded = (-(-steps // each >> spare) << spare) * each
        return self._spent.largest(np.maximum(steps, np.minimum(rounded, self.allowed_steps)))

    def epsilons(self) -> np.ndarray | None:
        return self._spent.each(self.ledger.steps) if self.has_noise else None

    def guarantee(self, epsilon: float | None) -> dict[str, str]:
        return guarantee(self.level, self.threat_model, epsilon, self.terms.delta, self.secure)

    def statement(
        self, epsilon: float | None, steps: np.ndarray, statistics_steps: int = 0
    ) -> dict[str, str]:
        """The guarantee, and what the run promises beside it. The steps spend `epsilon`."""
        stated = self.releases.statement(
            self.guarantee(epsilon), statistics_steps, self.terms.delta, self.clients_add_noise
        )
        return stated | ({"Secure aggregation": PROMISE} if self.secure_aggregation else {})

    def summary(self, is_running: bool, warning: str | None) -> dict[str, Any]:
        """A running run states no epsilon: a kill would leave its figure too low."""
        epsilon = None if is_running else self.epsilon()
        charged = self.noise_multipliers[self.ledger.steps > 0]
        unknown = {"Guarantee": "Not stated until the run ends. ledger.jsonl has the spend so far."}
        steps = self.ledger.steps, self.ledger.statistics_steps
        stated = unknown if is_running else self.statement(epsilon, *steps)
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
        own = {
            "noise_multiplier": self.releases.noise_multiplier,
            "steps": self.releases.scale_steps,
        }
        statistics = {"statistics": own} if self.planned_statistics else {}
        self.ledger.open(path, self._ledger_header() | statistics)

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
        # The scales' charge goes by the columns that are open, so those may not change.
        if set(state.get("statistics", {}).get("scales", ())) != set(self.releases.columns):
            raise InputError(
                "data.schema: it leaves other scales open than it did when the run began. Put it "
                "back, or begin a new run."
            )
        self.load_state_dict(state)
        self.ledger.read(ledger, rounds_left.start - 1, at_least=state["steps"])
        if self.ledger.statistics_steps < state.get("statistics", {}).get("steps", 0):
            raise InputError(
                f"{ledger} is damaged: it lacks scores that the checkpoint has paid for."
            )
        self.allow(rounds_left)

    def state_dict(self) -> dict[str, Any]:
        """Above all the noise, which is never calibrated again. `steps` only checks the ledger."""
        statistics = {
            "noise_multiplier": self.releases.noise_multiplier,
            "scales": self.releases.scales,
            "steps": self.ledger.statistics_steps,
        }
        return {
            "clip": self.clip,
            "calibrated_for": self.calibrated_for,
            "noise_multipliers": self.noise_multipliers,
            "steps": self.ledger.steps.copy(),
        } | ({"statistics": statistics} if self.planned_statistics else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clip, self.calibrated_for = state["clip"], state["calibrated_for"]
        self.noise_multipliers, self._accounts = state["noise_multipliers"], {}
        self.releases.noise_multiplier = state.get("statistics", {}).get("noise_multiplier", 0.0)

    def _source(self, purpose: str, round: int, client: int = 0) -> NoiseSource:
        return noise_source(self.secure, self.terms.seed, purpose, round, client)


def noise_source(secure: bool, seed: int, purpose: str, round: int, client: int) -> NoiseSource:
    return SecureNoise() if secure else SeededNoise(partial(stream, seed, purpose, round, client))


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
