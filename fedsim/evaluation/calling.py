"""How a user's model is called, and where in its output the prediction is.

The rest of fedsim knows one form: `model(x)` gives a tensor. A model of any other is put into that
form in place, so its layers, its other methods and the names in its state dict stay as they are.
"""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsim.data.examples import TEXT_KEYS
from fedsim.data.federation import Target
from fedsim.device_errors import raise_device_error
from fedsim.errors import InputError
from fedsim.evaluation import hugging_face
from fedsim.inputs import Inputs, cloned, each_input, first_input, floats_as
from fedsim.kernels import HALF, uncompiled
from fedsim.tensors import widened
from fedsim.vmap.program import without_value_checks

logger = logging.getLogger(__name__)

_USUAL_NAMES = ("logits", "out", "output", "prediction", "pred", "reconstruction", "sample")
_SCORED = ("class", "tokens", "pixels")  # the tasks with a score for each class


@dataclass(frozen=True)
class Convention:
    by_keyword: bool = False  # model(**x)
    options: tuple[tuple[str, Any], ...] = ()  # further arguments
    autocast: torch.dtype | None = None
    casts_inputs: bool = False  # to that type
    part: str | int | None = None  # of an output that is no tensor
    is_half: bool = False  # the output
    axes: int = 0  # of the output, if a batch of one loses its own to `squeeze`
    moved: tuple[int, int] | None = None  # where the classes' axis is, and where it belongs
    has_one_score: bool = False  # for two classes: the log odds of the second
    is_coarse: bool = False  # scores for fewer pixels than the image has
    is_hugging_face: bool = False
    is_causal: bool = False  # the score at each place is for the next label
    takes_labels: bool = False  # for its decoder
    padding_id: int = 0
    tokens: tuple[int, int | None] | None = None  # those that are scored, after a trained prompt

    def prepared(self, x: Inputs, y: Tensor) -> Inputs:
        """With what only the model can say: its padding token, and whether it needs the labels."""
        x = self.padded(x)
        return x | {"labels": y} if self.takes_labels and isinstance(x, dict) else x

    def padded(self, x: Inputs) -> Inputs:
        if isinstance(x, dict) and self.padding_id and x.keys() >= TEXT_KEYS:
            is_padding = (x["attention_mask"] == 0) & (x["input_ids"] == 0)
            return x | {"input_ids": x["input_ids"].masked_fill(is_padding, self.padding_id)}
        return x

    def call(self, forward: Callable[..., Any], x: Inputs, **more: Any) -> Any:
        more |= dict(self.options)
        with ExitStack() as stack:
            if self.autocast:
                stack.enter_context(torch.autocast(first_input(x).device.type, self.autocast))
                x = floats_as(self.autocast, x) if self.casts_inputs else x
            if self.is_hugging_face:
                stack.enter_context(without_value_checks())
            is_spread = self.by_keyword and isinstance(x, dict)
            return forward(**{**x, **more}) if is_spread else forward(x, **more)  # type: ignore[dict-item]

    def prediction(self, output: Any, x: Inputs) -> Any:
        if not isinstance(output, Tensor) and self.part is not None:
            output = _parts(output)[self.part]
        if self.tokens:
            output = output[:, slice(*self.tokens)]
        if self.is_half:
            output = widened(output)
        if self.axes and len(first_input(x)) == 1 and output.ndim < self.axes:
            output = output[None]
        if self.moved:
            source, place = self.moved
            output = output.unsqueeze(place) if source == 0 else output.movedim(source, place)
            if self.has_one_score:  # cross-entropy of (0, z) is binary cross-entropy of z
                output = torch.cat([torch.zeros_like(output), output], dim=place)
        if self.is_coarse:
            image = x if isinstance(x, Tensor) else x["pixel_values"]
            output = F.interpolate(output, image.shape[2:], mode="bilinear")
        return output


def convention_of(model: nn.Module) -> Convention:
    return getattr(eager(model), "_fedsim_convention", Convention())


def adapt(model: nn.Module, convention: Convention) -> nn.Module:
    """Calls with anything but one input, such as those of `generate`, work as they did."""
    inner = eager(model)
    if convention == convention_of(inner):
        return model
    own: Any = type(inner)
    if "forward" in vars(inner):
        raise InputError(
            "model: its `forward` was replaced on the instance, as Accelerate's device_map does. "
            "Load it without that, or wrap it in a module that takes x and returns one tensor."
        )

    @wraps(own.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            return own.forward(self, *args, **kwargs)
        return convention.prediction(convention.call(partial(own.forward, self), *args), *args)

    # Under the same name, by which transformers looks a class up.
    members = {"forward": forward, "__module__": own.__module__, "__qualname__": own.__qualname__}
    inner.__class__ = type(own.__name__, (own,), members | {"_fedsim_convention": convention})
    return model


@torch.no_grad()
def find_convention(
    model: nn.Module, x: Inputs, y: Tensor | None, target: Target, half: torch.dtype | None = None
) -> Convention:
    """By trying `model`, on two rows or more. Without labels, it stays in evaluation mode.

    `half` is the type that some of its parameters have, or had.
    """
    if hasattr(eager(model), "_fedsim_convention"):
        return convention_of(model)
    with uncompiled():
        found, output = _working_call(model.eval(), x, y, half)
        x = x if y is None else found.prepared(x, y)
        if y is not None and isinstance(output, Tensor):  # some give more while they train
            output = found.call(model.train(), cloned(x))
        if not isinstance(output, Tensor):
            found = replace(found, part=_pick(output, y, target))
            output = found.prediction(output, x)
        if not isinstance(output, Tensor):
            return found  # which does not fit, as the caller finds
        found = replace(found, is_half=output.dtype in HALF)
        if target.kind == "tokens" and (
            tokens := hugging_face.after_prompt(eager(model), x, output)
        ):
            return replace(found, tokens=tokens)
        if target.kind in _SCORED:
            found = _with_class_axis(found, output, y, target)
        if _drops_lone_axis(found, model.eval(), x, output.ndim):
            found = replace(found, axes=output.ndim)
        if found.is_hugging_face and target.kind == "tokens" and not found.takes_labels:
            is_causal = hugging_face.is_causal(partial(found.call, model), x, output.shape[:2])
            found = replace(found, is_causal=is_causal)
    return found


def eager(model: nn.Module) -> nn.Module:
    """Inside what `torch.compile` returns."""
    return dict(model.named_children()).get("_orig_mod", model)


def _working_call(
    model: nn.Module, x: Inputs, y: Tensor | None, half: torch.dtype | None
) -> tuple[Convention, Any]:
    """The plainest call that works, and its output."""
    for base in _calls(eager(model), x):
        errors = []
        mixed = [replace(base, autocast=half, casts_inputs=c) for c in (False, True) if half]
        for each in base, *mixed:
            try:
                return each, each.call(model, cloned(x if y is None else each.prepared(x, y)))
            except InputError:
                raise
            except Exception as error:
                raise_device_error(error)
                errors.append(error)
    raise errors[0]


def _calls(model: nn.Module, x: Inputs) -> Iterator[Convention]:
    if (base := hugging_face.transformer_in(model)) is not None:
        settings = hugging_face.call_settings(base)
        yield Convention(by_keyword=True, is_hugging_face=True, **settings)
        return
    yield Convention()
    taken = inspect.signature(model.forward).parameters
    if isinstance(x, dict) and (
        taken.keys() >= x.keys() or any(each.kind is each.VAR_KEYWORD for each in taken.values())
    ):
        yield Convention(by_keyword=True)


def _parts(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "_asdict"):
        return output._asdict()
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    slots = getattr(output, "__slots__", ())
    return getattr(output, "__dict__", None) or {name: getattr(output, name) for name in slots}


def _pick(output: Any, y: Tensor | None, target: Target) -> str | int | None:
    """The part with a usual name, or else the first whose shape suits the labels."""
    parts = {k: v for k, v in _parts(output).items() if isinstance(v, Tensor) and v.ndim}
    if _parts(output).get("aux_loss") is not None:
        logger.warning("The model's aux_loss is not added to the loss that trains it.")
    if named := [name for name in _USUAL_NAMES if name in parts]:
        return named[0]

    def suits(part: Tensor) -> bool:
        if target.kind not in _SCORED:
            return part[0].numel() == target.outputs
        if y is None:
            return target.outputs in part.shape[1:]
        return part.numel() == y.numel() * target.outputs

    def is_one_score(part: Tensor) -> bool:
        return target.outputs == 2 and y is not None and part.numel() == y.numel()

    floats = {key: part for key, part in parts.items() if part.is_floating_point()}
    tests = suits, is_one_score, torch.is_tensor
    key = next((k for test in tests for k, part in floats.items() if test(part)), None)
    if len(floats) > 1:
        kind = type(output).__name__
        logger.info("Of the %s that the model returns, only %r is trained and scored.", kind, key)
    return key


def _with_class_axis(
    found: Convention, output: Tensor, y: Tensor | None, target: Target
) -> Convention:
    """It comes last for tokens, and else after the rows. Layers of torch's put it either way."""
    shape, place = tuple(output.shape), -1 if target.kind == "tokens" else 1
    other = -place
    if y is None:
        axes = {"class": 1, "tokens": 2}.get(target.kind, max(3, len(shape) - 1))
        is_bare = len(shape) == axes
        is_moved = not is_bare and shape[other] == target.outputs != shape[place]
    else:
        labels = tuple(y[:, 0].shape if y.ndim > 3 and y.shape[1] == 1 else y.shape)
        without = {1: (*shape[:1], *shape[2:]), -1: shape[:-1]}
        is_bare = shape == labels
        is_moved = without[other] == labels != without[place]
    if target.outputs <= 2 and (is_bare or shape[other if is_moved else place] == 1):
        source = 0 if is_bare else other if is_moved else place  # 0: it has no such axis
        return replace(found, moved=(source, place), has_one_score=True)
    if is_moved:
        return replace(found, moved=(other, place))
    # Hugging Face's own loss scales them up too.
    return replace(found, is_coarse=found.is_hugging_face and target.kind == "pixels")


def _drops_lone_axis(found: Convention, model: nn.Module, x: Inputs, axes: int) -> bool:
    try:
        output = found.call(model, each_input(lambda tensor: tensor[:1].clone(), x))
        return (output if isinstance(output, Tensor) else _parts(output)[found.part]).ndim < axes
    except Exception as error:  # which matters only where such a batch comes up
        raise_device_error(error)
        return False
