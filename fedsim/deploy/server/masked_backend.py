"""The backend of a deployed run under secure aggregation. A round waits for every site."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from flwr.app import MessageType, RecordDict

from fedsim.clients.engine import NOT_FINITE, describe_failures
from fedsim.deploy import protocol
from fedsim.deploy.server.backend import Sites
from fedsim.deploy.server.messenger import NOT_CONNECTED, Answer, Declined
from fedsim.privacy.plan import PrivacyPlan
from fedsim.rounds.messages import pack_assignment
from fedsim.rounds.records import Assignment
from fedsim.rounds.secure_sum import OUT_OF_RANGE, Masked, lost_round

logger = logging.getLogger(__name__)

_TRIES = 3


@dataclass
class MaskedBackend:
    sites: Sites
    privacy: PrivacyPlan
    ranks: int = 1
    dropped: int = 0

    def present(self, round: int, clients: list[int]) -> list[int]:
        """Nobody is charged until all are there."""
        messenger = self.sites.messenger
        for _ in range(_TRIES):
            if not (absent := set(clients).difference(messenger.wait_for(clients, len(clients)))):
                return clients
        raise lost_round(dict.fromkeys(absent, NOT_CONNECTED), messenger.names)

    def train(self, assignments: Sequence[Assignment]) -> Iterator[Masked]:
        (assignment,), messenger = assignments, self.sites.messenger
        content, total = pack_assignment(assignment), int(self.privacy.weights.sum())
        length = self.privacy.encoding(assignment, total).length + 1
        replies: dict[int, np.ndarray] = {}

        def write(client: int) -> RecordDict:
            facts = {"offers": self.sites.roster.offers, "total_weight": total}
            facts |= self.privacy.noise_for(client)
            return self.sites.addressed(client, assignment.round, content, **facts)

        def check(client: int, reply: RecordDict) -> Answer:
            replies[client] = protocol.masked_words(reply, length)
            return RecordDict()

        missing = assignment.clients
        for tries_left in reversed(range(_TRIES)):
            answers = messenger.ask(MessageType.TRAIN, missing, write, None, check)
            if not (failures := {c: each for c, each in answers.items() if isinstance(each, str)}):
                break
            if not tries_left or any(map(_is_final, failures.values())):
                raise lost_round(failures, messenger.names)
            missing, who = sorted(failures), describe_failures(failures, messenger.names)
            logger.warning("Round %d asks again, for want of %s.", assignment.round, who)
        yield from (Masked.of_site(client, words) for client, words in replies.items())


def _is_final(failure: str) -> bool:
    """A site that trained in vain would draw new noise, which the run has not charged."""
    return isinstance(failure, Declined) or NOT_FINITE in failure or OUT_OF_RANGE in failure
