"""A small U-Net (Ronneberger et al., arXiv 1505.04597), which gives scores for each pixel."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsim.errors import InputError
from fedsim.models.dense import require_count, require_room, require_tensor

_LEVELS = 3


def unet(
    input_shape: Sequence[int], num_outputs: int, width: int = 16, channels: int | None = None
) -> nn.Module:
    """A U-Net of three levels, for segmentation. With `channels`, it predicts an image.

    Args:
        input_shape: (channels, height, width), the same with a depth, or (height, width).
        num_outputs: The number of classes.
        width: The channels of the first level. Each level below doubles them.
        channels: The channels of the image to predict, in place of a score for each class.
    """
    require_tensor("unet", input_shape)
    if not 2 <= len(input_shape) <= 4 or not all(input_shape):
        raise InputError(
            "model.name 'unet' takes images of shape (channels, height, width), or volumes with a "
            f"depth too, but the inputs have shape {tuple(input_shape)}."
        )
    outputs = num_outputs if channels is None else channels
    require_count("width", width)
    require_count("channels", outputs)
    require_room("model.width", (9 * 4 * width, 4 * width))
    shape = input_shape if len(input_shape) > 2 else (1, *input_shape)
    return UNet(shape[0], outputs, width, axes=len(shape) - 1)


class UNet(nn.Module):
    """Group normalisation mixes no examples, so it trains at every level of privacy."""

    def __init__(self, inputs: int, outputs: int, width: int, axes: int) -> None:
        super().__init__()
        conv = nn.Conv2d if axes == 2 else nn.Conv3d

        def block(inputs: int, outputs: int) -> nn.Sequential:
            return nn.Sequential(
                *(conv(inputs, outputs, 3, padding=1), nn.GroupNorm(1, outputs), nn.ReLU()),
                *(conv(outputs, outputs, 3, padding=1), nn.ReLU()),
            )

        widths = [width * 2**level for level in range(_LEVELS)]
        self.down = nn.ModuleList(block(*pair) for pair in pairwise([inputs, *widths]))
        self.up = nn.ModuleList(block(3 * each, each) for each in widths[-2::-1])
        self.head = conv(width, outputs, 1)
        self.pool = (nn.MaxPool2d if axes == 2 else nn.MaxPool3d)(2, ceil_mode=True)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = x[:, None] if x.ndim == 3 else x, []
        for level, block in enumerate(self.down):
            x = block(self.pool(x) if level else x)
            skips.append(x)
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, F.interpolate(x, skip.shape[2:])], dim=1))
        return self.head(x)
