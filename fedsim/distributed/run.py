"""`fedsim run`, in each of torchrun's processes."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from fedsim.distributed import group
from fedsim.distributed.rounds import Leader, follow
from fedsim.errors import InputError, RunError
from fedsim.experiment import Experiment
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import Setup, prepare, simulated_grid
from fedsim.privacy.mechanism import Mechanism
from fedsim.results.checkpoint import stored_rules
from fedsim.results.folder import CHECKPOINT
from fedsim.results.run import Run
from fedsim.rounds.simulated_grid import Nodes, SimulatedGrid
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
    leader = Leader(dist.get_world_size())

    def connect(nodes: Nodes, mechanism: Mechanism | None) -> SimulatedGrid:
        return simulated_grid(replace(nodes, team=leader), mechanism)

    try:
        rules = None
        try:
            try:
                rules = stored_rules(folder / CHECKPOINT) if resume else None
            finally:
                group.scatter([rules] * leader.ranks)
            setup = prepare(experiment, Objects(data_rules=rules), bool(rules), connect=connect)
        finally:
            others = group.gather(None)[1:]
        _check(setup, others)
        leader.states = setup.clients.states
        logger.info("%d ranks share each round.", leader.ranks)
        return run_prepared(setup, folder, resume, [], verbose=True)
    except ConnectionError as error:
        raise RunError(f"Stopped before the first round: {error}.") from error
    finally:
        with suppress(ConnectionError):
            leader.dismiss()


def _check(setup: Setup, others: list[object]) -> None:
    if setup.clients.recipe.callbacks:
        raise InputError(
            "client.callbacks: only rank 0 writes, so with several ranks clients may have "
            "GradientClipping alone. Remove the others, or use one process."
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
            with setup.kernels():
                follow(setup)


def _shared_facts(setup: Setup) -> dict[str, object]:
    identity = identify(setup)
    facts = identity["settings"] | identity["contents"]
    return facts | {"chunk_megabytes": None}  # it follows each rank's device, and only rounds
