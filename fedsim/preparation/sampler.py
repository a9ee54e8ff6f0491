"""From `server.sampler` to who trains, and what the sampler may know of the clients."""

import copy
import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedsim.clients.methods.personalization import LocalLayers
from fedsim.device_errors import raise_device_error
from fedsim.errors import InputError, describe
from fedsim.experiment import Experiment
from fedsim.learning.state import ModelState
from fedsim.preparation.clients import Clients
from fedsim.preparation.naming import instance
from fedsim.randomness import seeded_globals, stream
from fedsim.rounds import adaptive_samplers
from fedsim.rounds.adaptive_samplers import KEY, AdaptiveSampler, Facts, PowerOfChoice
from fedsim.rounds.server import Server
from fedsim.rounds.traffic import MeteredBackend
from fedsim.user_code import describe_located

logger = logging.getLogger(__name__)


def make_sampler(experiment: Experiment) -> tuple[Any, dict[str, Any] | None]:
    """The user's or a built-in one, and its table. The uniform one is the privacy plan's own."""
    if (named := experiment.server.sampler) is None:
        return None, None
    with seeded_globals(stream(experiment.seed, "sampler"), torch.device("cpu")):
        return instance(named, KEY, adaptive_samplers.BUILT_IN)


def build_sampler(
    own: Any, clients: Clients, server: Server, meter: MeteredBackend, seconds: np.ndarray | None
) -> AdaptiveSampler:
    sizes, size = clients.federation.train.units, clients.cohort_size
    candidates = own.candidates if isinstance(own, PowerOfChoice) else None
    if candidates is not None and not size <= candidates <= len(sizes):
        raise InputError(
            f"{KEY}.candidates: should be from the {size:,} clients in a round to the "
            f"{len(sizes):,} that there are, not {candidates:,}."
        )

    def losses(round: int, candidates: list[int]) -> np.ndarray:
        meter.note_receivers(candidates)
        return _losses(clients, server.state, round, candidates)

    withheld = {} if seconds is not None else {"seconds": "there is no clock. Set faults.slowness."}
    if clients.privacy.is_private:
        try:
            copy.deepcopy(own)
        except Exception as error:
            raise InputError(
                f"{KEY}: a copy must draw the rounds ahead, to calibrate the noise, and copying "
                f"raised {describe(error)}."
            ) from error
        hidden = ["losses", "trained", *["examples"] * (not clients.privacy.clips_examples)]
        reason = "that depends on clients' rows, and epsilon does not cover it. Use pool.picked."
        withheld |= dict.fromkeys(hidden, reason)
    facts = Facts(sizes, server.rounds_trained, seconds, losses, withheld)
    return AdaptiveSampler(own, server.seed, size, facts)


def _losses(clients: Clients, state: ModelState, round: int, candidates: list[int]) -> np.ndarray:
    """Under the server's model, with any local layers of each one's own."""
    train, evaluator = clients.federation.train, clients.evaluator
    if not (holders := sorted(client for client in candidates if train.sizes[client])):
        return np.full(len(candidates), np.nan)
    offsets = np.zeros(train.num_clients + 1, np.int64)
    offsets[1:][holders] = train.sizes[holders]
    rows = np.concatenate([train.rows_of(client) for client in holders])
    theirs = replace(train, rows=rows, offsets=offsets.cumsum())
    evaluator = replace(
        evaluator,
        federation=replace(clients.federation, test=theirs, validation=None),
        objective=replace(evaluator.objective, metric=None, has_auc=False),
        personal=evaluator.personal if isinstance(clients.plan.method, LocalLayers) else None,
        cache=None,
        scores_global=False,
    )
    try:
        each = evaluator.score(round, state)["test"].values["loss"]
    except Exception as error:
        raise_device_error(error)
        if len(candidates) > 1:
            return np.concatenate([_losses(clients, state, round, [c]) for c in candidates])
        cause = describe_located(error)
        logger.warning("Round %d has no loss from client %d: %s.", round, holders[0], cause)
        return np.array([np.nan])
    means = np.add.reduceat(each, theirs.offsets[holders], dtype=float) / train.sizes[holders]
    found = dict(zip(holders, means, strict=True))
    return np.array([found.get(client, np.nan) for client in candidates])
