"""Norms of gradients that are held as factors, and the scales that clip them."""

from collections.abc import Iterable

import torch
from torch import Tensor

_BLOCK = 4096


def squared_norms(rows: Tensor) -> Tensor:
    """Of each `rows[i]`. In blocks, since over millions of floats torch's norm comes out low."""
    rows = rows.reshape(len(rows), -1)
    whole = rows.shape[1] // _BLOCK * _BLOCK
    squares = torch.linalg.vector_norm(rows[:, whole:], dim=1).square_()
    if whole:
        blocks = rows[:, :whole].unflatten(1, (-1, _BLOCK))
        squares += torch.linalg.vector_norm(blocks, dim=2).square_().sum(dim=1)
    return squares


def joint_norm(tensors: Iterable[Tensor]) -> Tensor:
    """Of all of them, as one vector."""
    return torch.cat([squared_norms(tensor[None]) for tensor in tensors]).sum().sqrt()


def product_squared_norms(inputs: Tensor, gradients: Tensor) -> Tensor:
    """`|G^T A|^2` for each of `[N, rows, in]` and `[N, rows, out]`, never too small."""
    if inputs.shape[1] == 1:
        return squared_norms(inputs) * squared_norms(gradients)
    terms = (gradients @ gradients.mT).mul_(inputs @ inputs.mT)
    return terms.sum(dim=(1, 2)) + rounding_allowance(terms.diagonal(dim1=1, dim2=2).sqrt().sum(1))


def rounding_allowance(total_length: Tensor) -> Tensor:
    """Terms that nearly cancel leave a sum that is mostly rounding. Err towards clipping more."""
    return 4 * torch.finfo(total_length.dtype).eps * total_length.square()


def clip_scales(norms: Tensor, clip: float) -> Tensor:
    """What brings each norm within `clip`. Zero where the norm is not finite."""
    return torch.where(norms <= clip, 1, clip / norms).nan_to_num_(0)


def finite(tensor: Tensor) -> Tensor:
    """A scale of zero does not silence a NaN, so they are taken out before any sum."""
    return tensor.nan_to_num(0, 0, 0)
