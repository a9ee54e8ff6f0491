"""Real sites, as the server's half of a private statistic asks them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from flwr.app import RecordDict

from fedsim.clients.engine import describe_failures
from fedsim.deploy import protocol
from fedsim.deploy.server.messenger import Answer, Messenger
from fedsim.privacy.statistics.queries import Noised, Query, noise_deviation
from fedsim.privacy.statistics.sites import Unanswered

logger = logging.getLogger(__name__)


@dataclass
class RemoteSites:
    """For one release, of so many `steps`. A site that misses a query is not asked the rest."""

    messenger: Messenger
    kind: str
    clients: list[int]
    level: str
    steps: int
    write: Callable[[int, dict[str, Any]], RecordDict]  # a message, with these facts in it
    answers: list[dict[int, Noised]] = field(default_factory=list)  # for each query so far
    of_persons: set[int] = field(default_factory=set)  # those that count persons, and not rows

    def ask(self, query: Query, noise_multiplier: float, step: int = 0) -> Noised:
        facts = {"query": query.model_dump(), "noise_multiplier": float(noise_multiplier)}
        facts["planned"] = self.steps - len(self.answers)
        deviation, found = noise_deviation(query, noise_multiplier, self.level), dict[int, Noised]()

        def check(client: int, content: RecordDict) -> Answer:
            told = protocol.facts(content)
            vector = np.array(told["noised"], dtype=float)
            if vector.shape != (sum(query.lengths),) or not np.isfinite(vector).all():
                raise ValueError(f"expected {sum(query.lengths):,} finite numbers")
            found[client] = Noised(vector, deviation)
            self.of_persons |= {client} if told.get("of_persons") is True else set()
            return content

        replies = self.messenger.ask(
            self.kind, self.clients, lambda client: self.write(client, facts), 0, check
        )
        failures = {client: each for client, each in replies.items() if isinstance(each, str)}
        who = describe_failures(failures, self.messenger.names)
        if not found:
            raise Unanswered(f"No site sent its statistics: {who}.")
        if failures:
            logger.warning("The statistics are without %s.", who)
        self.clients = sorted(found)
        self.answers.append(found)
        return self.total(self.clients, -1)

    def total(self, clients: list[int], query: int) -> Noised:
        return reduce(add, (self.answers[query][client] for client in clients))
