"""The ServerApp's work: a run whose backend and evaluator reach real sites."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from flwr.serverapp import Grid

from fedsim.data.federation import ClientData
from fedsim.data.tables.schema import Schema
from fedsim.deploy.bundle import EXPERIMENT
from fedsim.deploy.deployable import deployable
from fedsim.deploy.notices import quietly
from fedsim.deploy.outline import Outline
from fedsim.deploy.own_data import server_rows
from fedsim.deploy.scales import scales_in
from fedsim.deploy.server import run_statistics
from fedsim.deploy.server.backend import RemoteBackend, Sites
from fedsim.deploy.server.budgets import check_budgets
from fedsim.deploy.server.evaluator import RemoteEvaluator
from fedsim.deploy.server.masked_backend import MaskedBackend
from fedsim.deploy.server.messenger import PATIENCE_SECONDS, Messenger
from fedsim.deploy.server.placeholder_data import as_known, before_scales, load_placeholders
from fedsim.deploy.server.roster import ROSTER, Roster, call_roll
from fedsim.errors import InputError, counted
from fedsim.evaluation.evaluator import LocalEvaluator
from fedsim.experiment import Experiment
from fedsim.preparation.clients import Load, find_device
from fedsim.preparation.model import is_double
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import Deployment, Setup, prepare, rules_for
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.planning import plan_type
from fedsim.privacy.statistics.budget import Scales
from fedsim.results.checkpoint import stored_rules, stored_scales
from fedsim.results.folder import CHECKPOINT, claiming
from fedsim.results.metrics import main_metric
from fedsim.rounds.adaptive_samplers import AdaptiveSampler
from fedsim.simulation.identity import model_digest
from fedsim.simulation.runner import Round, Runner

logger = logging.getLogger(__name__)


def coordinate(app: Path, grid: Grid, folder: Path, resume: bool) -> None:
    given, outline = Experiment.load(app / EXPERIMENT), Outline.read(app)
    experiment = deployable(given)
    assert experiment.deploy is not None
    # Whoever sets it expects sites to be away. Others may still be starting theirs.
    expects_absences = given.deploy and "min_replies" in given.deploy.model_fields_set
    if resume and (folder / CHECKPOINT).exists():
        members, outline = outline.sites, outline.among(Roster.load(folder).sites)
        expects_absences = expects_absences or not set(outline.sites) <= set(members)
    model = try_out(experiment, outline)
    rules = (stored_rules(folder / CHECKPOINT) if resume else None) or rules_for(experiment)
    device = find_device(experiment.device)
    read_own = partial(server_rows, experiment.data, outline, experiment.seed, device, rules)
    own = read_own()
    with claiming(folder, resume):
        before = Roster.load(folder) if (folder / CHECKPOINT).exists() else None
        if before and before.outline != outline.digest(app):
            raise InputError(
                f"{folder} cannot resume: its schema, or the form of its data, was another."
            )
        messenger = Messenger(grid, outline.sites, experiment.deploy.round_seconds)
        roster = call_roll(
            *(messenger, experiment, outline.digest(app), model, before),
            patience=PATIENCE_SECONDS if expects_absences else None,
            if_unspent=resume and not before and experiment.privacy is not None,
        )
        load = partial(load_placeholders, outline, roster.sizes)
        if before:
            found = stored_scales(folder / CHECKPOINT)
        else:
            found = _begin(experiment, load, messenger, roster)
        objects = Objects(data_rules=rules, stored_scales=found)
        setup = prepare(experiment, objects, bool(before), load)
        scales = (
            scales_in(Schema.model_validate(setup.federation.schema), [*found]) if found else {}
        )
        own = read_own(scales) if scales else own
        sites = Sites(messenger, roster, setup.server.rounds_trained, scales)
        sizes, least = setup.federation.train.sizes, experiment.deploy.min_replies
        setup.meter.backend = (
            MaskedBackend(sites, setup.privacy)
            if setup.privacy.secure_aggregation
            else RemoteBackend(sites, sizes, setup.privacy, least, setup.clients.compression)
        )
        if isinstance(sampler := setup.server.sampler, AdaptiveSampler):
            sampler.facts.withheld["losses"] = "deployed sites are not asked for their losses."
        on_own_rows = _on_own_rows(setup.clients.evaluator, own)
        evaluator = RemoteEvaluator(sites, on_own_rows, setup.privacy.level)
        setup = replace(
            setup,
            federation=as_known(setup.federation, app),
            evaluator=evaluator,
            deployment=Deployment(
                run=roster.run,
                files={ROSTER: roster.to_json()},
                knows_sizes=bool(roster.sizes),
                absent=roster.absent,
                spends=evaluator.spends,
                scoring=partial(run_statistics.scoring, setup, sites),
            ),
        )
        runner = Runner(setup, folder, resume)
        logger.info("%s", _describe(setup, roster))
        runner.run([partial(_show, experiment.rounds)])


def _begin(
    experiment: Experiment, load: Load, messenger: Messenger, roster: Roster
) -> Scales | None:
    """A new run is prepared first, so that nothing is spent on one that is then refused."""
    if not plan_type(experiment).clients_add_noise:
        return None
    with quietly():
        setup = prepare(experiment, before_scales(experiment), False, load)
    assert isinstance(setup.privacy, Mechanism) and experiment.deploy
    sites = Sites(messenger, roster, setup.server.rounds_trained)
    may_end_early = bool(experiment.server.callbacks)
    check_budgets(setup.privacy, sites, experiment.deploy.min_replies, may_end_early)
    return run_statistics.find_scales(setup, sites)


def _on_own_rows(evaluator: LocalEvaluator, own: dict[str, ClientData]) -> LocalEvaluator:
    if is_double(evaluator.model):
        own = {split: replace(d, examples=d.examples.widened()) for split, d in own.items()}
    if own and evaluator.personal:
        logger.warning("The sites' own models stay with them, so the shared one is scored.")
    federation = replace(
        evaluator.federation, test=own.get("test"), validation=own.get("validation")
    )
    return replace(evaluator, federation=federation, personal=None)


def try_out(experiment: Experiment, outline: Outline) -> str:
    """Refuse now whatever needs no site to refuse. Returns the model's digest."""
    experiment = deployable(experiment)
    told = plan_type(experiment).disclosed_splits
    sizes = {split: [1] * len(outline.sites) for split in told}
    with quietly():  # the run itself gives any warning, on the true sizes
        load = partial(load_placeholders, outline, sizes)
        setup = prepare(experiment, before_scales(experiment), True, load)
    assert experiment.deploy is not None
    cohort = setup.experiment.server.clients_per_round or 0
    if (least := experiment.deploy.min_replies) > cohort:
        raise InputError(f"deploy.min_replies: {least} is more than the {cohort} in a round.")
    return model_digest(setup.server.learner.model)


def _describe(setup: Setup, roster: Roster) -> str:
    units = "persons" if setup.privacy.unit == "person" else "rows"
    rows = f" with {sum(roster.sizes['train']):,} {units}" if roster.sizes else ""
    return (
        f"{counted(len(roster.taking_part), 'site')}{rows}, "
        f"{setup.experiment.server.clients_per_round} a round; "
        f"{setup.server.learner.model_dim:,} parameters; {setup.server.strategy.name}. "
        f"The sites know this run as {roster.run}."
    )


def _show(rounds: int, round: Round) -> None:
    row, metric = round.metrics, main_metric(round.metrics)
    facts = [counted(row["clients"], "site"), f"{row['seconds']:.1f} s"]
    if (value := row[metric.column]) is not None:
        facts.append(f"{metric.label} {metric.show(value)}")
    logger.info("round %d/%d: %s", round.number, rounds, ", ".join(facts))
