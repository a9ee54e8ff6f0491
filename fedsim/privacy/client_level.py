"""DP-FedAvg (McMahan et al., arXiv 1710.06963), with a fixed or an adaptive clip."""

import math
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedsim.dpsgd.norms import clip_scales
from fedsim.dpsgd.statistics import ClipStatistics
from fedsim.errors import InputError
from fedsim.kernels import float32_products, without_autocast
from fedsim.privacy.mechanism import LEAST_CLIP, Mechanism, Terms


class UpdateGroup(Protocol):
    """Some clients' updates, which need not exist one by one."""

    def norms(self) -> Tensor: ...

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """An update of weight zero adds nothing, even if it is not finite."""


class ClientLevel(Mechanism):
    """Who is in a cohort is secret, so every round charges everyone: one account serves all."""

    level = "client"
    unit = "One client's whole data, added or removed."
    adversary = "Whoever sees the models. The server is trusted: it sees updates before the noise."
    assumptions = (
        "The number of clients is public, and who is in each cohort stays secret. Clients have "
        "equal weight, and a person's data is all at one client."
    )

    def __init__(self, terms: Terms, clients: int, expected_cohort: int) -> None:
        rates = np.array([expected_cohort / clients])
        super().__init__(terms, clients, rates, steps_per_round=np.ones(1, np.int64))
        self.expected_cohort = expected_cohort

    def turns(self, rounds: range) -> np.ndarray:
        return np.array([len(rounds)])

    def begin(self, round: int) -> list[int]:
        """Charge the round, and draw its cohort."""
        if not self.admit(round, [0]):
            raise RuntimeError(f"Round {round} is past the privacy budget.")
        sampler = self._source("secret cohort", round)
        return sampler.poisson_sample(self.units, self.rates[0]).tolist()

    def clipped_sum(self, groups: Iterable[UpdateGroup], like: Tensor) -> Tensor:
        total = torch.zeros_like(like)
        for group in groups:
            # Or the norms would not be those of what is summed.
            with float32_products(), without_autocast(like.device):
                norms = group.norms()
                total += group.weighted_sum(clip_scales(norms, self.clip))
            self.statistics.count(norms, self.clip)
            del group  # frees this chunk before the next is trained
        return total

    def release(self, round: int, total: Tensor) -> Tensor:
        """The noised mean, from the clipped sum. Who came changes neither noise nor divisor."""
        deviation = self.update_multiplier * self.clip
        self.statistics.add(
            ClipStatistics(signal=total.norm(), noise=deviation * math.sqrt(len(total)))
        )
        return self._source("noise", round).noised(total, deviation) / self.expected_cohort

    @property
    def update_multiplier(self) -> float:
        return float(self.noise_multipliers[0])


class AdaptiveClientLevel(ClientLevel):
    """The clip follows the median norm (Andrew et al., arXiv 1905.03871).

    The noised count and the noised sum together cost what one release at the accounted multiplier
    does, so the sum gets a little more noise than that.
    """

    INITIAL_CLIP, _QUANTILE, _RATE = 0.1, 0.5, 0.2

    def __init__(
        self, terms: Terms, clients: int, expected_cohort: int, count_noise: float | None
    ) -> None:
        super().__init__(terms, clients, expected_cohort)
        self.count_noise = (count_noise or expected_cohort / 20) * self.has_noise
        self._clip = terms.clip

    @property
    def clip(self) -> float:
        return self._clip

    @property
    def update_multiplier(self) -> float:
        accounted, count_noise = float(self.noise_multipliers[0]), self.count_noise
        if not self.has_noise:
            return 0.0
        if 2 * count_noise <= accounted:
            raise InputError(
                f"privacy.count_noise: {count_noise:g} must be above half the noise multiplier, "
                f"{accounted:.3g}. Set it to about {2 * accounted:.2g}, or take larger cohorts, or "
                "give clip a number."
            )
        return (accounted**-2 - (2 * count_noise) ** -2) ** -0.5

    def allow(self, rounds: range) -> None:
        _ = self.update_multiplier  # refuses now what would fail in the first round
        super().allow(rounds)

    def release(self, round: int, total: Tensor) -> Tensor:
        mean = super().release(round, total)
        # Each client counts 1/2 if it was not clipped and -1/2 if it was, so that adding or
        # removing one moves the count by 1/2. A plain count would move by 1.
        count = float(self.statistics.units) / 2 - float(self.statistics.clipped)
        exact = torch.tensor(count, dtype=torch.float64)
        count = float(self._source("count noise", round).noised(exact, self.count_noise))
        share = 0.5 + count / self.expected_cohort
        self._clip = max(self._clip * math.exp(-self._RATE * (share - self._QUANTILE)), LEAST_CLIP)
        return mean

    def restore(self, state: dict[str, Any], noise_multipliers: np.ndarray) -> None:
        super().restore(state, noise_multipliers)
        self._clip = state["clip"]
