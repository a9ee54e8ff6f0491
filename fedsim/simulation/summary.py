"""What summary.json says about a run."""

import math
from dataclasses import asdict
from typing import Any

from torch import nn

from fedsim.evaluation.objective import Objective
from fedsim.evaluation.scores import Scores
from fedsim.learning.state import trainable
from fedsim.preparation.setup import Setup
from fedsim.privacy.guarantee import guarantee
from fedsim.privacy.mechanism import Mechanism
from fedsim.simulation.journal import Progress


def summarise(
    setup: Setup, progress: Progress, status: str, message: str | None, scores: dict[str, Scores]
) -> dict[str, Any]:
    federation, learner = setup.federation, setup.server.learner
    test = scores.get("test")
    return {
        "status": status,
        "message": message,
        "rounds": progress.round,
        "clients": federation.train.num_clients,
        "train_examples": len(federation.train.rows),
        "test_examples": len(federation.test.rows) if federation.test else 0,
        "scored_clients": federation.scored_clients,
        "is_personal": setup.clients.personal is not None,
        "has_local_layers": setup.clients.has_local_layers,
        "kept_round": setup.hooks.kept_round if scores else None,
        "input_shape": federation.input_shape,
        "target": asdict(federation.target),
        "parameters": learner.model_dim,
        "trainable_parameters": sum(p.numel() for p in trainable(learner.model).values()),
        "tied": _tied(learner.model),
        "engine": setup.engine.name,
        "device": str(learner.device),
        "train_loss": progress.train_loss,
        **split_metrics(setup.objective, scores, "test"),
        **split_metrics(setup.objective, scores, "validation"),
        "class_accuracy": test.accuracy_by_class() if test else None,
        **_privacy_facts(setup.mechanism, setup.void, is_running=status == "running"),
        "seconds": progress.seconds,
    }


def _tied(model: nn.Module) -> dict[str, str]:
    """For each further name of a tensor, its first. A personal model holds only that one."""
    state, first = model.state_dict(keep_vars=True), dict[int, str]()
    originals = {name: first.setdefault(id(tensor), name) for name, tensor in state.items()}
    return {name: original for name, original in originals.items() if name != original}


def _privacy_facts(
    mechanism: Mechanism | None, void: str | None, is_running: bool
) -> dict[str, Any]:
    """A running run states none: a kill would leave its figure too low."""
    if mechanism is None:
        return {"epsilon": None, "delta": None, "privacy": None}
    epsilon = None if is_running else mechanism.epsilon()
    charged = mechanism.noise_multipliers[mechanism.ledger.steps > 0]
    unknown = {"Guarantee": "Not stated until the run ends. ledger.jsonl has the spend so far."}
    stated = unknown if is_running else guarantee(mechanism, epsilon)
    return {
        "epsilon": epsilon,
        "delta": None if epsilon is None else mechanism.terms.delta,
        "privacy": {
            "level": mechanism.level,
            "noise_multiplier": float(max(charged, default=mechanism.noise_multipliers.max())),
            "secure": mechanism.terms.secure,
            "guarantee": stated | ({"Warning": void} if void else {}),
        },
    }


def split_metrics(
    objective: Objective, scores: dict[str, Scores], split: str
) -> dict[str, float | None]:
    """None where a metric was not measured or is not defined. A loss that is NaN stays so."""
    found = scores[split].overall() if split in scores else {}
    found = {name: v for name, v in found.items() if name == "loss" or not math.isnan(v)}
    return {f"{split}_{name}": found.get(name) for name in objective.metrics}
