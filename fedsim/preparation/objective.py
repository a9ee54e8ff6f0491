"""Choosing the loss and the metric, and trying a user's own before any training."""

import copy
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.data.federation import Federation, Target
from fedsim.dpsgd.refusals import holding_state
from fedsim.errors import InputError
from fedsim.evaluation.calling import convention_of
from fedsim.evaluation.objective import Objective, criterion_for, prediction_shape
from fedsim.experiment import Experiment
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.learning.batches import example_losses
from fedsim.preparation.objects import Objects
from fedsim.privacy.planning import plan_type
from fedsim.randomness import seeded_globals, stream
from fedsim.user_code import describe_located, load_function

logger = logging.getLogger(__name__)

_MOST_RANKED = 2**24  # held-out rows times classes
_ROWS = 7  # unlikely to be the size of any other dimension


def build_objective(
    experiment: Experiment, objects: Objects, federation: Federation, model: nn.Module
) -> Objective:
    target, data = federation.target, federation.train
    loss = _on_device(_own(objects.loss, experiment.model.loss, "loss"), data.device)
    metric = _on_device(_own(objects.metric, experiment.model.metric, "metric"), data.device)
    convention, is_clipped = convention_of(model), plan_type(experiment).clips_examples
    if isinstance(loss, nn.BCELoss) and (target.kind == "labels" or convention.has_one_score):
        raise InputError(
            "model.loss: the metrics take the model's scores as logits. Use nn.BCEWithLogitsLoss, "
            "and no sigmoid in the model."
        )
    criterion = criterion_for(target, loss, convention, is_alone=is_clipped)
    objective = Objective(target, criterion, metric, _has_auc(federation), convention)
    _, y = data.sample(_ROWS)
    with seeded_globals(stream(0, "trial"), data.device):
        if loss is not None:
            with _stateless("loss", loss, experiment):
                prediction = _check_values("loss", objective.criterion, target, y)
            _check_loss(objective.criterion, prediction, y, is_clipped)
        if metric is not None:
            with torch.no_grad(), _stateless("metric", metric, experiment):
                _check_values("metric", objective.own_metric, target, y)
    return objective


def _stateless(what: str, function: object, experiment: Experiment) -> AbstractContextManager[None]:
    module = getattr(function, "__self__", function)  # it may be given as a method
    if experiment.privacy is None or not isinstance(module, nn.Module):
        return nullcontext()
    refusal = (
        f"model.{what}: it writes to its {{kind}} {{name!r}}, which would carry one client's data "
        "to the others, outside what privacy covers. Make it keep nothing between calls."
    )
    return holding_state(module, parameters_too=True, refusal=refusal)


def _own(given: Any, reference: str | None, what: str) -> Callable[..., Any] | None:
    key = f"model.{what}"
    if given is None and reference == FROM_PYTHON:
        raise InputError(f"{key}: it was a Python object. Pass it to fedsim.simulate again.")
    if given is None and reference is not None:
        if ".py:" not in reference:
            raise InputError(f'{key}: {reference!r} should be "file.py:function".')
        given = load_function(reference, key, {})
    if given is not None and (isinstance(given, type) or not callable(given)):
        found = "a class" if isinstance(given, type) else f"a {type(given).__name__}"
        raise InputError(f"{key}: it should be a function {what}(prediction, y), not {found}.")
    return given


def _on_device(function: Any, device: torch.device) -> Any:
    """A module may hold tensors, such as the weights of classes. The user's own stay put."""
    if not isinstance(function, nn.Module):
        return function
    is_there = all(t.device == device for t in (*function.parameters(), *function.buffers()))
    return function if is_there else copy.deepcopy(function).to(device)


def _has_auc(federation: Federation) -> bool:
    target = federation.target
    rows = max(len(data.rows) if data else 0 for data in (federation.test, federation.validation))
    if (
        target.kind not in ("class", "labels")
        or target.outputs == 2
        or rows * target.outputs <= _MOST_RANKED
    ):
        return True
    logger.info(
        "AUC is not measured: %s held-out rows by %s classes are more than %s scores to rank.",
        *(f"{number:,}" for number in (rows, target.outputs, _MOST_RANKED)),
    )
    return False


def _check_values(what: str, function: Callable[..., Any], target: Target, y: Tensor) -> Tensor:
    """Try it on made-up predictions, and return those."""
    shape = prediction_shape(target, y)
    given = f"for predictions {tuple(shape)} and labels {tuple(y.shape)} of {y.dtype}"
    errors = []
    for dtype in (torch.float32, torch.float64):  # the model's type is not known here
        try:
            prediction = torch.rand(shape, dtype=dtype, device=y.device).requires_grad_()
            values = function(prediction, y)
            break
        except Exception as error:
            errors.append(error)
    else:
        raise InputError(f"model.{what}: {given} it raised {describe_located(errors[0])}")
    if not isinstance(values, Tensor):
        raise InputError(f"model.{what}: it should return a tensor, not a {type(values).__name__}.")
    if values.numel() == 1:
        cure = "Pass reduction='none', or leave" if what == "loss" else "Leave"
        raise InputError(
            f"model.{what}: it is reduced to one number for the batch, and should give a value for "
            f"each example. {cure} out the mean or the sum."
        )
    if len(values) != len(y) or values.numel() > prediction.numel():
        raise InputError(
            f"model.{what}: {given} it returned {tuple(values.shape)}. It should give a value for "
            "each example, with the batch as its first dimension."
        )
    return prediction


def _check_loss(loss: Callable[..., Any], prediction: Tensor, y: Tensor, is_clipped: bool) -> None:
    together = example_losses(loss, prediction, y)
    if not together.requires_grad:
        raise InputError("model.loss: it has no gradient. Compute it from the prediction in torch.")
    if is_clipped:
        rows = zip(prediction.split(1), y.split(1), strict=True)
        alone = torch.cat([example_losses(loss, *row) for row in rows])
        if not torch.allclose(together, alone, rtol=1e-3, atol=1e-6, equal_nan=True):
            raise InputError(
                "model.loss: sample-level privacy cannot cover it, as an example's loss depends on "
                'the rest of its batch or on chance. Change that, or use level = "client".'
            )
