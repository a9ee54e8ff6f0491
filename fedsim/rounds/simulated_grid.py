"""The Grid of a simulation: its nodes are an engine's clients."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Protocol

from flwr.app import Error, Message, MessageType, RecordDict

from fedsim.clients.engine import Engine, Failure, Updates
from fedsim.clients.faults import draw_present
from fedsim.clients.task import Recipe, Task
from fedsim.data.federation import Indices
from fedsim.learning.state import ModelState
from fedsim.rounds.grids import InProcessGrid
from fedsim.rounds.records import pack_reply, unpack_state
from fedsim.rounds.replying import merged, one_each

logger = logging.getLogger(__name__)


class Team(Protocol):
    """Other processes, each with a grid of its own."""

    @property
    def ranks(self) -> int: ...

    def spread(self, grid: "SimulatedGrid", task: Task, clients: list[int]) -> list[Any]:
        """All that the grids' `work` yields, each for a share of `clients`."""


@dataclass(frozen=True)
class Nodes:
    engine: Engine
    sizes: Indices
    like: ModelState  # a model as it travels, on the engine's device
    seed: int
    recipe: Recipe
    merge: bool  # whether one reply may hold the clients' mean
    dropout: float = 0.0  # the chance that a picked client misses its round
    names: Sequence[str] | None = None  # else, clients go by their numbers
    team: Team | None = None


class SimulatedGrid(InProcessGrid):
    """A node's id is its client's number."""

    def __init__(self, nodes: Nodes) -> None:
        super().__init__()
        self._nodes = nodes
        self._sizes = nodes.sizes
        self._seed = nodes.seed
        self._unknown_keys: set[str] = set()
        self._active: set[int] = set()  # who trains in this round
        self.dropped = 0  # in the last round

    @property
    def sizes(self) -> Indices:
        return self._sizes

    @property
    def ranks(self) -> int:
        return self._nodes.team.ranks if self._nodes.team else 1

    def get_node_ids(self) -> Iterable[int]:
        return range(len(self._sizes))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        # Clients that were sent the same thing train together.
        groups: dict[object, dict[int, Message]] = defaultdict(dict)
        keys: dict[int, object] = {}
        for message in list(messages):
            if message.metadata.message_type != MessageType.TRAIN:
                raise ValueError(f"clients take no {message.metadata.message_type!r} message")
            if id(message.content) not in keys:
                keys[id(message.content)] = _identity(message.content)
            groups[keys[id(message.content)]][message.metadata.dst_node_id] = message
        ordered = sorted(groups.values(), key=min)
        tasks = [self._task(next(iter(group.values())).content) for group in ordered]
        if tasks:
            self._begin(tasks[0].round, [sorted(group) for group in ordered])
        return [reply for pair in zip(tasks, ordered, strict=True) for reply in self._answer(*pair)]

    def _begin(self, round: int, groups: list[list[int]]) -> None:
        """Called before anyone trains. Under privacy, this is where the round is charged."""
        self._active = set(self._present(round, sorted(chain(*groups))))

    def _present(self, round: int, asked: list[int]) -> list[int]:
        present = draw_present(self._seed, self._nodes.dropout, round, asked)
        self.dropped = len(asked) - len(present)
        return present

    def _answer(self, task: Task, instructions: dict[int, Message]) -> Iterator[Message]:
        silent = set(instructions)
        for reply in self._train(task, sorted(instructions)):
            if isinstance(reply, Failure):
                silent.discard(reply.client)
                yield Message(Error(0, reply.reason), reply_to=instructions[reply.client])
            else:
                silent.difference_update(reply.clients)
                yield Message(pack_reply(reply), reply_to=instructions[reply.clients[0]])
        for client in sorted(silent):
            yield Message(RecordDict(), reply_to=instructions[client])

    def _task(self, content: RecordDict) -> Task:
        config = {k: v for record in content.config_records.values() for k, v in record.items()}
        for key in sorted(config.keys() - {"server-round", "proximal-mu", "lr"}):
            if key not in self._unknown_keys:
                self._unknown_keys.add(key)
                logger.warning("Clients ignore the strategy's %r. They read lr, proximal-mu.", key)
        recipe, like = self._nodes.recipe, self._nodes.like
        lr, mu = config.get("lr", recipe.optimizer.lr), config.get("proximal-mu", 0.0)
        if not (isinstance(lr, int | float) and isinstance(mu, int | float) and min(lr, mu) >= 0):
            raise ValueError(f"lr is {lr!r} and proximal-mu is {mu!r}; neither may be negative")
        round = int(config["server-round"])  # type: ignore[arg-type]
        recipe = replace(recipe.with_lr(lr).in_round(round), proximal_mu=mu)
        return Task(
            self._seed, round, unpack_state(content, like).to(like.parameters.device), recipe
        )

    def _train(self, task: Task, clients: list[int]) -> Iterable[Any]:
        active = [client for client in clients if client in self._active]
        team = self._nodes.team
        return team.spread(self, task, active) if team else self.work(task, active)

    def briefing(self, clients: list[int]) -> Any:
        """What another process's grid must know to `work` for these clients."""

    def take_briefing(self, clients: list[int], briefing: Any) -> None: ...

    def findings(self) -> Any:
        """What this process's `work` has left beside its results, for the leading grid."""

    def take_findings(self, findings: Any) -> None: ...

    def work(self, task: Task, clients: list[int]) -> Iterator[Any]:
        """The part of a round that processes can share. It yields replies and failures."""
        answer = merged if self._nodes.merge else one_each
        return answer(self._outcomes(task, clients), task.start, self._sizes)

    def _outcomes(self, task: Task, clients: list[int]) -> Iterator[Updates | Failure]:
        holders = [client for client in clients if self._sizes[client]]
        return self._nodes.engine.train(task, holders)


def _identity(content: RecordDict) -> object:
    arrays = [array.data for record in content.array_records.values() for array in record.values()]
    configs = [repr(sorted(record.items())) for record in content.config_records.values()]
    return *arrays, *configs
