"""Each client clips and noises its own update."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from fedsim.dpsgd.norms import clip_scales, finite, joint_norm
from fedsim.dpsgd.statistics import ClipStatistics
from fedsim.privacy.mechanism import PerClientMechanism, Terms


class LocalLevel(PerClientMechanism):
    level = "local"
    unit = "One client's whole data, replaced by any other."
    adversary = "Everyone, the server included: each client noises its update before it leaves."
    assumptions = "The cohorts are public. Every picked client replies, with equal weight."

    def __init__(self, terms: Terms, clients: int, cohort: Callable[[int], Sequence[int]]) -> None:
        super().__init__(terms, clients, np.ones(clients), np.ones(clients, np.int64), cohort)

    @property
    def sensitivity(self) -> float:
        """Other data can turn a clipped update right round."""
        return 2 * self.clip

    def release(self, round: int, client: int, update: Tensor) -> Tensor:
        norm = joint_norm([update])
        clipped = finite(update) * clip_scales(norm, self.clip)
        deviation = float(self.noise_multipliers[client]) * self.sensitivity
        self.statistics.count(norm, self.clip)
        self.statistics.add(
            ClipStatistics(signal=clipped.norm(), noise=deviation * math.sqrt(len(update)))
        )
        return self._source("noise", round, client).noised(clipped, deviation)
