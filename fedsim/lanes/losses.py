"""A loss over lanes. It may look at its whole batch, so it sees one lane at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.func import vmap

from fedsim.device_errors import raise_device_error
from fedsim.kernels import uncompiled

# (predictions, labels) -> a loss for each example
Losses = Callable[[Tensor, Tensor], Tensor]


def is_row_wise(criterion: object) -> bool:
    """Known only of torch's own losses, and of ours that say so."""
    is_torchs = type(criterion).__module__ == "torch.nn.modules.loss"
    return is_torchs or getattr(criterion, "_is_row_wise", False)


def lane_losses(losses: Losses, criterion: object, predictions: Tensor, y: Tensor) -> Tensor:
    """`[lanes, rows]`, from `[lanes, rows, ...]`. `losses` applies `criterion`."""
    if is_row_wise(criterion):
        return losses(predictions.flatten(0, 1), y.flatten(0, 1)).view(y.shape[:2])
    with uncompiled():
        try:
            return vmap(losses, randomness="different")(predictions, y)
        except RuntimeError as error:  # it branches on a value, say
            raise_device_error(error)
        return torch.stack([losses(*lane) for lane in zip(predictions, y, strict=True)])
