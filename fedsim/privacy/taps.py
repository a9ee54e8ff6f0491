"""Rules for the layers whose weight gradient is a product of what goes in and what comes back.

A tap runs its layer with each client's weight as a constant, and keeps the input and a handle on
the output. One backward pass then gives every lane's factors.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsim.privacy import gradients
from fedsim.privacy.gradients import LaneGradients
from fedsim.privacy.patches import Window
from fedsim.tensors import widened
from fedsim.vmap import images, sequences
from fedsim.vmap.products import times
from fedsim.vmap.program import Lanes


class Tap(ABC):
    def __init__(self, weights: Tensor) -> None:
        self.weights = weights  # [clients, ...]
        self.handles: list[Tensor] = []  # for each call; its gradient is the output's
        self._inputs: list[Tensor] = []  # for each call, [lanes, rows, ...]

    @staticmethod
    def takes(*args: Any, **kwargs: Any) -> bool:
        """Whether it can stand in for a call with these arguments."""
        return True

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        """A rule: it takes the lanes, and then the torch function's arguments."""

    def lane_gradients(self, found: Sequence[Tensor | None]) -> LaneGradients | None:
        """`found` has the gradient of each handle. Calls join as rows, so cross terms count."""
        pairs = [(a, g) for a, g in zip(self._inputs, found, strict=True) if g is not None]
        if not pairs:
            return None
        outputs = [g.reshape(len(g), -1, g.shape[-1]) for _, g in pairs]
        return self._combine(_joined([a for a, _ in pairs]), widened(_joined(outputs)))

    def shaped(self, sums: Tensor) -> Tensor:
        return sums.reshape(self.weights.shape)

    def _combine(self, inputs: Tensor, outputs: Tensor) -> LaneGradients:
        return gradients.product(widened(inputs), outputs)

    def _record(self, inputs: Tensor, output: Tensor, bias: Tensor | None) -> Tensor:
        """Add the bias to `[lanes, ..., out]`.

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


class LinearTap(Tap):
    @staticmethod
    def takes(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> bool:
        return weight.ndim == 2

    def __call__(
        self, lanes: Lanes, input: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        def all_lanes(x: Tensor, bias: Tensor | None) -> Tensor:
            y = times(x.reshape(len(self.weights), -1, x.shape[-1]), self.weights.mT)
            return self._record(x.reshape(len(x), -1, x.shape[-1]), y.view(*x.shape[:-1], -1), bias)

        return lanes.stacked(all_lanes, input, bias)


class Conv2dTap(Tap):
    """A convolution is a Linear layer over the image's patches."""

    @staticmethod
    def takes(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> bool:
        is_padded_by_name = any(isinstance(value, str) for value in (*args, *kwargs.values()))
        is_grouped = weight.shape[1] != input.shape[1]
        return input.ndim == weight.ndim and not is_padded_by_name and not is_grouped

    def __call__(
        self,
        lanes: Lanes,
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

        def all_lanes(x: Tensor, bias: Tensor | None) -> Tensor:
            clients, pictures = len(self.weights), x.flatten(0, 1)
            # The patches are needed anyway. Their product is then the quicker convolution, unless
            # it must pass a gradient back through patches that overlap much.
            by_patches = not x.requires_grad or (x.is_cpu and min(window.stride) > 1)
            patches = window.patches(pictures if by_patches else pictures.detach())
            if by_patches:
                kernels = self.weights.movedim(2, -1).flatten(2)
                y = times(patches.view(clients, -1, patches.shape[3]), kernels.mT)
            else:
                by_client = x.reshape(clients, -1, *x.shape[2:])
                y = images.convolve(by_client, self.weights, None, geometry, 1).movedim(2, -1)
            y = y.reshape(*x.shape[:2], *patches.shape[1:3], -1)
            return self._record(patches.view(len(x), -1, patches.shape[3]), y, bias).movedim(-1, 2)

        return lanes.stacked(all_lanes, input, bias)

    def shaped(self, sums: Tensor) -> Tensor:
        return sums.reshape(self.weights.movedim(2, -1).shape).movedim(-1, 2)


class Conv1dTap(Conv2dTap):
    """As an image of height one."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__(weights.unsqueeze(-2))

    def __call__(
        self,
        lanes: Lanes,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        geometry = (1, _pair(stride)[1]), (0, _pair(padding)[1]), (1, _pair(dilation)[1])
        return super().__call__(lanes, input.unsqueeze(-2), weight, bias, *geometry).squeeze(-2)

    def shaped(self, sums: Tensor) -> Tensor:
        return super().shaped(sums).squeeze(-2)


def _pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


class EmbeddingTap(Tap):
    @staticmethod
    def takes(*args: Any, **kwargs: Any) -> bool:
        return kwargs.get("max_norm") is None and not kwargs.get("scale_grad_by_freq")

    def __call__(
        self, lanes: Lanes, input: Tensor, weight: Tensor, padding_idx: int | None = None, **_: Any
    ) -> Tensor:
        def all_lanes(ids: Tensor) -> Tensor:
            vectors = sequences.look_up(ids.reshape(len(self.weights), -1), self.weights)
            return self._record(
                ids.reshape(len(ids), -1).long(), vectors.view(*ids.shape, -1), None
            )

        vectors = lanes.stacked(all_lanes, input)
        return sequences.holding_padding(vectors, input, padding_idx, len(weight))

    def _combine(self, inputs: Tensor, outputs: Tensor) -> LaneGradients:
        return gradients.lookup(inputs, outputs, vocabulary=self.weights.shape[1])


TAPS: dict[Callable[..., Any], type[Tap]] = {
    F.linear: LinearTap,
    F.conv2d: Conv2dTap,
    F.conv1d: Conv1dTap,
    F.embedding: EmbeddingTap,
}
