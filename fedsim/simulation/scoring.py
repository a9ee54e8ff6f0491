"""Scoring a run's model or, where clients have their own, each client's on its own rows."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from fedsim.clients.engine import Failure
from fedsim.clients.task import Task
from fedsim.data.federation import ClientData, Indices
from fedsim.device_errors import raise_device_error
from fedsim.errors import describe
from fedsim.evaluation.scores import Scores, score
from fedsim.learning.state import Weights
from fedsim.preparation.setup import Setup
from fedsim.randomness import seeded_globals, stream
from fedsim.rounds.screening import describe_failures
from fedsim.vmap.program import reparametrized

logger = logging.getLogger(__name__)

SPLITS = ("test", "validation")
_MOST_SAVED_BYTES = 2**30


def score_splits(setup: Setup, round: int) -> dict[str, Scores]:
    scores, federation = {}, setup.federation
    with seeded_globals(stream(setup.experiment.seed, "score", round), setup.server.learner.device):
        for split, data in ((each, getattr(federation, each)) for each in SPLITS):
            try:
                if data:
                    with closing(_parts(setup, round, data)) as parts:
                        scores[split] = score(data, setup.objective, parts)
            except Exception as error:
                raise_device_error(error)
                if setup.mechanism is None or split in federation.public:
                    raise
                # A private row may not decide whether the run goes on, or a site replies.
                logger.warning("The %s rows are not scored: %s.", split, describe(error))
    return scores


def personal_models(setup: Setup, round: int, clients: Sequence[int]) -> dict[str, Tensor] | None:
    """Under `{client}/{name}`, the entries in which their own models differ from the server's."""
    if setup.clients.personal is None:
        return None
    tensors: dict[str, Tensor] = {}
    size = 0
    with seeded_globals(stream(setup.experiment.seed, "score", round), setup.server.learner.device):
        for client, entries in _own_entries(setup, round, clients):
            size += sum(tensor.nbytes for tensor in entries.values())
            if size > _MOST_SAVED_BYTES:
                logger.warning("The clients' own models are over 1 GiB, and are not saved.")
                return None
            tensors |= {f"{client}/{n}": t.to("cpu", copy=True) for n, t in entries.items()}
    return tensors


def _parts(
    setup: Setup, round: int, data: ClientData
) -> Generator[tuple[nn.Module, Indices], None, None]:
    model, is_left = setup.server.learner.model, np.ones(len(data.rows), dtype=bool)
    if setup.clients.personal:
        for client, entries in _own_entries(setup, round, np.flatnonzero(data.sizes).tolist()):
            places = np.arange(data.offsets[client], data.offsets[client + 1])
            is_left[places] = False
            with reparametrized(model, entries):
                yield model, places
    yield model, np.flatnonzero(is_left)


def _own_entries(setup: Setup, round: int, clients: Sequence[int]) -> Iterator[tuple[int, Weights]]:
    server, sizes, failures = setup.server, setup.federation.train.sizes, {}
    assert setup.clients.personal is not None
    start, recipe = (
        server.state.to(server.learner.device),
        replace(setup.clients.recipe, callbacks=None, rate_schedule=None),
    )
    task = Task(setup.experiment.seed, round, start, recipe)
    for outcome in setup.clients.personal.personalize(task, [c for c in clients if sizes[c]]):
        if isinstance(outcome, Failure):
            failures[outcome.client] = outcome.reason
        else:
            yield outcome
    if failures:
        whose = describe_failures(failures, setup.federation.client_names)
        logger.warning("The server's model stands in for that of %s.", whose)
