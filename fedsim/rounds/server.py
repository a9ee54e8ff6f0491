"""The round."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedsim.clients.engine import NOT_FINITE, describe_failures
from fedsim.clients.methods.server_side import ServerSide
from fedsim.errors import RunError
from fedsim.learning.learner import Learner
from fedsim.learning.state import ModelState, set_gradients
from fedsim.randomness import seeded_globals, stream
from fedsim.rounds.aggregators import Aggregator
from fedsim.rounds.backends import Backend
from fedsim.rounds.records import Aggregate, Assignment, EachClient, Outcome, Reply
from fedsim.rounds.samplers import Cohort, Sampler

logger = logging.getLogger(__name__)


class ServerStrategy(Protocol):
    name: str
    needs_only_mean: bool
    optimizer: Any  # torch's, if it steps with one
    metrics: dict[str, float]  # that it has reported in this round

    def assign(self, round: int, start: ModelState, cohort: Cohort) -> list[Assignment]: ...

    def step(
        self, round: int, start: ModelState, mean: Reply, each: EachClient | None
    ) -> Tensor | None:
        """The next parameters, if it gives any."""

    def note_edit(self, parameters: Tensor) -> None:
        """A callback has changed the model."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Privacy(Protocol):
    """What the round needs of a `privacy.plan.PrivacyPlan`."""

    def charge(self, round: int, clients: list[int]) -> set[int]: ...

    def aggregator(
        self, start: ModelState, assignments: Sequence[Assignment], needs_only_mean: bool
    ) -> Aggregator: ...

    def observed(self, outcome: Outcome) -> Outcome: ...


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Diverged(RunError):
    """The model, or every update to it, stopped being finite."""

    @classmethod
    def in_round(cls, round: int, sign: str) -> "Diverged":
        return cls(f"The run diverged in round {round}: {sign}. Try a lower learning rate.")


@dataclass
class Server:
    """After a round, `learner` holds the new model, with the pseudo-gradient in `.grad`."""

    learner: Learner
    state: ModelState  # on the learner's device, and only ever replaced
    sampler: Sampler
    backend: Backend
    strategy: ServerStrategy
    privacy: Privacy
    method: ServerSide
    rounds_trained: np.ndarray  # by each client
    seed: int
    names: Sequence[str] | None = None  # else, clients go by their numbers
    parts: dict[str, Stateful] = field(default_factory=dict)  # whatever else has state

    def run_round(self, round: int) -> Outcome:
        start, strategy, privacy = self.state, self.strategy, self.privacy
        # Strategies, and perhaps the user's code, draw from the global generators.
        with seeded_globals(stream(self.seed, "globals", round), self.learner.device):
            assignments = strategy.assign(round, start, self.sampler.draw(round))
            if not assignments:
                return self._advance(round, Aggregate(None, {}), None)
            asked = sorted(client for each in assignments for client in each.clients)
            admitted = privacy.charge(round, self.backend.present(round, asked))
            assignments = [each.among(admitted) for each in assignments]

            aggregator = privacy.aggregator(start, assignments, strategy.needs_only_mean)
            for updates in self.backend.train(assignments):
                aggregator.add(updates)
                del updates  # frees this chunk before the next is trained
            aggregate = aggregator.finish()
            mean, each = aggregate.mean, aggregate.each
            parameters = strategy.step(round, start, mean, each) if mean else None

        return self._recorded(round, privacy.observed(self._advance(round, aggregate, parameters)))

    def _advance(self, round: int, aggregate: Aggregate, parameters: Tensor | None) -> Outcome:
        start, mean, failures = self.state, aggregate.mean, aggregate.failures
        set_gradients(
            self.learner.model, start.parameters - (mean.state if mean else start).parameters
        )
        if missing := describe_failures(failures, self.names):
            logger.warning("Round %d goes on without %s.", round, missing)
        if mean is None or parameters is None:
            self.load(start)
            return Outcome(
                failures=failures,
                setback="the strategy returned no model" if mean else missing or None,
                diverging=not mean and NOT_FINITE in failures.values(),
            )
        kept = self.method.next_state(start.method, mean.state.method, mean.examples)
        if not (new := ModelState(parameters, mean.state.buffers, kept)).is_finite(start):
            raise Diverged.in_round(round, "the strategy's model is not finite")
        self.load(new)
        return Outcome(
            mean.clients, mean.examples, mean.loss, failures, moved=True, metrics=mean.metrics
        )

    def _recorded(self, round: int, outcome: Outcome) -> Outcome:
        self.rounds_trained[outcome.clients] += 1
        if outcome.hidden_failures:
            trouble = describe_failures(outcome.hidden_failures, self.names)
            logger.warning("Round %d had trouble with %s.", round, trouble)
        return replace(outcome, dropped=self.backend.dropped)

    def load(self, state: ModelState) -> None:
        self.state = state.to(self.learner.device)
        self.state.load_into(self.learner.model)

    @contextmanager
    def lending_model(self, purpose: str, round: int) -> Iterator[None]:
        """Whatever a callback does to `learner`'s model then holds."""
        with seeded_globals(stream(self.seed, purpose, round), self.learner.device):
            yield
        before = self.state
        self.state = replace(ModelState.of(self.learner.model), method=before.method)
        if not self.state.parameters.equal(before.parameters):
            self.strategy.note_edit(self.state.parameters)

    def state_dict(self) -> dict[str, Any]:
        """On the host, so that it can be saved even if the device fails."""
        state = self.state.to(torch.device("cpu"))
        narrowest = np.min_scalar_type(self.rounds_trained.max())  # there may be millions
        return {
            "parameters": state.parameters,
            "buffers": state.buffers,
            "method": state.method,
            "rounds_trained": self.rounds_trained.astype(narrowest),
            "strategy": self.strategy.state_dict(),
            **{name: part.state_dict() for name, part in self.parts.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.strategy.load_state_dict(state["strategy"])
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        self.roll_back(state)

    def roll_back(self, state: dict[str, Any]) -> None:
        """For a run that is ending. Its strategy, which may not be restorable, is done with."""
        self.rounds_trained[:] = state["rounds_trained"]
        self.load(ModelState(state["parameters"], state["buffers"], state["method"]))
