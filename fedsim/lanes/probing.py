"""Making a model's behaviour repeatable and visible, so that it can be tested on a few rows."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from fedsim.inputs import Inputs, cloned, first_input
from fedsim.randomness import torch_generators

_DROPOUTS = {
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d),
    *(F.alpha_dropout, F.feature_alpha_dropout),
}


class without_dropout(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func in _DROPOUTS else func(*args, **(kwargs or {}))


@torch.no_grad()
def probe_copy(model: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    """A copy in training mode, in which no path is shut by a parameter that starts at zero."""
    model = copy.deepcopy(model).to(dtype=dtype).train()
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
