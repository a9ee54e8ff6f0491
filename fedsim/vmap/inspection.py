"""Trying a model on a few rows: how it uses its parameters and memory, and if it is random."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fedsim.inputs import Inputs, cloned, first_input, input_tensors
from fedsim.kernels import HALF, uncompiled
from fedsim.randomness import torch_generators
from fedsim.vmap.program import reparametrized


@dataclass(frozen=True)
class Use:
    """One appearance of a trainable parameter among the arguments of a torch function."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    position: int  # among the tensors passed
    output_size: float  # elements for each example


@dataclass
class Trace:
    uses: dict[str, list[Use]]
    example_bytes: int = 0  # of the activations of one example, its input included
    input_bytes: int = 0
    is_half: bool = False  # whether any step is in half precision, so that trials must allow more

    def only_as(self, name: str, function: Callable[..., Any], position: int) -> bool:
        """Whether a rule for `function` would see every use of this parameter."""
        uses = self.uses[name]
        return bool(uses) and all((u.function, u.position) == (function, position) for u in uses)


def trace(model: nn.Module, x: Inputs) -> Trace:
    """Run `model(x)` in its present mode, leaving its buffers as they are."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    recorder = _Recorder(model, examples=len(first_input(x)))
    with torch.no_grad(), uncompiled(), reparametrized(model, buffers), recorder:
        model(cloned(x))
    recorder.trace.input_bytes = sum(tensor[0].nbytes for tensor in input_tensors(x))
    recorder.trace.example_bytes += recorder.trace.input_bytes
    return recorder.trace


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module, examples: int) -> None:
        super().__init__()
        self._names = {id(p): name for name, p in model.named_parameters() if p.requires_grad}
        self._examples = examples
        self.trace = Trace({name: [] for name in self._names.values()})

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if outputs := _tensors(result):  # else it only asked for a shape or the like
            self.trace.is_half |= outputs[0].dtype in HALF
            fresh = sum(t.nbytes for t in outputs if t.layout == torch.strided and t._base is None)
            self.trace.example_bytes += math.ceil(fresh / self._examples)
            for position, tensor in enumerate(_tensors((args, kwargs))):
                if name := self._names.get(id(tensor)):
                    size = outputs[0].numel() / self._examples
                    self.trace.uses[name].append(Use(func, args, kwargs or {}, position, size))
        return result


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


_LARGEST_COPIED = 2**24  # bytes of frozen parameters
_DROPOUTS = {
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d),
    *(F.alpha_dropout, F.feature_alpha_dropout),
}


class without_dropout(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func in _DROPOUTS else func(*args, **(kwargs or {}))


def backbone(model: nn.Module) -> dict[str, nn.Parameter]:
    """The frozen parameters, if together they are too large to be copied for a trial."""
    frozen = {n: p for n, p in model.named_parameters() if not (p.requires_grad or is_lazy(p))}
    return frozen if sum(p.nbytes for p in frozen.values()) > _LARGEST_COPIED else {}


def scratch_copy(model: nn.Module) -> nn.Module:
    """It shares the `backbone`, and nothing else."""
    return copy.deepcopy(model, {id(p): p for p in backbone(model).values()})


@torch.no_grad()
def trial_copy(model: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    """A copy in training mode, in which no path is shut by a parameter that starts at zero."""
    model = scratch_copy(model).train()
    if dtype and any(p.dtype != dtype for p in model.parameters() if p.requires_grad):
        if backbone(model):
            raise TypeError("its frozen parameters are too large to be copied in another type")
        model.to(dtype)
    for parameter in model.parameters():
        if parameter.requires_grad and not parameter.any():
            parameter.normal_(std=0.1)
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0  # theirs is out of `without_dropout`'s sight
    return model


@torch.no_grad()
def draws_random_numbers(model: nn.Module, x: Inputs) -> bool:
    generators = torch_generators(first_input(x).device)
    before = [generator.get_state() for generator in generators]
    model(cloned(x))
    return any(not g.get_state().equal(state) for g, state in zip(generators, before, strict=True))
