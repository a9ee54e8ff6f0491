"""Making the model, and finding out before any training whether it fits the data."""

import copy
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.data.examples import widen
from fedsim.data.federation import Federation
from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.inputs import each_input
from fedsim.learning.state import trainable
from fedsim.randomness import seeded_globals, stream
from fedsim.server.objective import Objective
from fedsim.simulation.objects import Objects
from fedsim.user_code import complete_options, describe_located

logger = logging.getLogger(__name__)


def build_model(
    factory: Callable[..., Any], options: dict[str, Any], federation: Federation, seed: int
) -> tuple[nn.Module, dict[str, Any]]:
    """The model on the data's device, and its options with the defaults filled in."""
    supplied = {"input_shape": federation.input_shape, "num_outputs": federation.target.outputs}
    filled, wanted = complete_options(factory, options, "model", supplied)
    data = federation.train
    with seeded_globals(stream(seed, "initial weights"), data.device):
        try:
            model = factory(**options, **wanted)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"model: making it raised {describe_located(error)}") from error
        if not isinstance(model, nn.Module):
            raise InputError(f"model: expected a torch.nn.Module, not {type(model).__name__}.")
        _check_types(model)
        x, _ = data.sample(3)
        x = each_input(widen, x) if is_double(model) else x
        _check_fit(model.to(data.device), x, federation.target.outputs)
    return model, filled


def build_objective(experiment: Experiment, objects: Objects, federation: Federation) -> Objective:
    return Objective(federation.target, nn.CrossEntropyLoss(reduction="none"))


def is_double(model: nn.Module) -> bool:
    """Such a model gets float32 data widened, which loses nothing. Nothing else is cast."""
    return next(iter(trainable(model).values())).dtype == torch.float64


def _check_types(model: nn.Module) -> None:
    dtypes = {parameter.dtype for parameter in trainable(model).values()}
    if not dtypes:
        raise InputError("model: it has no trainable parameters.")
    if dtypes not in ({torch.float32}, {torch.float64}):
        found = ", ".join(sorted(map(str, dtypes)))
        raise InputError(f"model: what trains must be all float32 or all float64, not {found}.")
    for name, buffer in model.named_buffers():
        if buffer.dtype == torch.bfloat16 or buffer.is_complex() or buffer.layout != torch.strided:
            raise InputError(f"model: the buffer {name} is bfloat16, complex or sparse.")


def _check_fit(model: nn.Module, x: Any, classes: int) -> None:
    unfit = f"model: it does not fit the data, whose inputs are {tuple(x.shape[1:])} of {x.dtype}"
    try:
        for is_training in (False, True):
            output = _scratch_copy(model, x).train(is_training)(x.clone())
            _check_output(output, len(x), classes, unfit)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{unfit}: {describe_located(error)}") from error
    if not output.requires_grad:
        raise InputError("model: its output does not depend on any trainable parameter.")
    if output.shape[1] > classes:
        logger.warning("The model gives %d scores for %d classes.", output.shape[1], classes)
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor):
            raise InputError(f"model: {name} is not a tensor, so it cannot be sent or saved.")
    for name, parameter in trainable(model).items():
        if not parameter.isfinite().all():
            raise InputError(f"model: the initial {name} is not finite.")


def _scratch_copy(model: nn.Module, x: Tensor) -> nn.Module:
    """Clients' rows never pass through the model itself here: a layer might keep them."""
    if not any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        with suppress(RuntimeError):
            return copy.deepcopy(model)
    # Lazy layers need a pass to get their shapes, and the old weight_norm needs one to be copied.
    with torch.no_grad():
        model.eval()(torch.zeros_like(x))
    return copy.deepcopy(model)


def _check_output(output: Any, rows: int, classes: int, unfit: str) -> None:
    found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
    if not (isinstance(found, tuple) and len(found) == 2 and found[0] == rows):
        raise InputError(f"{unfit}: for {rows} rows it gave {found}, not {(rows, classes)}.")
    if found[1] < classes:
        raise InputError(f"{unfit}: it gives {found[1]} scores, but there are {classes} classes.")
