"""A parameter's gradient in each lane, in the cheapest form that gives its norm and clipped sum.

Lanes run client by client: `scales` is `[clients, lanes per client]`, and a sum is one per client.
A lane with a value that is not finite has a scale of zero.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fedsim.privacy.norms import product_squared_norms, squared_norms
from fedsim.tensors import silenced
from fedsim.vmap.products import summed_outer


class LaneGradients(Protocol):
    def squared_norms(self) -> Tensor:
        """`[lanes]`."""

    def weighted_sums(self, scales: Tensor) -> Tensor:
        """`[clients, ...]`, with as many values for each client as the parameter has."""


@dataclass(frozen=True)
class Dense:
    values: Tensor  # [lanes, ...]

    def squared_norms(self) -> Tensor:
        return squared_norms(self.values)

    def weighted_sums(self, scales: Tensor) -> Tensor:
        return scales[:, None] @ silenced(self.values, scales).reshape(*scales.shape, -1)


@dataclass(frozen=True)
class Product:
    """`G^T A`, never formed (Bu et al., arXiv 2210.00038)."""

    inputs: Tensor  # A, [lanes, rows, in]
    gradients: Tensor  # G, [lanes, rows, out]

    def squared_norms(self) -> Tensor:
        return product_squared_norms(self.inputs, self.gradients)

    def weighted_sums(self, scales: Tensor) -> Tensor:
        factors = self.gradients * scales.view(-1, 1, 1), self.inputs
        return summed_outer(
            *(silenced(t, scales).reshape(len(scales), -1, t.shape[2]) for t in factors)
        )


def product(inputs: Tensor, gradients: Tensor) -> LaneGradients:
    """With many rows, as in an early convolution, forming the gradient is the cheaper way."""
    rows, width, height = inputs.shape[1], inputs.shape[2], gradients.shape[2]
    if rows == 1 or 2 * rows * (width + height) < width * height:
        return Product(inputs, gradients)
    return Dense(gradients.mT @ inputs)


@dataclass(frozen=True)
class Lookup:
    """An embedding's: a product whose A has one-hot rows. Its size ignores the vocabulary."""

    ids: Tensor  # [lanes, rows]
    gradients: Tensor  # [lanes, rows, width]; of a repeated token, all but one row are zero
    vocabulary: int

    def squared_norms(self) -> Tensor:
        return squared_norms(self.gradients)

    def weighted_sums(self, scales: Tensor) -> Tensor:
        clients, width = len(scales), self.gradients.shape[2]
        scaled = silenced(self.gradients, scales) * scales.view(-1, 1, 1)
        scaled = scaled.reshape(clients, -1, width)
        places = self.ids.reshape(clients, -1, 1).expand_as(scaled)
        return scaled.new_zeros(clients, self.vocabulary, width).scatter_add_(1, places, scaled)


def lookup(ids: Tensor, gradients: Tensor, vocabulary: int) -> Lookup:
    """A lane's rows for one token are added up first. They may be huge and cancel, and in a sum
    over lanes they would round the other lanes' away.
    """
    ordered = ids.sort(dim=1).values
    places = torch.searchsorted(ordered, ids.contiguous())[..., None].expand_as(gradients)
    merged = gradients.new_zeros(gradients.shape).scatter_add_(1, places, gradients)
    return Lookup(ordered, merged, vocabulary)
