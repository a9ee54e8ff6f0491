"""What one forward pass reveals about a model: how it uses its parameters, and how much memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fedsim.inputs import Inputs, cloned, first_input, input_tensors
from fedsim.kernels import uncompiled
from fedsim.vmap.swapping import swapped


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

    def only_as(self, name: str, function: Callable[..., Any], position: int) -> bool:
        """Whether a rule for `function` would see every use of this parameter."""
        uses = self.uses[name]
        return bool(uses) and all((u.function, u.position) == (function, position) for u in uses)


def trace(model: nn.Module, x: Inputs) -> Trace:
    """Run `model(x)` in its present mode, leaving its buffers as they are."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    recorder = _Recorder(model, examples=len(first_input(x)))
    with torch.no_grad(), uncompiled(), swapped(model, buffers), recorder:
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
            fresh = sum(t.nbytes for t in outputs if t.layout == torch.strided and t._base is None)
            self.trace.example_bytes += math.ceil(fresh / self._examples)
            for position, tensor in enumerate(_tensors((args, kwargs))):
                if name := self._names.get(id(tensor)):
                    size = outputs[0].numel() / self._examples
                    self.trace.uses[name].append(Use(func, args, kwargs or {}, position, size))
        return result


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
