"""Making a model's behaviour repeatable and visible, so that it can be tested on a few rows."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from fedsim.inputs import Inputs, cloned, first_input
from fedsim.randomness import torch_generators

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
def probe_copy(model: nn.Module, dtype: torch.dtype | None) -> nn.Module:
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
