"""The simulated Grid at each level of privacy.

A reply holds only what the mechanism covers, so no strategy can leak. What a simulation knows
beyond that is kept beside the messages, as diagnostics.
"""

import logging
import math
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from flwr.app import Message
from torch import Tensor

from fedsim.clients.engine import Failure, Updates
from fedsim.clients.task import Task
from fedsim.dpsgd.statistics import ClipStatistics
from fedsim.learning.state import ModelState
from fedsim.privacy.client_level import ClientLevel
from fedsim.privacy.local_level import LocalLevel
from fedsim.privacy.mechanism import Mechanism
from fedsim.randomness import seeded_globals, stream
from fedsim.rounds.averaging import StateMean
from fedsim.rounds.records import NOT_FINITE, Reply
from fedsim.rounds.screening import describe_failures
from fedsim.rounds.simulated_grid import Nodes, SimulatedGrid
from fedsim.tensors import fetched

logger = logging.getLogger(__name__)


@dataclass
class Attendance:
    """Who really trained in the last round."""

    losses: dict[int, float] = field(default_factory=dict)
    sizes: dict[int, int] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)

    @property
    def train_loss(self) -> float | None:
        known = [client for client in sorted(self.losses) if math.isfinite(self.losses[client])]
        total = sum(self.sizes[client] for client in known)
        return sum(self.sizes[c] * self.losses[c] for c in known) / total if total else None

    @property
    def troubles(self) -> dict[int, str]:
        """The reason for each client that failed, or whose loss is not finite."""
        spoilt = {c: NOT_FINITE for c, loss in self.losses.items() if not math.isfinite(loss)}
        return self.failures | spoilt


class PrivateGrid(SimulatedGrid):
    def __init__(self, mechanism: Any, nodes: Nodes) -> None:
        super().__init__(nodes)
        self._mechanism = mechanism
        self._has_warned = False
        self.attendance = Attendance()

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        if not self._mechanism.terms.secure:
            return super().send_and_receive(messages)
        # Dropout masks are dealt out in order, and shuffles and dropouts by a client's number. So
        # one more unit changes everyone else's, which is harmless only while they are secret.
        self._seed = secrets.randbits(256)
        with seeded_globals(stream(self._seed, "globals"), self._nodes.like.parameters.device):
            return super().send_and_receive(messages)

    def _begin(self, round: int, groups: list[list[int]]) -> None:
        self.attendance = Attendance()
        asked = self._present(round, sorted(chain(*groups)))
        self._active = set(self._mechanism.admit(round, asked))
        if not self._has_warned and any(self._sizes[c] and c not in self._active for c in asked):
            self._has_warned = True
            logger.warning("From round %d, clients that have spent their budget sit out.", round)

    def briefing(self, clients: list[int]) -> Any:
        return self._mechanism.state(), self._mechanism.noise_multipliers[self._accounts(clients)]

    def take_briefing(self, clients: list[int], briefing: Any) -> None:
        mechanism, (state, multipliers) = self._mechanism, briefing
        mechanism.noise_multipliers[self._accounts(clients)] = multipliers
        mechanism.restore(state, mechanism.noise_multipliers)
        self.attendance, mechanism.statistics = Attendance(), ClipStatistics()

    def findings(self) -> tuple[Attendance, ClipStatistics]:
        return self.attendance, self._mechanism.statistics.on_host()

    def take_findings(self, findings: tuple[Attendance, ClipStatistics]) -> None:
        for name, entries in vars(findings[0]).items():
            getattr(self.attendance, name).update(entries)
        self._mechanism.statistics.add(findings[1])

    def _accounts(self, clients: list[int]) -> list[int]:
        return clients

    def _outcomes(self, task: Task, clients: list[int]) -> Iterator[Updates | Failure]:
        trained: list[int] = []
        losses = []
        for outcome in super()._outcomes(task, clients):
            if isinstance(outcome, Failure):
                self.attendance.failures[outcome.client] = outcome.reason
            else:
                trained += outcome.clients
                losses.append(outcome.losses)
                # Buffers are not covered, so they leave as they came. Nor is the loss.
                count, buffers = len(outcome.clients), task.start.buffers
                unchanged = {name: b.expand(count, *b.shape) for name, b in buffers.items()}
                outcome = replace(outcome, buffers=unchanged, losses=torch.zeros_like(losses[-1]))
            yield outcome
            del outcome
        if trained:
            self.attendance.losses |= zip(trained, torch.cat(losses).tolist(), strict=True)
            self.attendance.sizes |= zip(trained, self._sizes[trained].tolist(), strict=True)

    def _warn_of_zeros(self, round: int) -> None:
        if failures := self.attendance.troubles:
            trouble = describe_failures(failures, self._nodes.names)
            logger.warning("Round %d had trouble with %s.", round, trouble)


class SampleLevelGrid(PrivateGrid):
    """The engine has done the clipping and noising."""

    def _train(self, task: Task, clients: list[int]) -> Iterator[Reply | Failure]:
        for reply in super()._train(task, clients):
            yield replace(reply, loss=None) if isinstance(reply, Reply) else reply


class LocalLevelGrid(PrivateGrid):
    _mechanism: LocalLevel

    def _train(self, task: Task, clients: list[int]) -> Iterator[Reply]:
        yield from super()._train(task, clients)
        self._warn_of_zeros(task.round)

    def work(self, task: Task, clients: list[int]) -> Iterator[Reply]:
        start, release = task.start, partial(self._mechanism.release, task.round)
        released = ((c, release(c, update)) for c, update in self._updates(task, clients))
        if not self._nodes.merge:
            ends = ((client, start.parameters + update) for client, update in released)
            for client, end in fetched(ends, start.parameters):
                yield Reply([client], ModelState(end, start.buffers), examples=1, loss=None)
        elif clients:
            mean, one = StateMean(start), torch.ones(1)
            for _, update in released:
                mean.add(update, {}, one)
            yield Reply(sorted(clients), mean.result(), examples=len(clients), loss=None)

    def _updates(self, task: Task, clients: list[int]) -> Iterator[tuple[int, Tensor]]:
        """A client that is empty or fails has an update of zero. Its silence would tell."""
        silent = set(clients)
        for outcome in self._outcomes(task, clients):
            if isinstance(outcome, Updates):
                silent -= set(outcome.clients)
                yield from ((c, outcome.of(index)) for index, c in enumerate(outcome.clients))
        for client in sorted(silent):
            yield client, torch.zeros_like(task.start.parameters)


class ClientLevelGrid(PrivateGrid):
    """The cohort is secret. So the nodes are stand-ins, as many as a cohort is expected to hold,
    and they answer with one reply: the noised mean of the real cohort.
    """

    _mechanism: ClientLevel

    def get_node_ids(self) -> Iterable[int]:
        return range(self._mechanism.expected_cohort)

    def _begin(self, round: int, groups: list[list[int]]) -> None:
        if groups != [list(self.get_node_ids())]:
            raise ValueError(
                "client-level privacy draws the cohort itself, so a strategy must send every node "
                "the same message. Set the cohort with server.clients_per_round"
            )
        self.attendance = Attendance()
        self._active = set(self._present(round, self._mechanism.begin(round)))

    def _train(self, task: Task, clients: list[int]) -> Iterator[Reply]:
        start = task.start
        sums = [total.to(start.parameters) for total in super()._train(task, sorted(self._active))]
        mean = self._mechanism.release(task.round, torch.stack(sums).sum(dim=0))
        yield Reply(clients, ModelState(start.parameters + mean, start.buffers), len(clients), None)
        self._warn_of_zeros(task.round)

    def work(self, task: Task, clients: list[int]) -> Iterator[Tensor]:
        """Their clipped sum. The noise is added once, to the sum of all such."""
        outcomes = self._outcomes(task, clients)
        groups: Any = filter(lambda outcome: isinstance(outcome, Updates), outcomes)
        yield self._mechanism.clipped_sum(groups, like=task.start.parameters)

    def _accounts(self, clients: list[int]) -> list[int]:
        return [0]


def private_grid(mechanism: Mechanism, nodes: Nodes) -> PrivateGrid:
    kinds = {"sample": SampleLevelGrid, "local": LocalLevelGrid, "client": ClientLevelGrid}
    return kinds[mechanism.level](mechanism, nodes)
