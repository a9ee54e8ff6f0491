"""The last model's noised scores: measured, charged, released and kept, in that order."""

import hashlib
import logging
import secrets
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.errors import InputError, listed
from fedsim.preparation.setup import Setup
from fedsim.preparation.statistics import simulated_sites, units_and_noise
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.statistics import scores
from fedsim.privacy.statistics.budget import KEY
from fedsim.privacy.statistics.sites import SimulatedSites, Sites, Unanswered
from fedsim.randomness import seeded_globals, stream
from fedsim.storage import load_state, save_state
from fedsim.tensors import raw_bytes

logger = logging.getLogger(__name__)

_KEPT = "checkpoint/scores.safetensors"


def tell_of_scales(setup: Setup) -> None:
    """Only once the ledger has them, since this follows from what was released."""
    if not (isinstance(plan := setup.privacy, Mechanism) and (scales := plan.releases.scales)):
        return
    if found := [name for name in scales if scales[name]]:
        logger.info("schema.json has noised scales for %s.", listed(found, 20))
    if hidden := [name for name in scales if not scales[name]]:
        logger.warning(
            "Nothing but zeros shows through the noise in %s. The model does not see such a "
            "feature's values, and such a label is not scaled. Give each a scale in the schema, "
            "or raise %s.",
            *(listed(hidden, 20), KEY),
        )


def private_scores(setup: Setup, folder: Path, round: int) -> dict[str, Any] | None:
    """A model is scored once. A resumed run that ends with the same one gets what was released."""
    if not (isinstance(plan := setup.privacy, Mechanism) and plan.releases.split):
        return None
    file, digest = folder / _KEPT, hashlib.sha256()
    for tensor in setup.server.learner.model.state_dict().values():
        digest.update(raw_bytes(tensor))
    kept = load_state(file) if file.exists() else {}
    if (kept.get("model"), kept.get("steps")) == (digest.hexdigest(), plan.ledger.statistics_steps):
        return kept["scores"]
    if plan.secure and kept.get("steps", 0) > plan.ledger.statistics_steps:
        raise InputError(
            f"{folder / 'ledger.jsonl'} is damaged: it lacks scores that were released."
        )

    # Measuring is slow, so a stop in it should be free.
    deployment = setup.deployment
    sites = deployment.scoring(round) if deployment else measured_sites(setup, plan, round)
    if (first_step := plan.charge_scores(round)) is None:
        logger.warning("The budget has no room for more scores. Raise privacy.epsilon and resume.")
        return None
    try:
        found = released_scores(setup, plan, sites, first_step)
    except Unanswered as error:  # the model is good all the same
        logger.warning("%s", error)
        return None
    kept = {"model": digest.hexdigest(), "steps": plan.ledger.statistics_steps, "scores": found}
    save_state(file, kept, durably=True)
    return found


def released_scores(setup: Setup, plan: Mechanism, sites: Sites, first_step: int) -> dict[str, Any]:
    size = units_and_noise(setup.experiment, setup.federation, plan.releases.noise_multiplier)
    bins = scores.bins_for(*size)
    return plan.releases.release_scores(sites, first_step, setup.federation.target, bins)


def measured_sites(setup: Setup, plan: Mechanism, round: int) -> SimulatedSites:
    federation, objective = setup.federation, setup.clients.objective
    if (data := getattr(federation, plan.releases.split or "")) is None:
        nothing = np.empty((0, scores.value_count(objective.target)))
        return simulated_sites(setup.experiment, federation, None, nothing)
    rows, model = data.owned_rows, setup.server.learner.model
    units = None if plan.clips_examples else data.owners
    if plan.clips_examples and federation.persons is not None:
        pairs = np.stack([data.owners, federation.persons[rows]], axis=1)
        units = np.unique(pairs, axis=0, return_inverse=True)[1].ravel()
    # A model's own draws are dealt out in order, which is harmless only while they are secret.
    seed = secrets.randbits(256) if plan.secure else setup.experiment.seed
    with seeded_globals(stream(seed, "private scores", round), data.device):
        values = scores.measure(model, objective, data, rows, units)
    return simulated_sites(setup.experiment, federation, data, values)
