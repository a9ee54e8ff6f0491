"""One DP-SGD step over all sites' rows. Each adds a share of the noise, under secure aggregation.

The noise is Skellam's (Agarwal, Kairouz and Liu, arXiv 2110.04995): whole, and closed under sums.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.clients.engine import NOT_FINITE, Updates
from fedsim.clients.methods.method import Method
from fedsim.clients.task import Recipe
from fedsim.data.federation import Indices
from fedsim.dpsgd.noise import NoiseSource
from fedsim.dpsgd.optimizer import Clipping
from fedsim.dpsgd.steps import Length, PrivateRound
from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.privacy.accounting import skellam
from fedsim.privacy.accounting.rdp import Kinds
from fedsim.privacy.guarantee import ThreatModel, guarantee, rounded_up
from fedsim.privacy.mechanism import Terms
from fedsim.privacy.sample_level import SampleLevel
from fedsim.privacy.secure_aggregation import refuse_first
from fedsim.rounds.records import Assignment, Reply
from fedsim.rounds.samplers import Sampler

# An engine hands back a step, not a gradient. So sites take one that is this many clips long for
# each example, beside which the weights that it starts from leave no rounding.
_STRIDE = 2.0**40
_LEAST_MEAN = 1024  # of a Poisson draw, so that Stirling's series is exact in float64


class SharedNoise(SampleLevel):
    shares_noise = True

    def __init__(
        self,
        terms: Terms,
        sampler: Sampler,
        sizes: Indices,
        recipe: Recipe,
        honest_sites: int,
        coordinates: int,
    ) -> None:
        super().__init__(terms, sampler, sizes, batch_size=recipe.batch_size, steps=1)
        self.honest_sites, self.coordinates, self.recipe = honest_sites, coordinates, recipe

    def client_recipe(self, recipe: Recipe) -> Recipe:
        return replace(recipe.with_lr(_STRIDE / self.clip), rate_schedule=None)

    def plan(self, round: int, client: int, rows: np.ndarray, length: Length) -> PrivateRound:
        """The raw clipped sum. Its noise comes as it is encoded, and its divisor after the sum."""
        usual = super().plan(round, client, rows, length)
        return replace(usual, clipping=Clipping(self.clip, 1), deviation=0.0)

    def encoding(self, assignment: Assignment, total_weight: int) -> "_NoisedSum":
        if assignment.lr is not None:  # it would scale the sum, and not the noise
            raise InputError("server.strategy: under shared noise it cannot set the clients' lr.")
        return _NoisedSum(self, assignment)

    def share(self, round: int, client: int) -> np.ndarray:
        deviation = float(self.noise_multipliers[client]) / math.sqrt(self.honest_sites)
        self.statistics.noise += deviation * self.clip * math.sqrt(self.coordinates)
        source = self._source("shared noise", round, client)
        return skellam_noise(source, (deviation * skellam.SCALE) ** 2, self.coordinates)

    def calibrate(self, rounds: int, epsilon: float) -> None:
        rate, delta = float(self.rates.max()), self.terms.delta
        self.noise_multipliers[:] = skellam.calibrate(
            rate, self.coordinates, rounds, epsilon, delta, self._planned_beside
        )
        self.calibrated_for, self._accounts = {"rounds": rounds, "epsilon": epsilon}, {}

    def _new_accounts(self, beside: Kinds, shares: int = 1) -> skellam.SkellamAccounts:
        """With only one of so many shares of the noise."""
        sigmas = self.noise_multipliers / math.sqrt(shares)
        return skellam.SkellamAccounts(
            self.rates, sigmas, self.terms.delta, self.coordinates, beside
        )

    def guarantee(self, epsilon: float | None) -> dict[str, str]:
        usual = SampleLevel.threat_model
        threat = ThreatModel(
            usual.unit,
            "The server and outsiders, who see only the sum of the sites' noised gradients.",
            f"At least {self.honest_sites} of the {len(self.rates)} sites, the example's own among "
            "them, add their share of the noise and keep it secret. An example is at one site "
            f"only. {usual.assumptions}",
        )
        return guarantee(self.level, threat, epsilon, self.terms.delta, self.secure)

    def statement(
        self, epsilon: float | None, steps: np.ndarray, statistics_steps: int = 0
    ) -> dict[str, str]:
        stated = super().statement(epsilon, steps, statistics_steps)
        if self.has_noise:
            beside = self.releases.kinds(statistics_steps)  # whose noise is not shared
            left = self._new_accounts(beside, self.honest_sites).largest(steps)
            stated["If all other sites collude"] = (
                f"Epsilon {rounded_up(left)} at delta {self.terms.delta:g}, from a site's own "
                "share of the noise. This holds without the masks too."
                if math.isfinite(left)
                else "No guarantee: a site's own share of the noise is too small."
            )
        return stated

    def _ledger_header(self) -> dict[str, Any]:
        own = {"honest_sites": self.honest_sites, "coordinates": self.coordinates}
        return super()._ledger_header() | {"noise": "shared", **own}


@dataclass(frozen=True)
class _NoisedSum:
    """The encoding of a round: each site's clipped sum, rounded once, plus its share."""

    mechanism: SharedNoise
    assignment: Assignment

    @property
    def length(self) -> int:
        return self.mechanism.coordinates

    def encode(self, updates: Updates, index: int) -> np.ndarray | str:
        step = updates.of(index).cpu().double().numpy()
        if not np.isfinite(step).all():  # the model was not, since clipped gradients are
            return NOT_FINITE
        rounded = np.rint(step * (-skellam.SCALE / _STRIDE)).astype(np.int64)
        return rounded + self.mechanism.share(self.assignment.round, updates.clients[index])

    def decode(self, total: np.ndarray) -> Reply:
        mechanism, start = self.mechanism, self.assignment.start
        gradient = total * (mechanism.clip / skellam.SCALE / mechanism.expected_batches.sum())
        lr = mechanism.recipe.in_round(self.assignment.round).optimizer.lr
        end = start.parameters - torch.from_numpy(lr * gradient).to(start.parameters)
        clients, examples = list(range(len(mechanism.sizes))), int(mechanism.sizes.sum())
        return Reply(clients, replace(start, parameters=end), examples, None)


def skellam_noise(source: NoiseSource, variance: float, count: int) -> np.ndarray:
    """The difference of two Poisson draws. Their mean is rounded up, which only adds noise."""
    if not variance:
        return np.zeros(count, np.int64)
    draws = centred_poisson(source, max(math.ceil(variance / 2), _LEAST_MEAN), 2 * count)
    return draws[:count] - draws[count:]


def centred_poisson(source: NoiseSource, mean: int, count: int) -> np.ndarray:
    """Draws less their mean, by transformed rejection (Hörmann, 1993, algorithm PTRS).

    numpy's takes no secure generator, and loses precision by working at the size of the mean.
    """
    b = 0.931 + 2.53 * math.sqrt(mean)
    a, hat = -0.059 + 0.02483 * b, 1.1239 + 1.1328 / (b - 3.4)
    found, missing = [], count
    while missing > 0:
        u, v = source.uniform(2 * (missing + missing // 6 + 16)).reshape(2, -1)
        with np.errstate(all="ignore"):  # a draw below 1 has a chance of NaN, and is rejected
            edge = 0.5 - np.abs(u - 0.5)
            offset = np.floor((2 * a / edge + b) * (u - 0.5) + 0.43)
            draw = mean + offset
            stirling = np.log(2 * math.pi * draw) / 2 + (1 - 1 / (30 * draw**2)) / (12 * draw)
            log_chance = offset - draw * np.log1p(offset / mean) - stirling
            found.append(offset[np.log(v * hat / (a / edge**2 + b)) <= log_chance])
        missing -= len(found[-1])
    return np.concatenate(found)[:count].astype(np.int64)


def refuse_unproven(
    experiment: Experiment, recipe: Recipe, method: Method | None, sites: int, like: Tensor
) -> None:
    privacy, optimizer = experiment.privacy, recipe.optimizer
    assert privacy is not None
    is_plain = optimizer.name == "sgd" and optimizer == type(optimizer)(lr=optimizer.lr)
    sigma, raw = privacy.noise_multiplier, "a site's sum is not noised enough to be used alone"
    refuse_first(
        "shared noise",
        [
            (recipe.steps != 1, "client.steps", "a round is one step. Set client.steps = 1"),
            (method, "client.method", f"{raw}, so it can keep no layers or state"),
            (
                not is_plain,
                "client.optimizer",
                "the step comes after the sum. Give sgd with a rate alone, and put the rest in "
                "server.optimizer",
            ),
            (recipe.clippings, "client.callbacks", raw),
            (privacy.microbatch_size != 1, "privacy.microbatch_size", "each example is clipped"),
            (
                experiment.faults and experiment.faults.hostile,
                "faults.hostile",
                "every site keeps to one clip",
            ),
            (
                (privacy.honest_sites or 0) > sites,
                "privacy.honest_sites",
                f"at most all {sites:,} sites can be honest",
            ),
            (
                sigma and not skellam.LEAST_NOISE <= sigma <= skellam.MOST_NOISE,
                "privacy.noise_multiplier",
                f"it is from {skellam.LEAST_NOISE:g} to {skellam.MOST_NOISE:g}",
            ),
            (
                like.dtype not in (torch.float32, torch.float64),
                "model",
                "a sum in half precision would be rounded past its clip. Use float32",
            ),
        ],
    )
