"""Preparing the audited run: the experiment's own, with canaries in its data and a slate."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from fedsim import models
from fedsim.audit.adversary import WATCHED_GRIDS, Watcher
from fedsim.audit.canaries import Planting, planted_data
from fedsim.audit.canary_gradients import add_slate, descent_of
from fedsim.clients.faults import ScalingEngine
from fedsim.data.federation import Federation
from fedsim.experiment import Experiment
from fedsim.experiment.settings import ModelSettings
from fedsim.preparation.model import build_model
from fedsim.preparation.naming import factory
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import Setup, prepare, simulated_grid
from fedsim.privacy.client_level import AdaptiveClientLevel
from fedsim.rounds.simulated_grid import Nodes, SimulatedGrid

_PUSH = 1e3  # a canary's gradient, in clips


def stage(experiment: Experiment, own: Setup, planting: Planting, watch: Watcher) -> Setup:
    """`own` is the experiment as prepared without canaries. `watch` is shown clients' replies."""
    assert experiment.privacy is not None and own.mechanism is not None
    level, clip, real = own.mechanism.level, own.mechanism.clip, own.federation
    make = factory(None, experiment.model.name, "model", models.BUILT_IN)

    def plain_model() -> nn.Module:
        return build_model(make, experiment.model.options, real, experiment.seed)[0]

    descent = descent_of(plain_model(), own.objective.criterion, real.train)
    push = _PUSH * clip * experiment.privacy.microbatch_size
    train = planted_data(real.train, planting, push, own.server.state.parameters.dtype)
    federation = Federation(train, None, None, real.target, real.fingerprint)

    def connect(nodes: Nodes, mechanism: Any) -> SimulatedGrid:
        if level != "sample":
            # Adam steps by its rate however large the gradient, which would not reach the clip.
            factors = np.ones(len(planting.sizes))
            factors[planting.owners] = max(1, 100 * clip / (nodes.recipe.optimizer.lr or 1))
            nodes = replace(nodes, engine=ScalingEngine(nodes.engine, factors))
        if level in WATCHED_GRIDS:
            return WATCHED_GRIDS[level](mechanism, nodes, watch)
        return simulated_grid(nodes, mechanism)

    objects = Objects(model=lambda: add_slate(plain_model(), len(planting.owners), descent))
    with without_notices():  # the experiment's own have been shown
        settings = _settings(experiment, own, planting)
        return prepare(settings, objects, load=lambda *_: (federation, {}), connect=connect)


def _settings(experiment: Experiment, own: Setup, planting: Planting) -> Experiment:
    cohort_size = own.experiment.server.clients_per_round
    assert cohort_size is not None
    changes = {
        "engine": own.engine.name,
        "server.clients_per_round": cohort_size * planting.multiple,
        "client.sample_weights": None,  # they are in the data by now
        "server.callbacks": None,  # they only process what the mechanism has released
    }
    if isinstance(own.mechanism, AdaptiveClientLevel) and own.mechanism.has_noise:
        changes["privacy.count_noise"] = own.mechanism.count_noise  # else it follows the cohort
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
