"""A parameter with a full copy for each client: the general case."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedsim.clients.engine import Change, DenseChange
from fedsim.clients.task import Recipe, Task
from fedsim.learning.optimizers import steps
from fedsim.learning.optimizers.configs import OptimizerConfig, SGDConfig
from fedsim.learning.state import Weights


class Factors(NamedTuple):
    """The gradient `G^T A` of a Linear weight, not written out."""

    inputs: Tensor  # A, [k, rows, in]
    gradients: Tensor  # G, [k, rows, out]


Gradient = Tensor | Factors  # for the k clients that are still training


def written_out(gradient: Gradient) -> Tensor:
    if isinstance(gradient, Factors):
        return torch.bmm(gradient.gradients.mT, gradient.inputs)
    return gradient


def each_clients(
    by_client: Mapping[int, Weights], name: str, chunk: Sequence[int]
) -> Tensor | None:
    """`[clients, ...]`, if the clients have an entry of this name."""
    if name not in by_client.get(chunk[0], ()):
        return None
    return torch.stack([by_client[client][name] for client in chunk])


class DenseParameter:
    """Clients are sorted longest first, so those still training are always the first few."""

    def __init__(
        self, name: str, start: Tensor, task: Task, chunk: Sequence[int], optimizer: OptimizerConfig
    ) -> None:
        own = each_clients(task.own, name, chunk)
        self._start = start.expand(len(chunk), *start.shape) if own is None else own
        self._correction = each_clients(task.corrections, name, chunk)
        self._mu = task.recipe.proximal_mu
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
        is_plain = self._correction is None and not self._mu
        if (
            isinstance(gradient, Factors)
            and is_plain
            and isinstance(sgd, SGDConfig)
            and not sgd.momentum
        ):
            inputs, gradients = gradient
            decay = 1 - sgd.lr * sgd.weight_decay
            self.values[: len(inputs)].baddbmm_(gradients.mT, inputs, beta=decay, alpha=-sgd.lr)
        else:
            self.apply(self.completed(gradient))

    def completed(self, gradient: Gradient) -> Tensor:
        """With the proximal term and the correction, as the optimiser is to see it."""
        total = written_out(gradient)
        active = len(total)
        if self._mu:
            total = total.add(self.values[:active] - self._start[:active], alpha=self._mu)
        return total if self._correction is None else total + self._correction[:active]

    def apply(self, completed: Tensor) -> None:
        values = self.values[: len(completed)]
        steps.BY_NAME[self._optimizer.name](values, completed, self._state, self._settings)

    def finish(self) -> Change:
        return DenseChange(self.values.sub_(self._start).reshape(len(self.values), -1))
