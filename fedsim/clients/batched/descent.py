"""One optimiser step for a chunk: the clipping that spans all parameters, then each one's own."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fedsim.clients.batched.dense import Factors, Gradient, written_out
from fedsim.clients.task import Recipe

_TORCH_GUARD = 1e-6  # what `clip_grad_norm_` adds to the norm


def descend(gradients: Mapping[Any, Gradient], recipe: Recipe) -> None:
    """`gradients` go by the store of their parameter."""
    for max_norm, norm_type in recipe.clippings:
        gradients = _clipped(gradients, max_norm, norm_type, _TORCH_GUARD)
    limit = getattr(recipe.optimizer, "max_norm_clip", math.inf)
    if limit == math.inf:
        for store, gradient in gradients.items():
            store.step(gradient)
    else:  # such an optimiser has dense stores only
        completed = {store: store.completed(gradient) for store, gradient in gradients.items()}
        for store, gradient in _clipped(completed, limit, 2.0, 0.0).items():
            store.apply(gradient)


def _clipped(
    gradients: Mapping[Any, Gradient], max_norm: float, norm_type: float, guard: float
) -> dict[Any, Gradient]:
    parts = torch.stack([_norms(gradient, norm_type) for gradient in gradients.values()])
    scales = (max_norm / (torch.linalg.vector_norm(parts, norm_type, dim=0) + guard)).clamp(max=1)
    return {store: _scaled(gradient, scales) for store, gradient in gradients.items()}


def _norms(gradient: Gradient, norm_type: float) -> Tensor:
    if isinstance(gradient, Factors) and norm_type == 2:
        rows, (width, height) = gradient.inputs.shape[1], (t.shape[2] for t in gradient)
        if rows * (width + height) < width * height:
            grams = [factor @ factor.mT for factor in gradient]
            return (grams[0] * grams[1]).sum(dim=(1, 2)).clamp(min=0).sqrt()
    values = written_out(gradient)
    return torch.linalg.vector_norm(values.reshape(len(values), -1), norm_type, dim=1)


def _scaled(gradient: Gradient, scales: Tensor) -> Gradient:
    if isinstance(gradient, Factors):
        return Factors(gradient.inputs, gradient.gradients * scales[:, None, None])
    return gradient * scales.view(-1, *[1] * (gradient.ndim - 1))
