"""Making the model, and finding out before any training whether it fits the data."""

import copy
import logging
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.data import token_ids
from fedsim.data.examples import widen
from fedsim.data.federation import Federation, Target
from fedsim.dpsgd.refusals import watching_backbone
from fedsim.errors import InputError
from fedsim.experiment.settings import ModelSettings
from fedsim.inputs import Inputs, cloned, each_input
from fedsim.learning.state import trainable
from fedsim.randomness import seeded_globals, stream
from fedsim.user_code import complete_options, describe_located
from fedsim.vmap.inspection import backbone, scratch_copy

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
        x, y = data.sample(3)
        x = each_input(widen, x) if is_double(model) else x
        model = _own_copy(model, x).to(data.device)
        _check_fit(model, x, y, federation.target)
    return model, {k: v for k, v in filled.items() if k not in ModelSettings.model_fields}


def is_double(model: nn.Module) -> bool:
    """Such a model gets float32 data widened, which loses nothing. Nothing else is cast."""
    return next(iter(trainable(model).values())).dtype == torch.float64


def _own_copy(model: nn.Module, x: Inputs) -> nn.Module:
    """A factory may hand out one module again and again, which no run may then change.

    A large frozen backbone shares its memory with the original, and is watched for writes.
    """
    shared = {id(p): nn.Parameter(p.data, requires_grad=False) for p in backbone(model).values()}
    try:
        with suppress(RuntimeError):
            return copy.deepcopy(model, dict(shared))
        with torch.no_grad():  # the old weight_norm needs a pass to be copied
            device = next(model.parameters()).device
            model.eval()(each_input(lambda t: torch.zeros_like(t, device=device), x))
        return copy.deepcopy(model, shared)
    except Exception as error:
        raise InputError(f"model: copying it raised {describe_located(error)}") from error


def with_checked_ids(federation: Federation, model: nn.Module) -> Federation:
    x, _ = federation.train.sample(3)
    if not token_ids.needs_checks(model, x):
        return federation
    trial = scratch_copy(model).eval()
    with (
        seeded_globals(stream(0, "trial"), federation.train.device),
        torch.no_grad(),
        token_ids.Lookups(x) as lookups,
    ):
        trial(x)
    return federation.with_examples(token_ids.checked(federation.train.examples, lookups.limits))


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


def _check_fit(model: nn.Module, x: Inputs, y: Tensor, target: Target) -> None:
    unfit = f"model: it does not fit the data, whose inputs are {_described(x)}"
    try:
        for is_training in (False, True):
            lookups = token_ids.Lookups(x) if token_ids.needs_checks(model, x) else nullcontext()
            with watching_backbone(trial := _trial_copy(model, x)), lookups:
                output = trial.train(is_training)(cloned(x))
            _check_output(output, y, target, unfit)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{unfit}: {describe_located(error)}") from error
    if not output.requires_grad:
        raise InputError("model: its output does not depend on any trainable parameter.")
    if target.kind == "class" and (scores := output.shape[1]) > target.outputs:
        logger.warning("The model gives %d scores for %d classes.", scores, target.outputs)
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor):
            raise InputError(f"model: {name} is not a tensor, so it cannot be sent or saved.")
    for name, parameter in trainable(model).items():
        if not parameter.isfinite().all():
            raise InputError(f"model: the initial {name} is not finite.")


def _described(x: Inputs) -> str:
    if isinstance(x, Tensor):
        return f"{tuple(x.shape[1:])} of {x.dtype}"
    return "a dict with " + ", ".join(f"{key!r} {_described(t)}" for key, t in x.items())


def _trial_copy(model: nn.Module, x: Inputs) -> nn.Module:
    """Clients' rows never pass through the model itself here: a layer might keep them."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        with torch.no_grad():  # lazy layers need a pass to get their shapes
            model.eval()(each_input(torch.zeros_like, x))
    return scratch_copy(model)


def _check_output(output: Any, y: Tensor, target: Target, unfit: str) -> None:
    rows, outputs = len(y), target.outputs
    wanted = (rows, outputs) if target.kind == "number" else (*y.shape, outputs)
    if not isinstance(output, Tensor):
        cure = " Wrap it in a module that returns its logits." * hasattr(output, "logits")
        kind = type(output).__name__
        raise InputError(f"{unfit}: for {rows} rows it gave a {kind}, not {wanted}.{cure}")
    found = tuple(output.shape)
    if not (found in (wanted, y.shape) if target.kind == "number" else found[:-1] == y.shape):
        raise InputError(f"{unfit}: for {rows} rows it gave {found}, not {wanted}.")
    if target.kind != "number" and found[-1] < outputs:
        raise InputError(f"{unfit}: it gives {found[-1]} scores, but there are {outputs} classes.")
