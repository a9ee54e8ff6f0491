"""Each client clips and noises its own update."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from fedsim.clients.engine import Updates
from fedsim.data.federation import Indices
from fedsim.dpsgd.norms import clip_scales, finite, joint_norm
from fedsim.dpsgd.statistics import ClipStatistics
from fedsim.privacy.guarantee import ThreatModel
from fedsim.privacy.mechanism import PerClientMechanism, Terms
from fedsim.rounds.records import Assignment
from fedsim.rounds.samplers import Sampler
from fedsim.rounds.transforms import Results, Transform

_BATCH_BYTES = 2**22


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
        start, updates = assignment.start, _every_update(assignment, results)
        released = ((c, self.release(assignment.round, c, update)) for c, update in updates)
        while batch := dict(islice(released, 1 + _BATCH_BYTES // start.parameters.nbytes)):
            rows = torch.stack(list(batch.values()))
            yield Updates.dense(list(batch), rows, start.buffers, rows.new_zeros(len(rows)))

    def release(self, round: int, client: int, update: Tensor) -> Tensor:
        norm = joint_norm([update])
        clipped = finite(update) * clip_scales(norm, self.clip)
        deviation = float(self.noise_multipliers[client]) * self.sensitivity
        self.statistics.count(norm, self.clip)
        self.statistics.add(
            ClipStatistics(signal=clipped.norm(), noise=deviation * math.sqrt(len(update)))
        )
        return self._source("noise", round, client).noised(clipped, deviation)


def _every_update(assignment: Assignment, results: Results) -> Iterator[tuple[int, Tensor]]:
    """A client that is empty or fails has an update of zero. Its silence would tell."""
    silent = set(assignment.clients)
    for result in results:
        if isinstance(result, Updates):
            silent -= set(result.clients)
            for index, client in enumerate(result.clients):
                yield client, result.of(index)
        del result
    for client in sorted(silent):
        yield client, torch.zeros_like(assignment.start.parameters)
