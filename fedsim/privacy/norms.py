"""Norms of gradients that are held as factors, and the scales that clip them."""

import torch
from torch import Tensor


def product_squared_norms(inputs: Tensor, gradients: Tensor) -> Tensor:
    """`|G^T A|^2` for each of `[N, rows, in]` and `[N, rows, out]`, never too small."""
    if inputs.shape[1] == 1:
        lengths = (torch.linalg.vector_norm(t, dim=(1, 2)) for t in (inputs, gradients))
        return (next(lengths) * next(lengths)).square()
    return gram_squared_norms(inputs @ inputs.mT, gradients)


def gram_squared_norms(input_gram: Tensor, gradients: Tensor) -> Tensor:
    """The same, from `A A^T`."""
    terms = (gradients @ gradients.mT).mul_(input_gram)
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
