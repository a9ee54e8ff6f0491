"""What a model is given: one tensor or a dict of them, with the examples along the first axis."""

from collections.abc import Callable

import torch
from torch import Tensor

Inputs = Tensor | dict[str, Tensor]


def each_input(function: Callable[[Tensor], Tensor], x: Inputs) -> Inputs:
    return function(x) if isinstance(x, Tensor) else {key: function(t) for key, t in x.items()}


def input_tensors(x: Inputs) -> list[Tensor]:
    return [x] if isinstance(x, Tensor) else list(x.values())


def first_input(x: Inputs) -> Tensor:
    """For the number of examples, and the device."""
    return input_tensors(x)[0]


def cloned(x: Inputs) -> Inputs:
    """A model may write to its input."""
    return each_input(Tensor.clone, x)


def made_up(like: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Random values in `like`'s form, for a trial that no real row may sway."""
    values = torch.rand(like.shape, device=like.device, generator=generator)
    return (values if like.is_floating_point() else values > 0.25).to(like.dtype)


def pick(x: Inputs, rows: Tensor) -> Inputs:
    """`x[rows]`, for `rows` of any shape, by the quicker `index_select`."""
    return each_input(lambda t: t.index_select(0, rows.flatten()).unflatten(0, rows.shape), x)


def floats_as(dtype: torch.dtype, x: Inputs) -> Inputs:
    return each_input(lambda t: t.to(dtype) if t.is_floating_point() else t, x)
