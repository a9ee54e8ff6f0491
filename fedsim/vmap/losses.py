"""A loss over lanes. It may look at its whole batch, so it sees one lane at a time."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import vmap

from fedsim.device_errors import raise_device_error
from fedsim.kernels import uncompiled
from fedsim.tensors import sent

# (predictions, labels) -> a loss for each example
Losses = Callable[[Tensor, Tensor], Tensor]


def is_row_wise(criterion: object) -> bool:
    """Known only of torch's own losses, and of ours that say so."""
    is_torchs = type(criterion).__module__ == "torch.nn.modules.loss"
    return is_torchs or getattr(criterion, "_is_row_wise", False)


def lane_losses(
    losses: Losses, criterion: object, predictions: Tensor, y: Tensor, sizes: np.ndarray
) -> Tensor:
    """`[lanes, rows]`, from `[lanes, rows, ...]`. `losses` applies `criterion`.

    Rows past a lane's size are padding. Other lanes decide how many, so the loss does not see them.
    """
    if is_row_wise(criterion):
        return losses(predictions.flatten(0, 1), y.flatten(0, 1)).view(y.shape[:2])
    sizes, width = sizes.clip(1), y.shape[1]
    if (sizes == width).all():
        return _each_lane(losses, predictions, y)
    order, parts = np.argsort(sizes, kind="stable"), []
    distinct, counts = (each.tolist() for each in np.unique(sizes, return_counts=True))
    for size, lanes in zip(distinct, sent(order, y.device).split(counts), strict=True):
        own = _each_lane(losses, predictions[lanes, :size], y[lanes, :size])
        parts.append(F.pad(own, (0, width - size)))
    return torch.cat(parts)[sent(np.argsort(order), y.device)]


def _each_lane(losses: Losses, predictions: Tensor, y: Tensor) -> Tensor:
    with uncompiled():
        try:
            return vmap(losses, randomness="different")(predictions, y)
        except RuntimeError as error:  # it branches on a value, say
            raise_device_error(error)
        return torch.stack([losses(*lane) for lane in zip(predictions, y, strict=True)])
