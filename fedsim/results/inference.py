"""What `fedsim predict`, `evaluate` and `export` share: a run's model, ready to be called."""

import logging
import math
from typing import Any

import torch
from torch import Tensor, nn

from fedsim import models
from fedsim.clients.methods.fedem import Mixture
from fedsim.data.federation import Target
from fedsim.errors import InputError
from fedsim.evaluation import hugging_face
from fedsim.evaluation.calling import adapt, eager, find_convention
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.inputs import Inputs, floats_as, pick
from fedsim.kernels import HALF
from fedsim.results.run import Run
from fedsim.vmap.inspection import scratch_copy
from fedsim.vmap.scripted import without_scripts

logger = logging.getLogger(__name__)


def target_of(run: Run) -> Target:
    stored = run.summary["target"]
    return Target(**stored | {"classes": tuple(stored.get("classes", ()))})


def input_shape(run: Run) -> Any:
    """A list, or a dict of them. In training, an encoder-decoder is also given its labels."""
    shape = run.summary["input_shape"]
    return {k: v for k, v in shape.items() if k != "labels"} if isinstance(shape, dict) else shape


def label_names(target: Target) -> tuple[str, ...]:
    """Of the classes, or of several labels. Those that have none go by their numbers."""
    return target.classes or tuple(map(str, range(target.outputs)))


def check_code(run: Run, run_code: bool) -> None:
    name = run.settings["model"]["name"]
    if name == FROM_PYTHON:
        raise InputError(
            f"{run.path}: its model was a Python object. Use fedsim.load_run(path).model(factory)."
        )
    if name not in models.BUILT_IN and not run_code:
        raise InputError(
            f"{run.path}: making its model would run the code in {name}. Add --run-code if you "
            "trust that file."
        )


def chosen_model(run: Run, client: str | None, run_code: bool) -> nn.Module:
    """As the flags `--client` and `--run-code` ask."""
    check_code(run, run_code)
    if client is None and run.summary["has_local_layers"]:
        raise InputError(f"{run.path}: each client has a model of its own. Pick one with --client.")
    if client is None and (run.path / "clients.safetensors").exists():
        logger.warning("This is the shared model. --client NAME picks a client's personal one.")
    return without_scripts(run.model(client=client, run_code=run_code))


def refuse_normalized(run: Run) -> None:
    if run.settings["data"].get("normalize"):
        raise InputError(
            f"{run.path} used data.normalize, whose means are not saved, so new rows cannot be "
            "scaled alike. Train without it."
        )


def cutoff_for(threshold: float | None, target: Target) -> float:
    """The log odds of `--threshold`."""
    if threshold is None:
        return 0.0
    if not has_threshold(target):
        raise InputError(
            "--threshold: it applies to two classes, or to several labels for each row. This "
            "run predicts neither, so leave it out."
        )
    if not 0 < threshold < 1:
        raise InputError(f"--threshold: {threshold:g} is not a probability between 0 and 1.")
    return math.log(threshold / (1 - threshold))


def has_threshold(target: Target) -> bool:
    return target.kind == "labels" or (target.kind == "class" and target.outputs == 2)


def writes_sequences(model: nn.Module) -> bool:
    """Whether it is one of Hugging Face's encoder-decoders."""
    base: Any = hugging_face.transformer_in(eager(model))
    return base is not None and hugging_face.call_settings(base)["takes_labels"]


def in_its_precision(model: nn.Module, x: Inputs) -> Inputs:
    types = [parameter.dtype for parameter in model.parameters() if parameter.requires_grad]
    return floats_as(torch.float64 if torch.float64 in types else torch.float32, x)


def adapt_to(model: nn.Module, x: Inputs, y: Tensor | None, target: Target) -> None:
    """In place, so that `model(x)` gives one tensor, as it did in training."""
    half = next((p.dtype for p in model.parameters() if p.dtype in HALF), None)
    twice = torch.zeros(2, dtype=torch.int64)
    x, y = pick(x, twice), None if y is None else y[twice]
    for each in model.components if isinstance(model, Mixture) else [model]:
        # With labels it is also tried in training mode, which would move batch norm's statistics.
        trial = each if y is None else scratch_copy(each)
        adapt(each, find_convention(trial, x, y, target, half)).eval()


def probabilities(outputs: Tensor, target: Target) -> Tensor:
    """A model may give more scores than there are classes."""
    if target.kind == "labels":
        return outputs.flatten(1).sigmoid() if outputs.ndim > 1 else outputs[:, None].sigmoid()
    axis = 2 if target.kind == "tokens" else 1
    return outputs.narrow(axis, 0, target.outputs).softmax(dim=axis)
