"""The rule for `F.linear`, whose weight gradient is never written out.

That gradient is `G^T A`, where A holds the layer's inputs and G the gradients of its outputs. The
backward pass hands the two factors to the weight, which steps with them as suits its storage.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fedsim.clients.batched.dense import DenseParameter, Factors
from fedsim.clients.engine import Change
from fedsim.vmap.products import times
from fedsim.vmap.program import Lanes


class LinearWeight(ABC):
    """The `[out, in]` weight W of each client. Arguments cover the k clients still training."""

    calls: tuple[Factors, ...] = ()  # that this step's backward pass has been through

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor:
        """`x W^T`, from `[k, rows, in]` to a new `[k, rows, out]`."""

    @abstractmethod
    def backward(self, gradient: Tensor) -> Tensor:
        """`gradient W`, from `[k, rows, out]` to `[k, rows, in]`."""

    @abstractmethod
    def step(self, gradient: Factors) -> None: ...

    @abstractmethod
    def finish(self) -> Change: ...

    def take_gradient(self) -> Factors | None:
        calls, self.calls = self.calls, ()
        if len(calls) > 1:  # a layer called twice has, in effect, seen more rows
            return Factors(*(torch.cat(parts, dim=1) for parts in zip(*calls, strict=True)))
        return calls[0] if calls else None


class DenseWeight(DenseParameter, LinearWeight):
    def forward(self, x: Tensor) -> Tensor:
        return times(x, self.values[: len(x)].mT).detach()  # as in LowRankWeight

    def backward(self, gradient: Tensor) -> Tensor:
        return times(gradient, self.values[: len(gradient)])


def linear(
    weights: Mapping[int, LinearWeight],
    anchor: Tensor,
    lanes: Lanes,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    """`weights` go by the `id` of the model's own parameter.

    `anchor` is any leaf that requires a gradient. Asking for that gradient makes autograd visit
    every layer, even a first one, whose input needs none.
    """
    if id(weight) not in weights:
        return NotImplemented

    def all_lanes(x: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.reshape(len(x), -1, x.shape[-1])
        y = _Product.apply(rows, bias, anchor, weights[id(weight)])
        return y if x.ndim == 3 else y.view(*x.shape[:-1], -1)

    return lanes.stacked(all_lanes, input, bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, anchor: Tensor, weight: LinearWeight
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight
        y = weight.forward(x)
        return y if bias is None else y.add_(bias[:, None])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x,), gradient = ctx.saved_tensors, gradients[0].contiguous()
        ctx.weight.calls += (Factors(x.detach(), gradient),)
        for_x, for_bias = ctx.needs_input_grad[:2]
        return (
            ctx.weight.backward(gradient) if for_x else None,
            gradient.sum(dim=1) if for_bias else None,
            None,
            None,
        )
