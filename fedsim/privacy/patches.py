"""An image's patches as the rows of a matrix, and the way back for their gradient."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair

    def patches(self, x: Tensor) -> Tensor:
        """`[N, C, H, W]` as `[N, H', W', kernel height * kernel width * C]`."""
        return _Patches.apply(x, self)

    def padded(self, x: Tensor) -> Tensor:
        """Channels last."""
        rows, columns = self.padding
        x = x.movedim(1, -1)
        return F.pad(x, (0, 0, columns, columns, rows, rows)) if any(self.padding) else x

    def slide(self, x: Tensor, axis: int, dim: int) -> Tensor:
        """A view in which `dim` counts the window's places, and a new last one runs through it."""
        size, gap = self.kernel[axis], self.dilation[axis]
        return x.unfold(dim, gap * (size - 1) + 1, self.stride[axis])[..., ::gap]


class _Patches(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: Window) -> Tensor:
        padded = window.padded(x)
        ctx.window, ctx.shape = window, padded.shape
        strips = window.slide(padded, 1, dim=2).permute(0, 2, 1, 4, 3)  # [N, W', H, kernel, C]
        if x.shape[1] < 8:  # A copy is slow if its runs are short. In two steps, most are long.
            strips = strips.contiguous()
        return window.slide(strips, 0, dim=2).permute(0, 2, 1, 5, 3, 4).flatten(3).contiguous()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        window, total = ctx.window, gradients[0].new_zeros(ctx.shape)
        places = window.slide(window.slide(total, 0, dim=1), 1, dim=2)  # [N, H', W', C, *kernel]
        by_offset = gradients[0].unflatten(3, (*window.kernel, -1))
        for row, column in product(*map(range, window.kernel)):
            places[..., row, column].add_(by_offset[:, :, :, row, column])
        (rows, columns), (_, height, width, _) = window.padding, ctx.shape
        return total[:, rows : height - rows, columns : width - columns].movedim(-1, 1), None
