"""`fedsim evaluate`: a run's saved model, scored after the fact."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from fedsim.data.federation import ClientData, Federation, Indices
from fedsim.errors import InputError
from fedsim.evaluation import binary
from fedsim.evaluation.scores import Scores, score
from fedsim.experiment import Experiment
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.preparation.model import is_double
from fedsim.preparation.objective import build_objective
from fedsim.preparation.objects import Objects
from fedsim.randomness import seeded_globals, stream
from fedsim.results import inference
from fedsim.results.run import Run, client_number
from fedsim.simulation.scored_rows import held_out_rows, new_rows
from fedsim.storage import load_tensors
from fedsim.user_code import describe_located

logger = logging.getLogger(__name__)

UNCOVERED = (
    "These scores are exact, and no epsilon covers them. If the rows are private, so are the "
    "scores."
)


def evaluate(
    run: Run, data: str | None, client: str | None, threshold: float | None, run_code: bool
) -> dict[str, Any]:
    """On `data`, or else on the run's test set. A score that is not defined is None."""
    if data == "":
        raise InputError("DATA is empty. Name the rows, or leave it out for the run's test set.")
    target = inference.target_of(run)
    cutoff = inference.cutoff_for(threshold, target)
    inference.check_code(run, run_code)
    experiment = _experiment(run, run_code)
    has_personal = (run.path / "clients.safetensors").exists()
    if data is not None:
        model, rows = inference.chosen_model(run, client, run_code), new_rows(run, experiment, data)
    else:
        if run.summary.get("is_personal") and not has_personal:
            logger.warning("The run saved no personal models, so this is the shared one.")
        rows = held_out_rows(run, experiment, run_code)
        rows = rows if client is None else _rows_of(client, rows, run)
        first = (client or "0") if has_personal else None
        model = inference.chosen_model(run, first, run_code)
    rows = replace(rows, examples=rows.examples.widened()) if is_double(model) else rows
    is_mixed = has_personal and data is None and client is None
    parts = _by_client(run, model, rows) if is_mixed else [(model, np.arange(len(rows.rows)))]
    try:
        with seeded_globals(stream(experiment.seed, "score", run.summary["rounds"]), rows.device):
            inference.adapt_to(model, *rows.sample(1), target)
            federation = Federation(rows, rows, None, target, "")
            objective = build_objective(experiment, Objects(), federation, model)
            scores = score(rows, replace(objective, cutoff=cutoff), parts)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The model fails on these rows: {describe_located(error)}") from error
    overall = {name: v if math.isfinite(v) else None for name, v in scores.overall().items()}
    is_personal = has_personal and (is_mixed or client is not None)
    facts: dict[str, Any] = {"rows": len(rows.rows), "is_personal": is_personal}
    facts |= {"metrics": overall, "class_accuracy": scores.accuracy_by_class()}
    if inference.has_threshold(target) and "confidence" in scores.values:
        facts |= {"threshold": threshold or 0.5, "labels": _by_label(scores)}
    return facts | {"privacy": UNCOVERED}


def _experiment(run: Run, run_code: bool) -> Experiment:
    experiment = Experiment(**run.settings)
    for key in "loss", "metric":
        if (name := getattr(experiment.model, key)) == FROM_PYTHON:
            instead = "the task's usual one is measured" if key == "loss" else "it is not measured"
            logger.warning("The run's %s was a Python object, so %s.", key, instead)
            experiment = experiment.updated({f"model.{key}": None})
        elif name and not run_code:
            raise InputError(
                f"{run.path}: its {key} would run the code in {name}. Add --run-code if you trust "
                "that file."
            )
    return experiment


def _rows_of(client: str, rows: ClientData, run: Run) -> ClientData:
    number = client_number(run, client)
    if rows.num_clients != run.summary["clients"] or not rows.sizes[number]:
        raise InputError(f"--client: {run.path} has no test rows that it knows as {client!r}'s.")
    return ClientData(rows.examples, rows.rows_of(number), np.array([0, rows.sizes[number]]))


def _by_client(run: Run, model: nn.Module, rows: ClientData) -> Iterator[tuple[nn.Module, Indices]]:
    """Each client's model for its own rows, as in the run. The shared one scores the rest."""
    own: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in load_tensors(run.path / "clients.safetensors").items():
        number, _, name = key.partition("/")
        own[int(number)][name] = tensor
    shared, tied = run.state_dict(), run.summary.get("tied") or {}
    ends = [*rows.offsets.tolist(), len(rows.rows)]
    for client in np.flatnonzero(np.diff(ends)).tolist():
        entries = own[client] | {n: own[client][f] for n, f in tied.items() if f in own[client]}
        model.load_state_dict(shared | entries, strict=False)
        yield model, np.arange(ends[client], ends[client + 1])


def _by_label(scores: Scores) -> dict[str, dict[str, Any]]:
    """For the positive class, or for each of several labels."""
    objective, logits = scores.objective, scores.values["confidence"].astype(float)
    names = inference.label_names(objective.target)
    if not np.isfinite(logits).all():
        raise InputError("The model's scores for some of these rows are not finite.")
    if objective.target.kind == "class":
        names, truth = names[1:], scores.values["label"][:, None] == 1
    else:
        truth = scores.values["labelled"]
    return {
        name: binary.discrimination(own, is_positive, objective.cutoff)
        | binary.calibration(own, is_positive)
        for name, own, is_positive in zip(names, logits.T, truth.T, strict=True)
    }
