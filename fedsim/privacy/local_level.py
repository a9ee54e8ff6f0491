"""Each client clips and noises its own update."""

import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from fedsim.clients.engine import Updates, batch_length
from fedsim.data.federation import Indices
from fedsim.dpsgd.noise import with_noise
from fedsim.dpsgd.norms import clip_scales, finite, squared_norms
from fedsim.dpsgd.statistics import ClipStatistics
from fedsim.privacy.guarantee import ThreatModel
from fedsim.privacy.mechanism import PerClientMechanism, Terms
from fedsim.rounds.records import Assignment
from fedsim.rounds.samplers import Sampler
from fedsim.rounds.transforms import Results, Transform


class LocalLevel(PerClientMechanism):
    level = "local"
    disclosed_splits = ()
    threat_model = ThreatModel(
        unit="One client's whole data, replaced by any other.",
        adversary=(
            "Everyone, the server included: each client noises its update before it leaves."
        ),
        assumptions="The cohorts are public. Every picked client replies, with equal weight.",
    )

    def __init__(self, terms: Terms, sampler: Sampler, sizes: Indices) -> None:
        super().__init__(terms, sampler, sizes, np.ones(len(sizes)), np.ones(len(sizes), np.int64))

    @property
    def sensitivity(self) -> float:
        """Other data can turn a clipped update right round."""
        return 2 * self.clip

    def transforms(self) -> list[Transform]:
        return [*super().transforms(), self._clip_and_noise]

    def _clip_and_noise(self, assignment: Assignment, results: Results) -> Results:
        for clients, rows in _every_update(assignment, results):
            released = self.release(assignment.round, clients, rows)
            yield Updates.dense(clients, released, assignment.start, rows.new_zeros(len(rows)))

    def release(self, round: int, clients: list[int], updates: Tensor) -> Tensor:
        norms = squared_norms(updates).sqrt()
        clipped = finite(updates).mul_(clip_scales(norms, self.clip)[:, None])
        deviations = (self.noise_multipliers[clients] * self.sensitivity).tolist()
        self.statistics.count(norms, self.clip)
        expected = sum(deviations) * math.sqrt(updates.shape[1])
        self.statistics.add(ClipStatistics(signal=clipped.norm(dim=1).sum(), noise=expected))
        sources = [self._source("noise", round, client) for client in clients]
        spacing = list(map(sources[0].spacing, deviations))
        return with_noise(clipped, sources[0].normal_rows(sources, deviations, clipped[0]), spacing)


def _every_update(assignment: Assignment, results: Results) -> Iterator[tuple[list[int], Tensor]]:
    """A client that is empty or fails has an update of zero. Its silence would tell."""
    like, unseen = assignment.start.parameters, set(assignment.clients)
    for result in results:
        if isinstance(result, Updates):
            unseen -= set(result.clients)
            yield from result.batches(like)
        del result
    silent, size = sorted(unseen), batch_length(like)
    for clients in (silent[first : first + size] for first in range(0, len(silent), size)):
        yield clients, like.new_zeros(len(clients), len(like))
