"""DP-FedAvg (McMahan et al., arXiv 1710.06963), with a fixed or an adaptive clip."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedsim.clients.engine import Failure, Updates, scaled
from fedsim.data.federation import Indices
from fedsim.dpsgd.noise import NoiseSource
from fedsim.dpsgd.norms import clip_scales
from fedsim.dpsgd.statistics import ClipStatistics
from fedsim.errors import InputError
from fedsim.kernels import float32_products, without_autocast
from fedsim.learning.state import ModelState
from fedsim.privacy.guarantee import ThreatModel
from fedsim.privacy.mechanism import LEAST_CLIP, Mechanism, Terms
from fedsim.rounds.records import Aggregate, Assignment, Reply
from fedsim.rounds.samplers import Cohort
from fedsim.rounds.transforms import Transform, each_chunk


@dataclass(frozen=True)
class PoissonSampler:
    population: int
    expected: int
    source: Callable[[int], NoiseSource]  # for each round

    def draw(self, round: int) -> Cohort:
        picked = self.source(round).poisson_sample(self.population, self.expected / self.population)
        return Cohort(picked.tolist(), placeholders=self.expected)


class NoisedSum:
    """Of clipped updates. It gives one reply in the placeholders' name, whoever came or failed."""

    def __init__(self, plan: "ClientLevel", assignment: Assignment) -> None:
        self._plan, self._assignment = plan, assignment
        self._total = torch.zeros_like(assignment.start.parameters)

    def add(self, result: Updates | Failure) -> None:
        if isinstance(result, Updates):
            self._total += result.weighted_sum(self._total.new_ones(len(result.clients)))

    def finish(self) -> Aggregate:
        start, count = self._assignment.start, self._plan.expected_cohort
        end = start.parameters + self._plan.release(self._assignment.round, self._total)
        mean = Reply(list(range(count)), replace(start, parameters=end), count, loss=None)
        return Aggregate(mean, failures={})


class ClientLevel(Mechanism):
    """Who is in a cohort is secret, so every round charges everyone: one account serves all."""

    level = "client"
    has_secret_cohorts = True
    threat_model = ThreatModel(
        unit="One client's whole data, added or removed.",
        adversary=(
            "Whoever sees the models. The server is trusted: it sees updates before the noise."
        ),
        assumptions=(
            "The number of clients is public, and who is in each cohort stays secret. Clients have "
            "equal weight, and a person's data is all at one client."
        ),
    )

    def __init__(self, terms: Terms, sizes: Indices, expected_cohort: int) -> None:
        sampler = PoissonSampler(
            len(sizes), expected_cohort, partial(self._source, "secret cohort")
        )
        rates = np.array([sampler.expected / sampler.population])
        super().__init__(terms, sampler, sizes, rates, steps_per_round=np.ones(1, np.int64))
        self.expected_cohort = expected_cohort

    def turns(self, rounds: range) -> np.ndarray:
        return np.array([len(rounds)])

    def charge(self, round: int, clients: list[int]) -> set[int]:
        if not self._admit(round, [0]):
            raise RuntimeError(f"Round {round} is past the privacy budget.")
        return set(clients)

    def transforms(self) -> list[Transform]:
        return [*super().transforms(), lambda _, results: each_chunk(self.clipped, results)]

    def clipped(self, updates: Updates) -> Updates:
        with float32_products(), without_autocast(updates.losses.device):
            norms = updates.norms()
        self.statistics.count(norms, self.clip)
        return scaled(updates, clip_scales(norms, self.clip))

    def aggregator(
        self, start: ModelState, assignments: Sequence[Assignment], needs_only_mean: bool
    ) -> NoisedSum:
        (assignment,) = assignments
        return NoisedSum(self, assignment)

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
        self, terms: Terms, sizes: Indices, expected_cohort: int, count_noise: float | None
    ) -> None:
        super().__init__(terms, sizes, expected_cohort)
        self.count_noise = (count_noise or expected_cohort / 20) * self.has_noise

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
        self.clip = max(self.clip * math.exp(-self._RATE * (share - self._QUANTILE)), LEAST_CLIP)
        return mean
