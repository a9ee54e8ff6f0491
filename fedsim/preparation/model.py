"""Making the model, and finding out before any training whether it fits the data."""

import copy
import logging
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from operator import eq
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.data import token_ids
from fedsim.data.checks import IGNORED
from fedsim.data.examples import Block, Examples, Indices, Moment, OnDemand, Resident, widen
from fedsim.data.federation import Federation, Target
from fedsim.dpsgd.refusals import watching_backbone
from fedsim.errors import InputError, counted
from fedsim.evaluation.calling import Convention, adapt, convention_of, find_convention
from fedsim.evaluation.objective import prediction_shape
from fedsim.experiment.settings import ModelSettings
from fedsim.inputs import Inputs, cloned, each_input
from fedsim.kernels import HALF
from fedsim.learning.state import trainable
from fedsim.randomness import seeded_globals, stream
from fedsim.user_code import complete_options, describe_located
from fedsim.vmap.inspection import backbone, scratch_copy
from fedsim.vmap.scripted import without_scripts

logger = logging.getLogger(__name__)

_CURES = {
    "pixels": " Labels that are integers are a mask of classes: store an image as floats.",
    "labels": " If the labels are not multi-label, say what they are with data.task.",
}
_LARGEST_SENT = 2**16  # bytes, of a buffer that transformers makes again as it builds a model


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
        model = without_scripts(model)
        _check_types(model)
        x, y = data.sample(3)
        x = each_input(widen, x) if is_double(model) else x
        model = _own_copy(model, x).to(data.device)
        _fit_to_data(model, x, y, federation.target)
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


def as_the_model_takes_it(federation: Federation, model: nn.Module) -> Federation:
    convention, train = convention_of(model), federation.train
    if convention.padding_id or convention.takes_labels:
        examples = _prepared(train.examples, convention)
        placeholder = train.placeholder and _prepared(train.placeholder, convention)
        train = replace(train, examples=examples, placeholder=placeholder)
        federation = replace(federation, train=train)
    return _with_checked_ids(federation, model)


def _prepared(examples: Any, convention: Convention) -> Examples:
    if hasattr(examples, "x"):
        return replace(examples, x=convention.prepared(examples.x, examples.y))
    if not isinstance(examples, OnDemand):  # an audit's, which come from prepared ones
        return examples

    def read(rows: Indices, moment: Moment | None) -> Block:
        x, y = examples.read(rows, moment)
        return convention.prepared(x, y), y

    return replace(examples, read=read)


def _with_checked_ids(federation: Federation, model: nn.Module) -> Federation:
    x, _ = federation.train.sample(3)
    examples = federation.train.examples
    # Any other kind is an audit's, which come from checked ones.
    if not (isinstance(examples, Resident | OnDemand) and token_ids.needs_checks(model, x)):
        return federation
    trial = scratch_copy(model).eval()
    with (
        seeded_globals(stream(0, "trial"), federation.train.device),
        torch.no_grad(),
        token_ids.Lookups(x) as lookups,
    ):
        trial(x)
    if isinstance(examples, OnDemand) and examples.longest:
        return federation.with_examples(token_ids.checked_texts(examples, x, lookups.limits))
    return federation.with_examples(token_ids.checked(examples, lookups.limits))


def _check_types(model: nn.Module) -> None:
    dtypes = {parameter.dtype for parameter in trainable(model).values()}
    if not dtypes:
        raise InputError("model: it has no trainable parameters.")
    if not (dtypes <= {torch.float32, *HALF} or dtypes == {torch.float64}):
        found = ", ".join(sorted(map(str, dtypes)))
        raise InputError(
            f"model: what trains must be all float64, or float32 and half types, not {found}."
        )
    for name, buffer in model.named_buffers():
        if buffer.is_complex() or buffer.layout != torch.strided:
            raise InputError(
                f"model: the buffer {name} is complex or sparse, so it cannot be sent. Store it "
                "dense, and by torch.view_as_real."
            )


def _train_in_float32(model: nn.Module) -> None:
    """Half precision would round small steps away, and break the bounds of privacy."""
    halves = {p: p.dtype for p in trainable(model).values() if p.dtype in HALF}
    for module in model.modules():
        if any(parameter in halves for parameter in module.parameters(recurse=False)):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if tensor.dtype in HALF:  # a layer's statistics share the type of its weights
                    tensor.data = tensor.data.float()
    if halves:
        count = counted(sum(parameter.numel() for parameter in halves), "parameter")
        logger.info("The %s in half precision that train are kept in float32.", count)


def _keep_constants_at_home(model: nn.Module) -> None:
    """Buffers travel with every update. Tables such as a causal mask need not."""
    for module in model.modules():
        for name in list(module._non_persistent_buffers_set):
            if (buffer := module._buffers[name]) is not None and buffer.nbytes > _LARGEST_SENT:
                delattr(module, name)
                setattr(module, name, buffer.detach())  # an nn.Buffer would be registered again


def _fit_to_data(model: nn.Module, x: Inputs, y: Tensor, target: Target) -> None:
    """Adapt it in place, or refuse it."""
    unfit = f"model: it does not fit the data, whose inputs are {_described(x)}"
    half = next((p.dtype for p in model.parameters() if p.dtype in HALF), None)
    _train_in_float32(model)

    def lookups() -> Any:
        return token_ids.Lookups(x) if token_ids.needs_checks(model, x) else nullcontext()

    try:
        with watching_backbone(trial := _trial_copy(model, x)):
            with lookups():
                convention = find_convention(trial, x, y, target, half)
            adapt(model, convention)
            x = convention.prepared(x, y)
            for is_training in (False, True):
                with lookups():
                    output = scratch_copy(model).train(is_training)(cloned(x))
                _check_output(output, y, target, unfit)
    except InputError:
        raise
    except Exception as error:
        cure = " If its types are at fault, make it float32 with model.float()." * bool(half)
        raise InputError(f"{unfit}: {describe_located(error)}{cure}") from error
    if not output.requires_grad:
        raise InputError("model: its output does not depend on any trainable parameter.")
    if convention.is_hugging_face:
        _keep_constants_at_home(model)
    if target.kind in ("class", "pixels") and (scores := output.shape[1]) > target.outputs:
        logger.warning("The model gives %d scores for %d classes.", scores, target.outputs)
    if target.kind == "tokens":
        _check_shift(x, y, convention)
    if (target.kind == "labels" or convention.has_one_score) and _ends_in_sigmoid(model):
        raise InputError(
            "model: it ends in a sigmoid, but the loss and the metrics take logits. Remove that "
            "layer, and use nn.BCEWithLogitsLoss in place of any nn.BCELoss."
        )
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor):
            raise InputError(f"model: {name} is not a tensor, so it cannot be sent or saved.")
    for name, parameter in trainable(model).items():
        if not parameter.isfinite().all():
            raise InputError(f"model: the initial {name} is not finite.")


def _check_shift(x: Inputs, y: Tensor, convention: Convention) -> None:
    """Labels that are shifted twice, or never, train without an error on the wrong objective."""
    ids = x.get("input_ids") if isinstance(x, dict) else x
    if ids is None or ids.shape != y.shape or convention.takes_labels or convention.tokens:
        return
    ids, y = (ids[:, 1:], y[:, :-1]) if convention.is_causal else (ids, y)
    counts = y != IGNORED
    if len(y[counts].unique()) < 3 or not ids[counts].eq(y[counts]).all():
        return
    if convention.is_causal:
        raise InputError(
            "model: it shifts its labels itself, and these are already the next tokens. Give the "
            "input_ids as the labels."
        )
    logger.warning(
        "Each label is its own input token, so the model learns to copy. Only a Hugging Face "
        "causal language model that is not wrapped has its labels shifted for it."
    )


def _ends_in_sigmoid(model: nn.Module) -> bool:
    return isinstance(model, nn.Sequential) and isinstance(model[-1], nn.Sigmoid)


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
    rows, wanted = len(y), prediction_shape(target, y)
    if not isinstance(output, Tensor):
        kind = type(output).__name__
        raise InputError(f"{unfit}: for {rows} rows it gave a {kind}, which holds no {wanted}.")
    found, axis = tuple(output.shape), -1 if target.kind == "tokens" else 1
    if target.kind in ("number", "labels", "image"):
        shapes = (tuple(size for size in shape[1:] if size != 1) for shape in (found, wanted))
        fits = found[:1] == (rows,) and (eq(*shapes) or found == (rows, target.outputs))
    else:
        fits = len(found) == len(wanted) and output.select(axis, 0).shape == _without(wanted, axis)
        if fits and found[axis] < target.outputs:
            scores, classes = found[axis], target.outputs
            raise InputError(f"{unfit}: it gives {scores} scores, but there are {classes} classes.")
    if not fits:
        raise InputError(
            f"{unfit}: for {rows} rows it gave {found}, not {wanted}.{_CURES.get(target.kind, '')}"
        )


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:-1] if axis == -1 else shape[:axis] + shape[axis + 1 :]
