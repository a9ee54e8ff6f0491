"""`fedsim deploy evaluate`: a run's model, scored at the sites."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import RecordDict
from flwr.serverapp import Grid

from fedsim.data.federation import Target
from fedsim.deploy import protocol
from fedsim.deploy.bundle import EXPERIMENT
from fedsim.deploy.notices import quietly
from fedsim.deploy.outline import Outline
from fedsim.deploy.scales import AgreedScales, scales_in, schema_in
from fedsim.deploy.server.evaluator import checked_totals, made_up_totals, to_be_scored
from fedsim.deploy.server.placeholder_data import load_placeholders
from fedsim.deploy.server.roster import ROSTER, Roster
from fedsim.deploy.server.statistics import RemoteSites
from fedsim.deploy.server.survey import Row, Survey, groups_of, write_table
from fedsim.errors import InputError, describe
from fedsim.evaluation.metrics import combine
from fedsim.evaluation.objective import Objective
from fedsim.experiment import Experiment
from fedsim.experiment.settings import ClientSettings, ServerSettings
from fedsim.learning.state import ModelState, trainable
from fedsim.preparation.clients import Clients, prepare_clients
from fedsim.preparation.objects import Objects
from fedsim.privacy.statistics import scores
from fedsim.privacy.statistics.queries import Noised
from fedsim.results.run import Run, load_run
from fedsim.user_code import split_reference

logger = logging.getLogger(__name__)

HEADER = ["rows", "metric", "site", "value", "noise", "note"]

Read = Callable[[list[int]], dict[str, tuple[float, float | None]]]  # a group's scores, and noise


def experiment_for(folder: Path, deployed: Experiment) -> Experiment:
    """The deployment's, with the run's seed and model. Code that a run names is never run."""
    run = load_run(folder)
    if not (run.summary.get("deployed") and (run.path / ROSTER).exists()):
        raise InputError(
            f"{run.path} is not a deployed run, so which rows it trained on is unknown. At a site, "
            "fedsim evaluate scores any run on a file."
        )
    if run.summary["has_local_layers"]:
        raise InputError(
            f"{run.path} has no whole model, since each site keeps some layers. At a site, fedsim "
            "evaluate scores its own copy."
        )
    model, method = run.settings["model"], run.settings.get("client", {}).get("method")
    tables = {"model": model, "client.method": method}
    plain = {key: table for key, table in tables.items() if not _names_code(table or {})}
    taken = deployed.updated(plain | {"seed": run.settings["seed"]})
    parts = {"client": ClientSettings(method=taken.client.method), "server": ServerSettings()}
    return taken.model_copy(update=parts)


def _names_code(table: dict[str, Any]) -> bool:
    return any(split_reference(str(table.get(key, ""))) for key in ("name", "loss", "metric"))


def evaluate(
    app: Path, grid: Grid, out: Path, epsilon: float | None, only: Sequence[str], run: Path
) -> None:
    experiment, outline = Experiment.load(app / EXPERIMENT), Outline.read(app)
    trained, roster = load_run(run), Roster.load(run)
    if roster.outline != outline.among(roster.sites).digest(app):
        raise InputError(f"{run} had another schema, or another form of data, than these sites.")
    target, facts = outline.target, dict[str, Any](trained_in=roster.run)
    agreed, found = schema_in(app), schema_in(run)
    if agreed and found and trained.settings.get("privacy", {}).get("statistics_epsilon"):
        target, facts["scales"] = found.target, scales_in(found, AgreedScales(agreed).names)
    if epsilon and not scores.can_score(target):
        raise InputError(f"Noised scores are for up to {scores.MOST_OUTPUTS} classes or numbers.")
    clients, content = _model(experiment, outline.model_copy(update={"target": target}), trained)

    survey = Survey.begin(app, grid, epsilon, only)
    splits = _splits(survey, trained, roster, outline)
    asked, sites = survey.able(splits), None

    def write(client: int, query: dict[str, Any]) -> RecordDict:
        return survey.addressed(client, content, split=splits[client], **facts, **query)

    if epsilon:
        sites = RemoteSites(
            survey.messenger, protocol.SCORE, asked, protocol.SURVEY_LEVEL, scores.STEPS, write
        )
        sigma, sizes = survey.noise_multiplier(scores.STEPS), roster.sizes.get("train", [0])
        read = _noised(sites, sigma, target, scores.bins_for(sum(sizes) / len(sizes), sigma))
        asked = sites.clients
    else:
        like = made_up_totals(clients.evaluator)
        told = survey.exact(protocol.SCORE, asked, write, partial(_checked, like))
        asked, read = list(told), partial(_exact, told, clients.objective)
    rows: list[Row] = []
    for is_new in False, True:  # the two are never pooled
        names = {c: survey.roster.sites[c] for c in asked if (splits[c] is None) == is_new}
        for name, group in groups_of(names, "new sites" if is_new else "run's sites").items():
            which, figures = splits[group[0]] or "all", read(group)
            rows += [[which, metric, name, *each, ""] for metric, each in figures.items()]
            rows += [[which, "rows", name, None, None, "hidden by noise"]] * (not figures)
    write_table(out, HEADER, rows)
    logger.info(
        "A site that was in the run scored the rows that it held out. Any other scored all of its "
        "rows, which is an external validation."
    )
    survey.say_cost(sites)


def _model(experiment: Experiment, outline: Outline, run: Run) -> tuple[Clients, RecordDict]:
    with quietly():
        plain = experiment.model_copy(update={"privacy": None, "engine": "loop"})
        clients = prepare_clients(plain, Objects(), partial(load_placeholders, outline, {}))
    model, state = clients.model, run.state_dict()
    try:
        unmatched = model.load_state_dict(state, strict=False)
        if odd := [*unmatched.unexpected_keys, *(trainable(model).keys() - state.keys())]:
            raise RuntimeError(f"only one of them has {odd[0]}")
    except RuntimeError as error:
        raise InputError(
            f"model: it does not fit the weights in {run.path}: {describe(error)}. Give the same "
            "--set as when that run was started."
        ) from error
    return clients, to_be_scored(replace(ModelState.of(model), method=clients.start.method))


def _splits(survey: Survey, run: Run, roster: Roster, outline: Outline) -> dict[int, str | None]:
    """The rows that each site is to score. None stands for all of them."""
    members = {roster.sites[client] for client in roster.taking_part}
    old = [client for client in survey.terms if survey.roster.sites[client] in members]
    new: dict[int, str | None] = {client: None for client in survey.terms if client not in old}
    data, level = survey.experiment.data, run.settings.get("privacy", {}).get("level")
    held_out = [
        split
        for split in ("test", "validation")
        if split not in outline.at_server and getattr(data, f"{split}_fraction")
    ]
    if not old:
        return new
    if not held_out:
        why = "They held no rows out."
    elif level == "local":
        why = "At the local level, the noise would hide all that a site has."
    elif level == "sample" and not survey.epsilon:
        why = "That run was private, so their scores need --epsilon."
    elif level != "sample" and survey.epsilon:
        why = "They sent that run exact scores, so ask them without --epsilon."
    else:
        return dict.fromkeys(old, held_out[0]) | new
    if not new:
        raise InputError(f"Every site was in that run. {why}")
    logger.warning("Not asked, of the run's own sites: %s. %s", survey.names(old), why)
    return new


def _checked(like: dict[str, list[float]], told: dict[str, Any]) -> dict[str, list[float]]:
    (rows,) = told["totals"]["rows"]
    return checked_totals(told["totals"], like, max(rows, 1))


def _exact(
    told: dict[int, dict[str, list[float]]], objective: Objective, group: list[int]
) -> dict[str, tuple[float, float | None]]:
    found = combine([told[client] for client in group], objective)
    found = {"rows": round(sum(told[client]["rows"][0] for client in group)), **found}
    return {name: (value, None) for name, value in found.items() if not math.isnan(value)}


def _noised(sites: RemoteSites, sigma: float, target: Target, bins: int) -> Read:
    """Asks the sites. What it returns reads any group's scores from their answers."""
    pooled: list[Noised] = []

    def ask(query: Any) -> Noised:
        pooled.append(sites.ask(query, sigma))
        return pooled[-1]

    scores.estimate_scores(ask, target, bins)

    def read(group: list[int]) -> dict[str, tuple[float, float | None]]:
        own = [sites.total(group, query) for query in range(scores.STEPS)]
        # For numbers, the first answers only chose the last query, and must choose it again.
        answers = iter(own if target.kind == "class" else [*pooled[:-1], own[-1]])
        found = scores.estimate_scores(lambda _: next(answers), target, bins)
        unit = "persons" if sites.of_persons & set(group) else "rows"
        return {
            unit if name == "count" else name: (value, found["errors"][name])
            for name, value in found["scores"].items()
        }

    return read
