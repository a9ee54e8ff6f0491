"""Preparing the audited run: the experiment's own, with canaries in its data and its model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import nn

from fedsim import models
from fedsim.audit.canaries import Planting, planted_data
from fedsim.audit.canary_gradients import add_canary_weights, descent_of
from fedsim.data.federation import Federation
from fedsim.experiment import Experiment
from fedsim.experiment.settings import ModelSettings
from fedsim.preparation.model import build_model
from fedsim.preparation.naming import factory
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import Setup, prepare
from fedsim.privacy.client_level import AdaptiveClientLevel
from fedsim.rounds.transforms import scaling

_PUSH = 1e3  # a canary's gradient, in clips


def prepare_with_canaries(experiment: Experiment, own: Setup, planting: Planting) -> Setup:
    """`own` is the experiment as prepared without canaries."""
    assert experiment.privacy is not None and own.privacy.clip is not None
    clip, real = own.privacy.clip, own.federation
    make = factory(None, experiment.model.name, "model", models.BUILT_IN)

    def plain_model() -> nn.Module:
        return build_model(make, experiment.model.options, real, experiment.seed)[0]

    descent = descent_of(plain_model(), own.clients.objective.criterion, real.train)
    push = _PUSH * clip * experiment.privacy.microbatch_size
    train = planted_data(real.train, planting, push, own.server.state.parameters.dtype)
    federation = Federation(train, None, None, real.target, real.fingerprint)

    objects = Objects(
        model=lambda: add_canary_weights(plain_model(), len(planting.owners), descent)
    )
    with without_notices():  # the experiment's own have been shown
        settings = _settings(experiment, own, planting)
        setup = prepare(settings, objects, load=lambda *_: (federation, {}))
    if not setup.privacy.clips_examples:
        # Adam steps by its rate however large the gradient, which would not reach the clip.
        backend, factors = setup.clients.backend, np.ones(len(planting.sizes))
        factors[planting.owners] = max(1, 100 * clip / (backend.recipe.optimizer.lr or 1))
        backend.transforms = [scaling(factors), *backend.transforms]
    return setup


def _settings(experiment: Experiment, own: Setup, planting: Planting) -> Experiment:
    cohort_size = own.experiment.server.clients_per_round
    assert cohort_size is not None
    changes = {
        "engine": own.engine_name,
        "server.clients_per_round": cohort_size * planting.multiple,
        "client.sample_weights": None,  # they are in the data by now
        "privacy.statistics_epsilon": None,  # those are audited by themselves
        "server.callbacks": None,  # they only process what the mechanism has released
    }
    if experiment.privacy and experiment.privacy.statistics_epsilon:
        changes["data.learn_scales"] = None  # the noised scales had replaced those
    if own.privacy.clients_add_noise:  # so does compression, which could only hide a leak
        changes["client.compression"] = None
    if isinstance(own.privacy, AdaptiveClientLevel) and own.privacy.has_noise:
        changes["privacy.count_noise"] = own.privacy.count_noise  # else it follows the cohort
    if experiment.privacy and (honest := experiment.privacy.honest_sites):
        changes["privacy.honest_sites"] = honest * planting.multiple
    model = ModelSettings(loss=experiment.model.loss)
    return experiment.updated(changes).model_copy(update={"model": model})


@contextmanager
def without_notices() -> Iterator[None]:
    logger = logging.getLogger("fedsim")
    before = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(before)
