"""Canary gradients, in a matrix of weights that is added to the model with a cell for each canary.

It is trained, clipped, noised and sent with the other parameters, but changes no prediction. A real
row has no gradient in it. A canary's gradient is its push, in its own cell, and zero elsewhere.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsim.data.federation import ClientData
from fedsim.errors import InputError
from fedsim.inputs import Inputs
from fedsim.learning.batches import Criterion, example_losses
from fedsim.learning.state import trainable

_WIDTH = 64
_WEIGHTS, _INPUT, _LINE, _COLUMN = "canary_weights", "canary_input", "canary_line", "canary_column"


def marked(x: Inputs, cells: Tensor, pushes: Tensor, canaries: int) -> Inputs:
    """The inputs of a model with that matrix. A real row's cell is -1."""
    lines = cells[:, None] // _WIDTH == torch.arange(canaries // _WIDTH, device=cells.device)
    columns = F.one_hot(cells % _WIDTH, _WIDTH) * pushes[:, None]
    marks = {_LINE: lines.to(pushes.dtype), _COLUMN: columns}
    return ({_INPUT: x} if isinstance(x, Tensor) else x) | marks


def on_own_inputs(change: Callable[..., Inputs], x: Any, *arguments: Any) -> Inputs:
    """Apply `change` to marked inputs, and leave the marks."""
    changed = change(_unmarked(x), *arguments)
    return x | ({_INPUT: changed} if isinstance(changed, Tensor) else changed)


def add_canary_weights(model: nn.Module, canaries: int, descent: Tensor) -> nn.Module:
    """In place and not by wrapping, so that settings still find layers by their names."""
    own: Any = type(model)

    def forward(self: nn.Module, x: dict[str, Tensor]) -> Tensor:
        output = own.forward(self, _unmarked(x))
        cell = (F.linear(x[_COLUMN], getattr(self, _WEIGHTS)) * x[_LINE]).sum(dim=1)
        shape = (-1, *[1] * descent.ndim)
        fitted = descent.to(output.dtype)
        if fitted.shape != output.shape[1:]:  # a batch of texts is as long as its longest
            fitted = F.pad(fitted, (0, 0, 0, output.shape[1] - len(fitted)))
        # Its value is zero, so a canary's gradient is the same whatever the model has learnt.
        steered = (cell - cell.detach()).view(shape) * fitted
        return torch.where(x[_LINE].sum(dim=1).view(shape) > 0, steered, output)

    like = next(iter(trainable(model).values()))
    model.register_parameter(_WEIGHTS, nn.Parameter(like.new_zeros(canaries // _WIDTH, _WIDTH)))
    model.__class__ = type(own.__name__, (own,), {"forward": forward})
    return model


def descent_of(model: nn.Module, criterion: Criterion, data: ClientData) -> Tensor:
    """The change to an output of zeros that lowers the first row's loss at a rate of 1."""
    x, y = data.sample(1)
    with torch.no_grad():
        output = torch.zeros_like(model.eval()(x))
    loss = example_losses(criterion, output.requires_grad_(), y).sum()
    (gradient,) = torch.autograd.grad(loss, output)
    descent = -gradient[0] / gradient.square().sum()
    if not descent.isfinite().all():
        raise InputError(
            "model.loss: for the first training row and an output of zeros it has no slope, and a "
            "canary needs one. Audit with another loss, or another seed."
        )
    return descent


def canary_places(model: nn.Module) -> Tensor:
    """`[matrices, cells]` in the flat parameters. A mixture has a matrix in each component."""
    places, first = [], 0
    for name, parameter in trainable(model).items():
        if name.endswith(_WEIGHTS):
            places.append(torch.arange(first, first + parameter.numel()))
        first += parameter.numel()
    return torch.stack(places)


def _unmarked(x: dict[str, Tensor]) -> Inputs:
    return x[_INPUT] if _INPUT in x else {k: v for k, v in x.items() if k not in (_LINE, _COLUMN)}
