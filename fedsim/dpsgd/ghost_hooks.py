"""Ghost clipping's hooks, for the layers whose weight gradient is a product of two factors.

A hook runs its layer with each client's weight as a constant, and keeps the input and a handle on
the output. One backward pass then gives every copy's factors.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsim.dpsgd.norms import GradientStack, lookup, product
from fedsim.tensors import widened
from fedsim.vmap.matmul import matmul
from fedsim.vmap.program import Copies
from fedsim.vmap.rules import convolve, holding_padding, look_up

Pair = tuple[int, int]


class Hook(ABC):
    def __init__(self, weights: Tensor) -> None:
        self.weights = weights  # [clients, ...]
        self.handles: list[Tensor] = []  # for each call; its gradient is the output's
        self._inputs: list[Tensor] = []  # for each call, [copies, rows, ...]

    @staticmethod
    def takes(*args: Any, **kwargs: Any) -> bool:
        """Whether it can replace a call with these arguments."""
        return True

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        """A rule: it takes the copies, and then the torch function's arguments."""

    def gradients(self, found: Sequence[Tensor | None]) -> GradientStack | None:
        """`found` has the gradient of each handle. Calls join as rows, so cross terms count."""
        pairs = [(a, g) for a, g in zip(self._inputs, found, strict=True) if g is not None]
        if not pairs:
            return None
        outputs = [g.reshape(len(g), -1, g.shape[-1]) for _, g in pairs]
        return self._combine(_joined([a for a, _ in pairs]), widened(_joined(outputs)))

    def shaped(self, sums: Tensor) -> Tensor:
        return sums.reshape(self.weights.shape)

    def _combine(self, inputs: Tensor, outputs: Tensor) -> GradientStack:
        return product(widened(inputs), outputs)

    def _record(self, inputs: Tensor, output: Tensor, bias: Tensor | None) -> Tensor:
        """Add the bias to `[copies, ..., out]`.

        The bias, spread to the output's shape, is the handle. The output itself would not do,
        since the model may overwrite it.
        """
        if bias is None:
            bias = output.new_zeros(len(output), 1)
        spread = bias.view(len(bias), *[1] * (output.ndim - 2), -1).expand_as(output)
        self._inputs.append(inputs.detach())
        self.handles.append(spread if spread.requires_grad else spread.detach().requires_grad_())
        return output + self.handles[-1]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class LinearHook(Hook):
    @staticmethod
    def takes(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> bool:
        return weight.ndim == 2

    def __call__(
        self, copies: Copies, input: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        def all_copies(x: Tensor, bias: Tensor | None) -> Tensor:
            y = matmul(x.reshape(len(self.weights), -1, x.shape[-1]), self.weights.mT)
            return self._record(x.reshape(len(x), -1, x.shape[-1]), y.view(*x.shape[:-1], -1), bias)

        return copies.stacked(all_copies, input, bias)


class Conv2dHook(Hook):
    """A convolution is a Linear layer over the image's patches."""

    @staticmethod
    def takes(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> bool:
        is_padded_by_name = any(isinstance(value, str) for value in (*args, *kwargs.values()))
        is_grouped = weight.shape[1] != input.shape[1]
        return input.ndim == weight.ndim and not is_padded_by_name and not is_grouped

    def __call__(
        self,
        copies: Copies,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        geometry = _pair(stride), _pair(padding), _pair(dilation)
        window = Window(_pair(self.weights.shape[3:]), *geometry)

        def all_copies(x: Tensor, bias: Tensor | None) -> Tensor:
            clients, pictures = len(self.weights), x.flatten(0, 1)
            # The patches are needed anyway. Their product is then the quicker convolution, unless
            # it must pass a gradient back through patches that overlap much.
            by_patches = not x.requires_grad or (x.is_cpu and min(window.stride) > 1)
            patches = window.patches(pictures if by_patches else pictures.detach())
            if by_patches:
                kernels = self.weights.movedim(2, -1).flatten(2)
                y = matmul(patches.view(clients, -1, patches.shape[3]), kernels.mT)
            else:
                by_client = x.reshape(clients, -1, *x.shape[2:])
                y = convolve(by_client, self.weights, None, geometry, 1).movedim(2, -1)
            y = y.reshape(*x.shape[:2], *patches.shape[1:3], -1)
            return self._record(patches.view(len(x), -1, patches.shape[3]), y, bias).movedim(-1, 2)

        return copies.stacked(all_copies, input, bias)

    def shaped(self, sums: Tensor) -> Tensor:
        return sums.reshape(self.weights.movedim(2, -1).shape).movedim(-1, 2)


class Conv1dHook(Conv2dHook):
    """As an image of height one."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__(weights.unsqueeze(-2))

    def __call__(
        self,
        copies: Copies,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        geometry = (1, _pair(stride)[1]), (0, _pair(padding)[1]), (1, _pair(dilation)[1])
        return super().__call__(copies, input.unsqueeze(-2), weight, bias, *geometry).squeeze(-2)

    def shaped(self, sums: Tensor) -> Tensor:
        return super().shaped(sums).squeeze(-2)


def _pair(value: int | Sequence[int]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


class EmbeddingHook(Hook):
    @staticmethod
    def takes(*args: Any, **kwargs: Any) -> bool:
        return kwargs.get("max_norm") is None and not kwargs.get("scale_grad_by_freq")

    def __call__(
        self,
        copies: Copies,
        input: Tensor,
        weight: Tensor,
        padding_idx: int | None = None,
        **_: Any,
    ) -> Tensor:
        def all_copies(ids: Tensor) -> Tensor:
            vectors = look_up(ids.reshape(len(self.weights), -1), self.weights)
            return self._record(
                ids.reshape(len(ids), -1).long(), vectors.view(*ids.shape, -1), None
            )

        vectors = copies.stacked(all_copies, input)
        return holding_padding(vectors, input, padding_idx, len(weight))

    def _combine(self, inputs: Tensor, outputs: Tensor) -> GradientStack:
        return lookup(inputs, outputs, vocabulary=self.weights.shape[1])


HOOKS: dict[Callable[..., Any], type[Hook]] = {
    F.linear: LinearHook,
    F.conv2d: Conv2dHook,
    F.conv1d: Conv1dHook,
    F.embedding: EmbeddingHook,
}


@dataclass(frozen=True)
class Window:
    """Cuts an image into patches, the rows of a matrix, with a way back for their gradient."""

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
        for row, column in itertools.product(*map(range, window.kernel)):
            places[..., row, column].add_(by_offset[:, :, :, row, column])
        (rows, columns), (_, height, width, _) = window.padding, ctx.shape
        return total[:, rows : height - rows, columns : width - columns].movedim(-1, 1), None
