"""Norms of gradients, also of those held as factors, and the scales that clip them.

A clip is a bound only if no norm comes out too small. So each allows for what rounding and
underflow could take from it, and one that overflows clips its vector to zero.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fedsim.tensors import silenced, widened
from fedsim.vmap.matmul import summed_outer

_BLOCK = 4096
_IN_CACHE = 2**19  # values. On a CPU, a larger copy takes as long as its product
_EPS_64 = torch.finfo(torch.float64).eps


def squared_norms(rows: Tensor) -> Tensor:
    """Of each `rows[i]`. In blocks, since over millions of floats torch's norm comes out low."""
    rows = widened(rows.reshape(len(rows), -1))
    whole = rows.shape[1] // _BLOCK * _BLOCK
    squares = torch.linalg.vector_norm(rows[:, whole:], dim=1).square_()
    if whole:
        blocks = rows[:, :whole].unflatten(1, (-1, _BLOCK))
        squares += torch.linalg.vector_norm(blocks, dim=2).square_().sum(dim=1)
    return squares.add_(rows.shape[1] * _tiny(squares))


def joint_norm(tensors: Iterable[Tensor]) -> Tensor:
    """Of all of them, as one vector."""
    return torch.cat([squared_norms(tensor[None]) for tensor in tensors]).sum().sqrt()


def product_squared_norms(inputs: Tensor, gradients: Tensor) -> Tensor:
    """`|G^T A|^2` for each of `[N, rows, in]` and `[N, rows, out]`."""
    rows, tiny = inputs.shape[1], _tiny(inputs)
    if rows == 1:
        return (squared_norms(inputs) * squared_norms(gradients)).add_(tiny)
    grams = _gram(gradients), _gram(inputs)
    # A factor whose squares underflow may be beside one that is huge. Raising each diagonal by
    # the most that the whole matrix can have lost keeps their product a bound.
    for gram, factor in zip(grams, (gradients, inputs), strict=True):
        gram.diagonal(dim1=1, dim2=2).add_(rows * factor.shape[2] * tiny)
    terms = grams[0].mul_(grams[1])
    lengths = terms.diagonal(dim1=1, dim2=2).sqrt().sum(1)
    width = inputs.shape[2] + gradients.shape[2]
    allowance = rounding_allowance(lengths) + width * _EPS_64 * lengths.square()
    return terms.sum(dim=(1, 2)).add_(rows**2 * tiny) + allowance


def _gram(factor: Tensor) -> Tensor:
    """In float64, since float32's error would grow with the width, past any small allowance."""
    source = factor.cpu() if factor.is_mps else factor
    pieces = source.chunk(1 + source.numel() // _IN_CACHE if source.is_cpu else 1)
    grams = [wide @ wide.mT for wide in map(Tensor.double, pieces)]
    return torch.cat(grams).to(factor.dtype).to(factor.device)


def rounding_allowance(total_length: Tensor) -> Tensor:
    """Terms that nearly cancel leave a sum that is mostly rounding. Err towards clipping more."""
    return 4 * torch.finfo(total_length.dtype).eps * total_length.square()


def clip_scales(norms: Tensor, clip: float) -> Tensor:
    """What brings each norm within `clip`. Zero where that is not finite, or too small to hold."""
    scales = torch.where(norms <= clip, 1, clip / norms)
    return scales.where(scales >= _tiny(scales), 0)


def finite(tensor: Tensor) -> Tensor:
    """A scale of zero does not silence a NaN, so they are taken out before any sum."""
    return tensor.nan_to_num(0, 0, 0)


def _tiny(like: Tensor) -> float:
    """The most that a square can lose to underflow."""
    return torch.finfo(like.dtype).tiny


class GradientStack(Protocol):
    """A parameter's gradient in each copy, in the cheapest form that gives its norm and sum.

    Copies run client by client: `scales` is `[clients, copies per client]`, and a sum is one per
    client. A copy with a value that is not finite has a scale of zero.
    """

    def squared_norms(self) -> Tensor:
        """`[copies]`."""

    def weighted_sums(self, scales: Tensor) -> Tensor:
        """`[clients, ...]`, with as many values for each client as the parameter has."""


@dataclass(frozen=True)
class Dense:
    values: Tensor  # [copies, ...]

    def squared_norms(self) -> Tensor:
        return squared_norms(self.values)

    def weighted_sums(self, scales: Tensor) -> Tensor:
        return scales[:, None] @ silenced(self.values, scales).reshape(*scales.shape, -1)


@dataclass(frozen=True)
class Product:
    """`G^T A`, never formed (Bu et al., arXiv 2210.00038)."""

    inputs: Tensor  # A, [copies, rows, in]
    gradients: Tensor  # G, [copies, rows, out]

    def squared_norms(self) -> Tensor:
        return product_squared_norms(self.inputs, self.gradients)

    def weighted_sums(self, scales: Tensor) -> Tensor:
        factors = self.gradients * scales.view(-1, 1, 1), self.inputs
        return summed_outer(
            *(silenced(t, scales).reshape(len(scales), -1, t.shape[2]) for t in factors)
        )


def product(inputs: Tensor, gradients: Tensor) -> GradientStack:
    """With many rows, as in an early convolution, forming the gradient is the cheaper way."""
    rows, width, height = inputs.shape[1], inputs.shape[2], gradients.shape[2]
    if rows == 1 or 2 * rows * (width + height) < width * height:
        return Product(inputs, gradients)
    return Dense(gradients.mT @ inputs)


@dataclass(frozen=True)
class Lookup:
    """An embedding's: a product whose A has one-hot rows. Its size ignores the vocabulary."""

    ids: Tensor  # [copies, rows]
    gradients: Tensor  # [copies, rows, width]; of a repeated token, all but one row are zero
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
    """A copy's rows for one token are added up first. They may be huge and cancel, and in a sum
    over copies they would round the other copies' away.
    """
    ordered = ids.sort(dim=1).values
    places = torch.searchsorted(ordered, ids.contiguous())[..., None].expand_as(gradients)
    merged = gradients.new_zeros(gradients.shape).scatter_add_(1, places, gradients)
    return Lookup(ordered, merged, vocabulary)
