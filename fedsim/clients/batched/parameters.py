"""A parameter with a full copy for each client, and the rule for `F.linear`.

A Linear weight's gradient is `G^T A`, where A holds the layer's inputs and G the gradients of its
outputs. It is not written out: the backward pass hands the two factors to the weight, which steps
with them as suits its storage.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedsim.clients.engine import Change, DenseChange
from fedsim.clients.task import Recipe, Task
from fedsim.learning.optimizers import OptimizerConfig, SGDConfig, step_of
from fedsim.learning.state import Weights
from fedsim.vmap.matmul import matmul
from fedsim.vmap.program import Copies


class Factors(NamedTuple):
    """The gradient `G^T A` of a Linear weight, not written out."""

    inputs: Tensor  # A, [k, rows, in]
    gradients: Tensor  # G, [k, rows, out]


Gradient = Tensor | Factors  # for the k clients that are still training


def written_out(gradient: Gradient) -> Tensor:
    if isinstance(gradient, Factors):
        return torch.bmm(gradient.gradients.mT, gradient.inputs)
    return gradient


def stacked_starts(model: nn.Module, task: Task, chunk: Sequence[int]) -> Weights:
    """Views, `[clients, ...]`."""
    shared = task.start.named(model)
    return {n: t.expand(len(chunk), *t.shape) for n, t in shared.items()} | task.own.among(chunk)


class DenseParameter:
    """Clients are sorted longest first, so those still training are always the first few."""

    def __init__(
        self, starts: Tensor, correction: Tensor | None, recipe: Recipe, optimizer: OptimizerConfig
    ) -> None:
        self._start, self._correction = starts, correction
        self._mu, self._decay = recipe.proximal_mu, recipe.decay
        self._optimizer, self._settings = optimizer, optimizer.defaults
        self._state: dict[str, Any] = {}
        self.values = self._start.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def copies(recipe: Recipe) -> int:
        """Held for each client: values, a gradient, scratch, and the optimiser's state."""
        sgd = recipe.optimizer
        return 3 + (bool(sgd.momentum) if isinstance(sgd, SGDConfig) else 2)

    def step(self, gradient: Gradient) -> None:
        sgd = self._optimizer
        if not (isinstance(gradient, Factors) and isinstance(sgd, SGDConfig) and not sgd.momentum):
            self.apply(self.completed(gradient))
            return
        inputs, gradients = gradient
        values = self.values[: len(inputs)]
        kept = 1 - sgd.lr * (sgd.weight_decay + self._mu + self._decay)
        values.baddbmm_(gradients.mT, inputs, beta=kept, alpha=-sgd.lr)
        if self._mu:
            values.add_(self._start[: len(values)], alpha=sgd.lr * self._mu)
        if self._correction is not None:
            values.sub_(self._correction[: len(values)], alpha=sgd.lr)

    def completed(self, gradient: Gradient) -> Tensor:
        """With the proximal term, decay and correction, as the optimiser is to see it."""
        total = written_out(gradient)
        active = len(total)
        if self._mu:
            total = total.add(self.values[:active] - self._start[:active], alpha=self._mu)
        if self._decay:
            total = total.add(self.values[:active], alpha=self._decay)
        return total if self._correction is None else total + self._correction[:active]

    def apply(self, completed: Tensor) -> None:
        values = self.values[: len(completed)]
        step_of(self._optimizer)(values, completed, self._state, self._settings)

    def finish(self) -> Change:
        return DenseChange(self.values.sub_(self._start).reshape(len(self.values), -1))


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
        return matmul(x, self.values[: len(x)].mT).detach()  # as in LowRankWeight

    def backward(self, gradient: Tensor) -> Tensor:
        return matmul(gradient, self.values[: len(gradient)])


def linear(
    weights: Mapping[int, LinearWeight],
    anchor: Tensor,
    copies: Copies,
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

    def all_copies(x: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.reshape(len(x), -1, x.shape[-1])
        y = _Product.apply(rows, bias, anchor, weights[id(weight)])
        return y if x.ndim == 3 else y.view(*x.shape[:-1], -1)

    return copies.stacked(all_copies, input, bias)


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
