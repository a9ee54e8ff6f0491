"""The one module that speaks to a Flower strategy, with the messages that its page promises."""

import copy
import logging
import random
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.serverapp.strategy import FedAvgM, Strategy
from torch import Tensor

from fedsim.device_errors import raise_device_error
from fedsim.errors import RunError
from fedsim.learning.reported import numbers
from fedsim.learning.state import ModelState
from fedsim.rounds import messages, strategies
from fedsim.rounds.messages import ConfigRecord, Message
from fedsim.rounds.records import Assignment, EachClient, Reply
from fedsim.rounds.samplers import Cohort
from fedsim.rounds.shortcuts import Shortcut, find_shortcut
from fedsim.rounds.strategy_state import SavedStrategy
from fedsim.user_code import describe_located

logger = logging.getLogger(__name__)

_CLIENTS_OWN = ("train_loss", "num-examples")
_USED: "weakref.WeakValueDictionary[int, Strategy]" = weakref.WeakValueDictionary()


class StrategyAdapter:
    optimizer = None

    def __init__(self, strategy: Strategy) -> None:
        self.flower = strategy
        self.name = type(strategy).__name__
        self.needs_only_mean = strategies.needs_only_mean(strategy)
        self._shortcut: Shortcut | None = None  # in this round
        self._sent: dict[int, Message] = {}  # in this round, by node
        self._unknown_keys: set[str] = set()
        self.metrics: dict[str, float] = {}

    def assign(self, round: int, start: ModelState, cohort: Cohort) -> list[Assignment]:
        _USED[id(self.flower)] = self.flower
        self.metrics = {}
        self._shortcut = find_shortcut(self.flower)  # anew, since a callback may set its options
        if self._shortcut:
            return assign_to_all(round, start, cohort, getattr(self.flower, "proximal_mu", 0.0))
        if not (nodes := cohort.nodes):
            return []
        with self._blaming(round):
            if len(nodes) < (least := strategies.fewest_nodes(self.flower)):
                raise ValueError(f"it would wait for {least} nodes, and the round has {len(nodes)}")
            arrays = messages.pack_parameters(start.parameters)
            config, grid = ConfigRecord({messages.ROUND: round}), messages.CohortGrid(nodes)
            sent = list(self.flower.configure_train(round, arrays, config, grid))
            self._sent = {message.metadata.dst_node_id: message for message in sent}
            if len(self._sent) < len(sent) or not self._sent.keys() <= set(nodes):
                raise ValueError("it must write only to the grid's nodes, and once to each")
            assignments = [self._read(round, start, *group) for group in messages.grouped(sent)]
            if not (assignments or cohort.may_be_skipped):
                raise ValueError(
                    "it sent nothing, and with a minimum separation every round counts"
                )
            if cohort.placeholders is None or not assignments:
                return assignments
            if [each.clients for each in assignments] != [nodes]:
                raise ValueError(
                    "client-level privacy draws the cohort itself, so a strategy must send every "
                    "node the same message. Set the cohort with server.clients_per_round"
                )
        return [replace(assignments[0], clients=cohort.clients)]

    def _read(self, round: int, start: ModelState, content: Any, nodes: list[int]) -> Assignment:
        for key in sorted(messages.config_of(content).keys() - {*messages.CONFIG_KEYS}):
            if key not in self._unknown_keys:
                self._unknown_keys.add(key)
                logger.warning("Clients ignore the strategy's %r. They read lr, proximal-mu.", key)
        found = messages.unpack_assignment(content, round, nodes, ModelState(start.parameters, {}))
        return replace(found, start=replace(start, parameters=found.start.parameters))

    def step(
        self, round: int, start: ModelState, mean: Reply, each: EachClient | None
    ) -> Tensor | None:
        if self._shortcut:
            return self._shortcut(mean, each).to(start.parameters.device)
        origin = start.parameters.cpu() if strategies.needs_centring(self.flower) else None
        replies = [
            self._message(reply, origin) for reply in (each.take_replies() if each else [mean])
        ]
        with self._blaming(round), np.errstate(over="ignore", invalid="ignore"):
            arrays, told = self.flower.aggregate_train(round, replies)
            self.metrics = numbers({n: v for n, v in (told or {}).items() if n not in _CLIENTS_OWN})
            if arrays is None:
                return None
            parameters = messages.unpack_parameters(arrays, start.parameters)
        return parameters if origin is None else start.parameters + parameters

    def _message(self, reply: Reply, origin: Tensor | None) -> Message:
        end = reply.state.parameters.cpu()
        shown = replace(
            reply, state=ModelState(end if origin is None else end - origin, {}), metrics={}
        )
        node = reply.clients[0]  # a buffered update answers a message of an earlier round
        asked = self._sent.get(node) or messages.blank_message(node)
        return Message(messages.pack_reply(shown), reply_to=asked)

    def note_edit(self, parameters: Tensor) -> None:
        if isinstance(self.flower, FedAvgM):  # which would go on from its own copy of the model
            self.flower.current_arrays = messages.pack_parameters(parameters)

    def state_dict(self) -> dict[str, Any]:
        return SavedStrategy.of(self.flower).state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        SavedStrategy.from_state_dict(state).restore(self.flower)

    @contextmanager
    def _blaming(self, round: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise_device_error(error)
            cause = describe_located(error)
            raise RunError(f"{self.name} failed in round {round}: {cause}") from error


def assign_to_all(round: int, start: ModelState, cohort: Cohort, mu: float) -> list[Assignment]:
    """As Flower's FedAvg does. That shuffles the nodes, and users' code may draw after it."""
    nodes = cohort.nodes
    random.sample(nodes, len(nodes))
    return [Assignment(round, cohort.clients, start, proximal_mu=mu)]


def has_run(strategy: Strategy) -> bool:
    """Whether it, or what it is a copy of, has been through any run's round in this process."""
    return id(strategy) in _USED


def copy_strategy(strategy: Strategy) -> Strategy:
    own = copy.deepcopy(strategy)
    if has_run(strategy):
        _USED[id(own)] = own
    return own
