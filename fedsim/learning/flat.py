"""Many tensors as one flat tensor, and back."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    """A copy of `tensors`, end to end."""
    pieces = [tensor.detach().reshape(-1) for tensor in tensors]
    return torch.cat(pieces) if pieces else torch.empty(0)


def unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of `flat` with the shapes of `like`."""
    sizes = [tensor.numel() for tensor in like]
    if flat.shape != (sum(sizes),):
        raise ValueError(
            f"Expected a flat tensor of {sum(sizes)} values, not shape {tuple(flat.shape)}."
        )
    pieces = flat.split(sizes) if sizes else ()
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, like, strict=True)]


@torch.no_grad()
def copy_into(tensors: Sequence[Tensor], flat: Tensor) -> None:
    for tensor, piece in zip(tensors, unflatten(flat, tensors), strict=True):
        tensor.copy_(piece)
