"""The backend of a deployed run: its clients are real sites, reached by Flower's messages."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from flwr.app import MessageType, RecordDict

from fedsim.clients.engine import NOT_FINITE, Failure, Updates
from fedsim.data.federation import Indices
from fedsim.deploy import protocol
from fedsim.deploy.scales import Scales
from fedsim.deploy.server.messenger import NOT_CONNECTED, Answer, Messenger
from fedsim.deploy.server.roster import Roster
from fedsim.learning.state import ModelState
from fedsim.privacy.plan import PrivacyPlan
from fedsim.rounds import messages
from fedsim.rounds.compression import Compression
from fedsim.rounds.records import Assignment, Reply

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Sites:
    """Those of one run."""

    messenger: Messenger
    roster: Roster
    turns: Indices  # the server's own count of each client's updates that were used
    scales: Scales | None = None  # that the run has found, by which every site reads its rows

    def addressed(self, client: int, round: int, content: RecordDict, **facts: Any) -> RecordDict:
        heading, turn = self.roster.heading(client), int(self.turns[client])
        heading |= {"scales": self.scales} if self.scales else {}
        return protocol.with_facts(content, **heading, round=round, turn=turn, **facts)


@dataclass
class RemoteBackend:
    sites: Sites
    sizes: Indices
    privacy: PrivacyPlan
    min_replies: int
    compression: Compression | None
    ranks: int = 1
    dropped: int = 0
    _left_out: dict[int, str] = field(default_factory=dict)  # of this round, before it was charged
    _fell_short: bool = False  # of `min_replies`, in the last round

    def present(self, round: int, clients: list[int]) -> list[int]:
        """Where each site has an account, one that is not connected must not be charged."""
        if not self.privacy.clients_add_noise:
            return clients
        able = [client for client in clients if self.privacy.can_afford(client)]
        for client in clients:
            if self.sizes[client] and client not in able:
                name = self.sites.roster.sites[client]
                logger.info(
                    "Site %s has spent the run's budget, and sits out round %d.", name, round
                )
        wanted = len(able) if self._fell_short else self.min_replies
        connected = self.sites.messenger.wait_for(able, wanted)
        self._left_out = {client: NOT_CONNECTED for client in able if client not in connected}
        if len(connected) >= self.min_replies:
            return connected
        self._left_out |= dict.fromkeys(connected, self._too_few("could take part"))
        return []

    def train(self, assignments: Sequence[Assignment]) -> Iterator[Updates | Failure]:
        yield from (Failure(*entry) for entry in self._left_out.items())
        replies = self._ask(assignments)
        for assignment in assignments:
            results = self._results(assignment, replies)
            if not self.privacy.clients_add_noise:  # so the server does what the plan says
                for transform in self.privacy.transforms():
                    results = transform(assignment, results)
            yield from results

    def _ask(self, assignments: Sequence[Assignment]) -> dict[int, Reply | str]:
        round, like = assignments[0].round, assignments[0].start.to(_CPU)
        contents: dict[int, RecordDict] = {}
        starts = {client: each.start.parameters for each in assignments for client in each.clients}
        for each in assignments:
            holders = (client for client in each.clients if self.sizes[client])
            contents |= dict.fromkeys(holders, messages.pack_assignment(each))
        replies: dict[int, Reply] = {}

        def write(client: int) -> RecordDict:
            noise = self.privacy.noise_for(client)
            return self.sites.addressed(client, round, contents[client], **noise)

        def check(client: int, content: RecordDict) -> Answer:
            if self.compression:
                content = messages.decompressed(content, starts[client], self.compression.decode)
            reply = messages.unpack_reply(content, client, like)
            if fault := self._fault_in(reply, like):
                return fault
            replies[client] = reply
            return RecordDict()

        # With a secret cohort, one site's presence must not decide whether others are in the sum.
        wanted = None if self.privacy.has_secret_cohorts else self.min_replies
        answers = self.sites.messenger.ask(
            MessageType.TRAIN, sorted(contents), write, wanted, check
        )
        failures = {client: each for client, each in answers.items() if isinstance(each, str)}
        self._fell_short = len(replies) < (wanted or 0)
        if self._fell_short:
            return {**failures, **dict.fromkeys(replies, self._too_few("gave a sound reply"))}
        return {**failures, **replies}

    def _fault_in(self, reply: Reply, like: ModelState) -> str | None:
        expected = self.sites.roster.heading(reply.clients[0])["examples"] or 1
        if reply.examples != expected:
            return f"it counts {reply.examples:,} examples, and joined with {expected:,}"
        if not (math.isfinite(reply.loss or 0) and reply.state.is_finite(like)):
            return NOT_FINITE
        if reply.loss is None and not self.privacy.clients_add_noise:
            raise ValueError("it has no train_loss")
        return None

    def _results(
        self, assignment: Assignment, replies: dict[int, Reply | str]
    ) -> Iterator[Updates | Failure]:
        start, is_noised = assignment.start, self.privacy.clients_add_noise
        for client in assignment.clients:
            if isinstance(reply := replies.pop(client, None), str):
                yield Failure(client, reply)
            elif reply:
                end = reply.state.to(start.parameters.device)
                update = (end.parameters - start.parameters)[None]
                if is_noised:  # whatever else it sent is not covered
                    end, reply = replace(end, buffers=start.buffers), Reply([client], end, 1, 0.0)
                updates = Updates.dense([client], update, end, update.new_tensor([reply.loss]))
                metrics = {name: update.new_tensor([v]) for name, v in reply.metrics.items()}
                yield replace(updates, metrics=metrics)

    def _too_few(self, what: str) -> str:
        return f"fewer than deploy.min_replies, {self.min_replies}, {what}"
