"""The ServerApp's work: the simulation's round loop, with the sites in place of an engine."""

import logging
from functools import partial
from pathlib import Path

from flwr.serverapp import Grid

from fedsim.deploy.bundle import EXPERIMENT
from fedsim.deploy.deployable import deployable
from fedsim.deploy.notices import quietly
from fedsim.deploy.outline import Outline
from fedsim.deploy.own_data import server_rows
from fedsim.deploy.protocol import disclosed_splits
from fedsim.deploy.server.grids import Remote, connect
from fedsim.deploy.server.messenger import Messenger
from fedsim.deploy.server.placeholder_data import as_known, load_placeholders
from fedsim.deploy.server.roster import Roster, call_roll
from fedsim.deploy.server.runner import DeployedRunner
from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import Setup, find_device, prepare, rules_for
from fedsim.results.checkpoint import stored_rules
from fedsim.results.folder import CHECKPOINT, claiming
from fedsim.results.metrics import main_metric
from fedsim.simulation.identity import model_digest
from fedsim.simulation.runner import Round

logger = logging.getLogger(__name__)


def coordinate(app: Path, grid: Grid, folder: Path, resume: bool) -> None:
    experiment, outline = deployable(Experiment.load(app / EXPERIMENT)), Outline.read(app)
    assert experiment.deploy is not None
    model = try_out(experiment, outline)
    rules = (stored_rules(folder / CHECKPOINT) if resume else None) or rules_for(experiment)
    device, objects = find_device(experiment.device), Objects(data_rules=rules)
    own = server_rows(experiment.data, outline, experiment.seed, device, rules)
    with claiming(folder, resume):
        before = Roster.load(folder) if (folder / CHECKPOINT).exists() else None
        if before and before.outline != outline.digest(app):
            raise InputError(f"{folder} cannot resume: its sites or its schema were others.")
        messenger = Messenger(grid, outline.sites, experiment.deploy.round_seconds)
        roster = call_roll(messenger, experiment, outline.digest(app), model, before)
        remote = Remote(messenger, roster, experiment.deploy.min_replies)
        load = partial(load_placeholders, outline, roster.sizes)
        setup = prepare(experiment, objects, bool(before), load, partial(connect, remote))
        runner = DeployedRunner(as_known(setup, app), folder, resume, remote, own)
        logger.info("%s", _describe(setup, roster))
        runner.run([partial(_show, experiment.rounds)])


def try_out(experiment: Experiment, outline: Outline) -> str:
    """Refuse now whatever needs no site to refuse. Returns the model's digest."""
    experiment = deployable(experiment)
    told = disclosed_splits(experiment)
    sizes = {split: [1] * len(outline.sites) for split in told}
    with quietly():  # the run itself gives any warning, on the true sizes
        setup = prepare(experiment, Objects(), True, partial(load_placeholders, outline, sizes))
    assert experiment.deploy is not None
    cohort = setup.experiment.server.clients_per_round or 0
    if (least := experiment.deploy.min_replies) > cohort:
        raise InputError(f"deploy.min_replies: {least} is more than the {cohort} in a round.")
    return model_digest(setup.server.learner.model)


def _describe(setup: Setup, roster: Roster) -> str:
    rows = f" with {sum(roster.sizes['train']):,} rows" if roster.sizes else ""
    return (
        f"{_count(len(roster.sites))}{rows}, {setup.experiment.server.clients_per_round} a round; "
        f"{setup.server.learner.model_dim:,} parameters; {type(setup.server.strategy).__name__}. "
        f"The sites know this run as {roster.run}."
    )


def _show(rounds: int, round: Round) -> None:
    row, metric = round.metrics, main_metric(round.metrics)
    facts = [_count(row["clients"]), f"{row['seconds']:.1f} s"]
    if (value := row[metric.column]) is not None:
        facts.append(f"{metric.label} {metric.show(value)}")
    logger.info("round %d/%d: %s", round.number, rounds, ", ".join(facts))


def _count(sites: int) -> str:
    return f"{sites} site{'s' * (sites != 1)}"
