"""What summary.json says about a run."""

import math
from dataclasses import asdict
from typing import Any

from torch import nn

from fedsim.clients.methods.personalization import LocalLayers
from fedsim.errors import counted
from fedsim.evaluation.evaluator import SPLITS
from fedsim.evaluation.objective import Objective
from fedsim.evaluation.scores import Scores
from fedsim.learning.state import trainable
from fedsim.preparation.setup import Setup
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
    return facts


def failure_notice(setup: Setup, progress: Progress) -> str | None:
    if not (failed := len(progress.failed_clients)):
        return None
    clients = counted(setup.federation.train.num_clients, "client")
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
