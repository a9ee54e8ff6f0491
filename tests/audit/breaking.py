"""Faults that a mechanism could have, each planted in the real code."""

import torch

from fedsim.dpsgd import ghost_clipping
from fedsim.dpsgd import optimizer as dp_sgd
from fedsim.dpsgd.noise import SeededNoise
from fedsim.privacy import client_level, correlated, local_level, persons
from fedsim.privacy.accounting.per_client import Accounts
from fedsim.privacy.accounting.toeplitz import Participation, Toeplitz
from fedsim.privacy.mechanism import Mechanism


def _scale_noise(patch, factor):
    rows = SeededNoise.normal_rows
    patch.setattr(SeededNoise, "normal_rows", lambda _, *arguments: factor * rows(*arguments))


def no_noise(patch, rounds):
    _scale_noise(patch, 0)


def quarter_noise(patch, rounds):
    _scale_noise(patch, 0.25)


def half_noise(patch, rounds):
    _scale_noise(patch, 0.5)


def _key_noise(patch, key):
    chance = Mechanism._source

    def keyed(self, purpose, round, client=0):
        return chance(
            self, purpose, *(key(round, client) if purpose == "noise" else (round, client))
        )

    patch.setattr(Mechanism, "_source", keyed)


def noise_reused(patch, rounds):
    _key_noise(patch, lambda round, client: (1, client))


def noise_shared(patch, rounds):
    """The client level has one noise, and no clients' to share."""
    _key_noise(patch, lambda round, client: (round, 0))


def one_round_counted(patch, rounds):
    calibrate, epsilon_of = Mechanism.calibrate, Accounts._epsilon
    patch.setattr(Mechanism, "calibrate", lambda self, _, epsilon: calibrate(self, 1, epsilon))
    patch.setattr(Accounts, "_epsilon", lambda self, c, steps: epsilon_of(self, c, steps // rounds))


def no_clipping(patch, rounds):
    for module in client_level, dp_sgd, ghost_clipping, local_level:
        patch.setattr(module, "clip_scales", lambda norms, clip: torch.ones_like(norms))


def correlation_not_counted(patch, rounds):
    """The accountant takes the sensitivity of independent noise."""
    sensitivity, fitted = Toeplitz.sensitivity, Toeplitz.fitted

    def then_broken(*arguments):
        patch.setattr(Toeplitz, "sensitivity", sensitivity)
        noise = fitted(*arguments)
        patch.setattr(Toeplitz, "sensitivity", lambda _, *rest: sensitivity(Toeplitz(), *rest))
        return noise

    patch.setattr(Toeplitz, "fitted", then_broken)


def other_correlation(patch, rounds):
    """Each round takes back all of the last one's noise, whatever the accountant was told."""
    noised = correlated.MinSeparationLevel._noised

    def with_other(self, round, total):
        told, self.noise = self.noise, Toeplitz((1.0,), (1.0,))
        try:
            return noised(self, round, total)
        finally:
            self.noise = told

    patch.setattr(correlated.MinSeparationLevel, "_noised", with_other)


def _sample_within(patch, loosened):
    sampler = correlated.MinSeparationSampler
    patch.setattr(correlated, "MinSeparationSampler", lambda *a: sampler(*a[:-1], loosened(a[-1])))


def turns_one_round_too_near(patch, rounds):
    _sample_within(patch, lambda limits: Participation(limits.separation - 1, limits.most_turns))


def turns_not_limited(patch, rounds):
    _sample_within(patch, lambda limits: Participation(limits.separation))


def accounts_not_composed(patch, rounds):
    patch.setattr(persons, "_overlaps", lambda *_: set())


FAULTS = no_noise, half_noise, noise_reused, noise_shared, one_round_counted, no_clipping
