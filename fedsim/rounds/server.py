"""One round, over any Flower Grid."""

import copy
import logging
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from flwr.app import ConfigRecord, Message
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import Tensor

from fedsim.clients.methods.server_side import ServerSide
from fedsim.device_errors import raise_device_error
from fedsim.errors import RunError
from fedsim.learning.learner import Learner
from fedsim.learning.state import ModelState, copy_trainable
from fedsim.randomness import seeded_globals, stream
from fedsim.rounds import records
from fedsim.rounds.cohorts import draw_cohort
from fedsim.rounds.grids import CohortView
from fedsim.rounds.screening import describe_failures, screen
from fedsim.rounds.strategies import needs_centring
from fedsim.user_code import describe_located

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_USED: "weakref.WeakValueDictionary[int, Strategy]" = weakref.WeakValueDictionary()


def has_run(strategy: Strategy) -> bool:
    """Whether it, or what it is a copy of, has been through any run's round in this process."""
    return id(strategy) in _USED


def copy_strategy(strategy: Strategy) -> Strategy:
    own = copy.deepcopy(strategy)
    if has_run(strategy):
        _USED[id(own)] = own
    return own


class Diverged(RunError):
    """The model, or every update to it, stopped being finite."""

    @classmethod
    def in_round(cls, round: int, sign: str) -> "Diverged":
        return cls(f"The run diverged in round {round}: {sign}. Try a lower learning rate.")


@dataclass(frozen=True)
class Outcome:
    clients: list[int]  # whose updates were used
    examples: int
    train_loss: float | None
    failed: int
    setback: str | None = None  # why the model did not move, though clients tried
    diverging: bool = False


class Server:
    """After a round, `learner` holds the new model, with the pseudo-gradient in `.grad`."""

    def __init__(
        self,
        learner: Learner,
        strategy: Strategy,
        grid: Grid,
        cohort_size: int,
        seed: int,
        side: ServerSide,
        names: Sequence[str] | None = None,
    ) -> None:
        self.learner = learner
        self.strategy = strategy
        self.state = side.first_state(learner.model).to(_CPU)
        self._side = side
        self._names = names
        self._start = Learner(copy_trainable(learner.model), None, None, learner.device, None)
        self._grid = grid
        self._cohort_size = cohort_size
        self._seed = seed

    def load(self, state: ModelState) -> None:
        self.state = state
        state.load_into(self.learner.model)

    @contextmanager
    def lending_model(self, purpose: str, round: int) -> Iterator[None]:
        """Whatever a callback does to `learner`'s model then holds."""
        with seeded_globals(stream(self._seed, purpose, round), self.learner.device):
            yield
        own = ModelState.of(self.learner.model).to(_CPU)
        self.state = ModelState(own.parameters, self.state.buffers | own.buffers)

    def run_round(self, round: int) -> Outcome:
        _USED[id(self.strategy)] = self.strategy
        # Flower's strategies, and perhaps the user's code, draw from the global generators.
        with seeded_globals(stream(self._seed, "globals", round), self.learner.device):
            instructions = self._instructions(round)
            with self._blaming_strategy(round, ValueError):
                replies = self._grid.send_and_receive(instructions)
            asked = [message.metadata.dst_node_id for message in instructions]
            screened = screen(replies, asked, self.state)
            mean = screened.mean
            parameters = self._aggregate(round, screened.usable) if mean else None

        self._expose_pseudo_gradient(mean.state if mean else self.state)
        missing = describe_failures(screened.failures, self._names)
        if missing:
            logger.warning("Round %d goes on without %s.", round, missing)
        if mean is None or parameters is None:
            self.load(self.state)
            setback = "the strategy returned no model" if mean else missing
            diverging = not mean and records.NOT_FINITE in screened.failures.values()
            return Outcome([], 0, None, len(screened.failures), setback or None, diverging)

        buffers = self._side.next_buffers(self.state.buffers, mean.state.buffers, mean.examples)
        new = ModelState(parameters, buffers)
        if not new.is_finite(self.state):
            raise Diverged.in_round(round, "the strategy's model is not finite")
        self.load(new)
        return Outcome(mean.clients, mean.examples, mean.loss, len(screened.failures))

    def _cohort(self, round: int) -> list[int]:
        nodes = self._grid.get_node_ids()
        ordered: Sequence[int] = nodes if isinstance(nodes, range) else sorted(nodes)
        picked = draw_cohort(self._seed, len(ordered), self._cohort_size, round)
        return [ordered[index] for index in picked]

    def _instructions(self, round: int) -> list[Message]:
        arrays, cohort = records.pack_parameters(self.state.parameters), self._cohort(round)
        config = ConfigRecord({"server-round": round})
        with self._blaming_strategy(round):
            messages = list(
                self.strategy.configure_train(round, arrays, config, CohortView(cohort))
            )
            asked = {message.metadata.dst_node_id for message in messages}
            if len(asked) < len(messages) or not asked <= set(cohort):
                raise ValueError("it must write only to the grid's nodes, and once to each")
        buffers = records.pack_buffers(self.state.buffers)
        for content in {id(message.content): message.content for message in messages}.values():
            # It keys the noise, so a strategy must not be able to have it drawn twice.
            stamped = [each for each in content.config_records.values() if "server-round" in each]
            for record in stamped:
                record["server-round"] = round
            if not stamped:
                content["round"] = ConfigRecord({"server-round": round})
            if buffers:
                content[records.BUFFERS] = buffers
        return messages

    def _aggregate(self, round: int, replies: list[Message]) -> Tensor | None:
        start, centred = self.state.parameters, needs_centring(self.strategy)
        if centred:
            for content in (reply.content for reply in replies):
                ((key, record),) = content.array_records.items()
                content[key] = records.pack_parameters(
                    records.unpack_parameters(record, start) - start
                )
        with self._blaming_strategy(round), np.errstate(over="ignore", invalid="ignore"):
            arrays, _ = self.strategy.aggregate_train(round, replies)
            if arrays is None:
                return None
            parameters = records.unpack_parameters(arrays, start)
        return start + parameters if centred else parameters

    def _expose_pseudo_gradient(self, mean: ModelState) -> None:
        self.state.load_into(self._start.model)
        mean.load_into(self.learner.model)
        self.learner -= self._start
        for parameter in self.learner.model.parameters():
            if not parameter.requires_grad:
                parameter.grad = None  # zeros would dilute the statistics

    @contextmanager
    def _blaming_strategy(self, round: int, kind: type[Exception] = Exception) -> Iterator[None]:
        try:
            yield
        except kind as error:
            raise_device_error(error)
            name = type(self.strategy).__name__
            raise RunError(f"{name} failed in round {round}: {describe_located(error)}") from error
