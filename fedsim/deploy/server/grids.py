"""The Grid that the round loop sees in deployment: a node's id is its client's number."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from flwr.app import Error, Message, MessageType, RecordDict

from fedsim.clients.engine import DenseChange, Failure, Updates
from fedsim.clients.task import Task
from fedsim.deploy import protocol
from fedsim.deploy.server.messenger import Answer, Messenger
from fedsim.deploy.server.roster import Roster
from fedsim.learning.state import ModelState
from fedsim.privacy.client_level import ClientLevel
from fedsim.privacy.mechanism import Mechanism
from fedsim.rounds import records
from fedsim.rounds.private_grids import ClientLevelGrid
from fedsim.rounds.screening import describe_failures
from fedsim.rounds.simulated_grid import Nodes, SimulatedGrid

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Remote:
    """The sites of one run."""

    messenger: Messenger
    roster: Roster
    min_replies: int
    turns: Counter[int] = field(default_factory=Counter)  # each client's updates that were used

    def addressed(self, client: int, round: int, content: RecordDict, **facts: Any) -> RecordDict:
        heading, turn = self.roster.heading(client), self.turns[client]
        return protocol.with_facts(content, **heading, round=round, turn=turn, **facts)

    def checked_reply(
        self, client: int, content: RecordDict, like: ModelState, is_noised: bool
    ) -> Answer:
        """Packed afresh, so that nothing else in it reaches the strategy."""
        reply = records.unpack_reply(content, client, like)
        expected = self.roster.heading(client)["examples"] or 1
        if reply.examples != expected:
            return f"it counts {reply.examples:,} examples, and joined with {expected:,}"
        if not reply.is_finite(like):
            return records.NOT_FINITE
        if reply.loss is None and not is_noised:
            raise ValueError("it has no train_loss")
        buffers = {name: reply.state.buffers[name].to(b.dtype) for name, b in like.buffers.items()}
        state = ModelState(reply.state.parameters, like.buffers if is_noised else buffers)
        loss = None if is_noised else reply.loss
        return records.pack_reply(records.Reply([client], state, expected, loss))


class RemoteGrid(SimulatedGrid):
    """Without privacy, or with noise that the sites add. Then it keeps the run's account."""

    def __init__(self, remote: Remote, nodes: Nodes, mechanism: Mechanism | None) -> None:
        super().__init__(nodes)
        self._remote = remote
        self._mechanism = mechanism

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        asked = {message.metadata.dst_node_id: message for message in messages}
        rounds = {client: self._round_of(message) for client, message in asked.items()}
        remote, like = self._remote, self._nodes.like.to(_CPU)
        answers = remote.messenger.ask(
            MessageType.TRAIN,
            [client for client in asked if self._sizes[client]],
            lambda client: self._instruction(client, rounds[client], asked[client].content),
            remote.min_replies,
            lambda client, content: remote.checked_reply(
                client, content, like, bool(self._mechanism)
            ),
        )
        sound = [client for client, answer in answers.items() if isinstance(answer, RecordDict)]
        if len(sound) < remote.min_replies:
            too_few = f"fewer than deploy.min_replies, {remote.min_replies}, gave a sound reply"
            answers |= dict.fromkeys(sound, too_few)
        else:
            remote.turns.update(sound)
        replies = (
            (answers.get(client, RecordDict()), message) for client, message in asked.items()
        )
        return [Message(Error(0, a) if isinstance(a, str) else a, reply_to=m) for a, m in replies]

    def _round_of(self, message: Message) -> int:
        if message.metadata.message_type != MessageType.TRAIN:
            raise ValueError(f"clients take no {message.metadata.message_type!r} message")
        return self._task(message.content).round  # which also checks what the strategy wrote

    def _instruction(self, client: int, round: int, content: RecordDict) -> RecordDict | None:
        """A site is charged as its message leaves, since an update that is lost has still left."""
        if (mechanism := self._mechanism) is None:
            return self._remote.addressed(client, round, content)
        planned = int(mechanism.allowed_steps[client] - mechanism.ledger.steps[client])
        if not mechanism.admit(round, [client]):
            name = self._remote.roster.sites[client]
            logger.info("Site %s has spent the run's budget, and sits out round %d.", name, round)
            return None
        sigma = float(mechanism.noise_multipliers[client])
        return self._remote.addressed(
            client, round, content, noise_multiplier=sigma, planned=planned
        )


class TrustedGrid(ClientLevelGrid):
    """Client-level privacy: the simulation's own Grid, with the sites for its engine."""

    name = "loop"

    def __init__(self, remote: Remote, nodes: Nodes, mechanism: ClientLevel) -> None:
        super().__init__(mechanism, replace(nodes, engine=self))
        self._remote = remote
        self._content = RecordDict()

    def train(self, task: Task, clients: Sequence[int]) -> Iterator[Updates | Failure]:
        remote, start = self._remote, task.start
        like = start.to(_CPU)
        answers = remote.messenger.ask(
            MessageType.TRAIN,
            clients,
            lambda client: remote.addressed(client, task.round, self._content),
            None,  # else one site's presence would decide whether others are in the sum
            lambda client, content: remote.checked_reply(client, content, like, is_noised=False),
        )
        for client, answer in answers.items():
            if isinstance(answer, str):
                yield Failure(client, answer)
            else:
                remote.turns[client] += 1
                reply = records.unpack_reply(answer, client, like)
                update = reply.state.parameters.to(start.parameters.device) - start.parameters
                losses = update.new_tensor([reply.loss])
                yield Updates([client], [DenseChange(update[None])], {}, losses)

    def _task(self, content: RecordDict) -> Task:
        self._content = content
        return super()._task(content)

    def _warn_of_zeros(self, round: int) -> None:
        if failures := self.attendance.failures:
            names = self._remote.roster.sites
            logger.warning(
                "Round %d goes on without %s.", round, describe_failures(failures, names)
            )


def connect(remote: Remote, nodes: Nodes, mechanism: Mechanism | None) -> SimulatedGrid:
    if isinstance(mechanism, ClientLevel):
        return TrustedGrid(remote, nodes, mechanism)
    return RemoteGrid(remote, nodes, mechanism)
