"""What summary.json says about a run."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import nn

from fedsim.clients.methods.personalization import LocalLayers
from fedsim.errors import counted
from fedsim.evaluation.evaluator import SPLITS
from fedsim.evaluation.objective import Objective
from fedsim.evaluation.scores import Scores
from fedsim.learning.state import trainable
from fedsim.preparation.setup import Deployment, Setup
from fedsim.privacy.deployed import as_deployed
from fedsim.privacy.mechanism import Mechanism
from fedsim.results.outputs import saves_whole
from fedsim.results.saved_model import frozen_checksum
from fedsim.simulation.journal import Progress


def summarise(
    setup: Setup, progress: Progress, status: str, message: str | None, scores: dict[str, Scores]
) -> dict[str, Any]:
    federation, learner = setup.federation, setup.server.learner
    test = scores.get("test")
    facts = {
        "status": status,
        "message": " ".join(filter(None, [message, failure_notice(setup, progress)])) or None,
        "rounds": progress.round,
        "clients": federation.train.num_clients,
        "failed_clients": len(progress.failed_clients),
        "train_examples": len(federation.train.rows),
        "test_examples": len(federation.test.rows) if federation.test else 0,
        "scored_clients": federation.scored_clients,
        "is_personal": setup.clients.engines.personal is not None,
        "has_local_layers": isinstance(setup.clients.plan.method, LocalLayers),
        "kept_round": setup.hooks.kept_round if scores else None,
        "input_shape": federation.input_shape,
        "target": asdict(federation.target),
        "parameters": learner.model_dim,
        "trainable_parameters": sum(p.numel() for p in trainable(learner.model).values()),
        "tied": _tied(learner.model),
        "engine": setup.engine_name,
        "device": str(learner.device),
        "train_loss": progress.train_loss,
        **split_metrics(setup.clients.objective, scores, "test"),
        **split_metrics(setup.clients.objective, scores, "validation"),
        **global_metrics(setup, scores),
        "class_accuracy": test.accuracy_by_class() if test else None,
        **setup.privacy.summary(status == "running", setup.void),
        "seconds": progress.seconds,
    }
    if not saves_whole(learner.model, setup.experiment.save_frozen):
        facts["frozen_checksum"] = frozen_checksum(learner.model)
    if deployment := setup.deployment:
        facts["test_examples"] = len(test.data.rows) if test else 0  # of the sites that reported
        knows_rows = deployment.knows_sizes and setup.privacy.unit != "person"
        facts["train_examples"] = facts["train_examples"] if knows_rows else None
        facts["deployed"] = deployment.run
        facts["sites"] = _sites(setup, deployment, progress, status)
        if privacy := facts["privacy"]:
            stated = privacy["guarantee"]
            privacy["guarantee"] = as_deployed(stated, setup.privacy.level, setup.privacy.unit)
    return facts


def _sites(
    setup: Setup, deployment: Deployment, progress: Progress, status: str
) -> list[dict[str, Any]]:
    """`size` is in persons where those are protected. `spend` is the site's own word."""
    plan, train, rounds = setup.privacy, setup.federation.train, setup.server.rounds_trained
    spent = None if status in ("running", "interrupted") else plan.epsilons()
    epsilons = np.broadcast_to(np.nan if spent is None else spent, train.num_clients).tolist()
    return [
        {
            "name": name,
            "absent": name in deployment.absent,
            "size": int(train.sizes[client]) if is_there and deployment.knows_sizes else None,
            "rounds": int(rounds[client]),
            "failed": client in progress.failed_clients,
            "sat_out": is_there and plan.clients_add_noise and _sat_out(setup, client, progress),
            "epsilon": epsilons[client] if is_there and math.isfinite(epsilons[client]) else None,
            "spend": deployment.spends.get(name),
        }
        for client, name in enumerate(setup.federation.client_names or ())
        for is_there in [name not in deployment.absent]
    ]


def site_columns(setup: Setup, deployment: Deployment) -> dict[str, Any]:
    """Those of clients.csv that are empty where the server has only a placeholder."""
    sites = _sites(setup, deployment, Progress(), "finished")
    columns = {"examples": "size", "epsilon": "epsilon"}
    return {name: np.array([site[key] for site in sites], object) for name, key in columns.items()}


def _sat_out(setup: Setup, client: int, progress: Progress) -> bool:
    """Whether the run's budget for it ended before the run did."""
    plan = setup.privacy
    has_more = isinstance(plan, Mechanism) and plan.falls_short and not plan.can_afford(client)
    return bool(has_more and 0 < setup.server.rounds_trained[client] < progress.round)


def failure_notice(setup: Setup, progress: Progress) -> str | None:
    if not (failed := len(progress.failed_clients)):
        return None
    clients = counted(setup.federation.train.num_clients, "site" if setup.deployment else "client")
    # An error may quote a row, and its round would place the client in a secret cohort.
    first = "" if setup.privacy.is_private else f", first in {progress.first_failure}"
    return f"{failed:,} of {clients} failed at least once{first}."


def _tied(model: nn.Module) -> dict[str, str]:
    """For each further name of a tensor, its first. A personal model holds only that one."""
    state, first = model.state_dict(keep_vars=True), dict[int, str]()
    originals = {name: first.setdefault(id(tensor), name) for name, tensor in state.items()}
    return {name: original for name, original in originals.items() if name != original}


def global_metrics(setup: Setup, scores: dict[str, Scores]) -> dict[str, float | None]:
    """Of the server's model, where the other scores are of personal ones."""
    splits = SPLITS if setup.clients.evaluator.scores_global else ()
    each = (split_metrics(setup.clients.objective, scores, f"global_{split}") for split in splits)
    return {name: value for metrics in each for name, value in metrics.items()}


def split_metrics(
    objective: Objective, scores: dict[str, Scores], split: str
) -> dict[str, float | None]:
    """None where a metric was not measured or is not defined. A loss that is NaN stays so."""
    found = scores[split].overall() if split in scores else {}
    found = {name: v for name, v in found.items() if name == "loss" or not math.isnan(v)}
    return {f"{split}_{name}": found.get(name) for name in objective.metrics}
