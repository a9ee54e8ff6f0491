"""What a federation is measured against: all rows pooled, or each client alone."""

import logging
import math
from dataclasses import replace

import numpy as np

from fedsim.clients.task import Recipe
from fedsim.data.federation import ClientData
from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.preparation.objects import Objects

logger = logging.getLogger(__name__)

FEDERATING = (
    "server.strategy",
    "server.optimizer",
    "server.schedule",
    "client.method",
    "faults",
    "server.sampler",
    "server.buffer",
    "server.secure_aggregation",
    "client.compression",
)


def without_federation(experiment: Experiment, objects: Objects) -> tuple[Experiment, Objects]:
    if experiment.privacy:
        raise InputError("baseline: a baseline has no privacy. Remove it, or [privacy].")
    # Alone, the server has no model to keep.
    idle = {"Scheduler", *["KeepBest"] * (experiment.baseline == "alone")}
    named = [
        each.model_dump() for each in experiment.server.callbacks or () if each.name not in idle
    ]
    given = [each for each in objects.callbacks if type(each).__name__ not in idle]
    replaced: dict[str, object] = {
        "server.strategy": {"name": "FedAvg"},
        "server.callbacks": named or None,
        "server.secure_aggregation": False,
    }
    plain = experiment.updated(dict.fromkeys(FEDERATING) | replaced)
    logger.info(
        "A baseline has no strategy, method, sampler, buffer, compression or faults, and alone "
        "none keeps the best round."
    )
    return plain, replace(
        objects, strategy=None, server_optimizer=None, method=None, callbacks=given
    )


def pooled(train: ClientData, recipe: Recipe, cohort_size: int) -> tuple[ClientData, Recipe]:
    """Client 0 holds every row, and visits as many in a round as a cohort would."""
    rows, share = int(train.offsets[-1]), cohort_size / train.num_clients
    if recipe.steps:
        recipe = replace(recipe, steps=recipe.steps * cohort_size)
    elif share < 1:
        recipe = replace(recipe, steps=math.ceil(share * recipe.epochs * rows / recipe.batch_size))
    offsets = np.minimum(np.arange(train.num_clients + 1), 1) * rows
    return replace(train, offsets=offsets), recipe
