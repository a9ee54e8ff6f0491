"""Norms of gradients, also of those held as factors, and the scales that clip them.

A clip is a bound only if no norm comes out too small. So each allows for what rounding and
underflow could take from it, and one that overflows clips its vector to zero.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedsim.tensors import widened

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
