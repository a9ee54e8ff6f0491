"""`fedsim run`, in each of torchrun's processes."""

import logging
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from fedsim.distributed import group
from fedsim.distributed.backend import RanksBackend, follow
from fedsim.errors import InputError, RunError
from fedsim.experiment import Experiment
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import Setup, prepare
from fedsim.privacy.mechanism import Mechanism
from fedsim.results.checkpoint import stored_rules
from fedsim.results.folder import CHECKPOINT
from fedsim.results.run import Run
from fedsim.simulation.api import run_prepared
from fedsim.simulation.identity import identify
from fedsim.terminal import showing_notices

logger = logging.getLogger(__name__)


def run_on_ranks(experiment: Experiment, folder: Path, resume: bool) -> Run | None:
    """Only rank 0 gets the run, and only it says anything."""
    with group.joined(experiment.device):
        if dist.get_rank() == 0:
            with showing_notices():
                return _lead(experiment, folder, resume)
        _follow(experiment)
        return None


def _lead(experiment: Experiment, folder: Path, resume: bool) -> Run:
    ranks, backend = dist.get_world_size(), None
    try:
        rules = None
        try:
            try:
                rules = stored_rules(folder / CHECKPOINT) if resume else None
            finally:
                group.scatter([rules] * ranks)
            setup = prepare(experiment, Objects(data_rules=rules), bool(rules))
        finally:
            others = group.gather(None)[1:]
        _check(setup, others)
        may_merge = setup.server.strategy.needs_only_mean or setup.privacy.has_secret_cohorts
        # These take updates one by one.
        may_merge &= not (experiment.server.buffer or setup.privacy.secure_aggregation)
        setup.meter.backend = backend = RanksBackend(setup.clients, ranks, may_merge)
        logger.info("%d ranks share each round.", ranks)
        return run_prepared(setup, folder, resume, [], verbose=True)
    except ConnectionError as error:
        raise RunError(f"Stopped before the first round: {error}.") from error
    finally:
        # In the middle of a round, the others learn it from this process's end.
        if backend is None or backend.is_between_rounds:
            with suppress(ConnectionError):
                group.scatter([None] * ranks)


def _check(setup: Setup, others: list[object]) -> None:
    if setup.clients.plan.recipe.callbacks:
        raise InputError(
            "client.callbacks: only rank 0 writes, so with several ranks clients may have "
            "GradientClipping alone. Remove the others, or use one process."
        )
    if isinstance(plan := setup.privacy, Mechanism) and plan.secure and plan.releases.columns:
        raise InputError(
            "privacy.statistics_epsilon: each rank would draw secure scales of its own. Use one "
            "process, or give every scale in the schema."
        )
    own = _shared_facts(setup)
    for rank, theirs in enumerate(others, start=1):
        if not isinstance(theirs, dict):
            raise InputError(f"rank {rank}: {theirs}")
        for what in sorted(own.keys() | theirs.keys()):
            if own.get(what) != theirs.get(what):
                raise InputError(f"rank {rank} differs from rank 0 in {what}. Give all the same.")


def _follow(experiment: Experiment) -> None:
    logging.getLogger("fedsim").setLevel(logging.ERROR)
    with suppress(ConnectionError):  # whoever left says why
        objects = Objects(data_rules=group.scatter(None))
        try:
            setup = prepare(experiment, objects, is_resumed=True)  # rank 0 calibrates the noise
        except InputError as error:
            group.gather(str(error))
            group.scatter(None)
        else:
            group.gather(_shared_facts(setup))
            with setup.clients.kernels():
                follow(setup.clients)


def _shared_facts(setup: Setup) -> dict[str, object]:
    identity = identify(setup)
    facts = identity["settings"] | identity["contents"]
    return facts | {"chunk_megabytes": None}  # it follows each rank's device, and only rounds
