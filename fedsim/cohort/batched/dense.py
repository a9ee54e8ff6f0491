"""A parameter with a full copy for each client: the general case."""

import torch
from torch import Tensor

from fedsim.cohort.engine import Change, DenseChange
from fedsim.cohort.task import Recipe


class DenseParameter:
    """Clients are sorted longest first, so those still training are always the first few."""

    def __init__(self, start: Tensor, clients: int, recipe: Recipe) -> None:
        self.start = start
        self.values = start.expand(clients, *start.shape).clone(
            memory_format=torch.contiguous_format
        )
        self._recipe = recipe
        self._velocity: Tensor | None = None

    @staticmethod
    def copies(recipe: Recipe) -> int:
        """Held for each client: values, a gradient, scratch, and perhaps momentum."""
        return 4 if recipe.optimizer.momentum else 3

    def step(self, gradient: Tensor) -> None:
        """`torch.optim.SGD`'s step, with the proximal term, for the first `len(gradient)`."""
        sgd, mu = self._recipe.optimizer, self._recipe.proximal_mu
        values = self.values[: len(gradient)]
        if mu:
            gradient = gradient.add(values - self.start, alpha=mu)
        if sgd.weight_decay:
            gradient = gradient.add(values, alpha=sgd.weight_decay)
        if sgd.momentum:
            if self._velocity is None:
                velocity = self._velocity = gradient.clone(memory_format=torch.contiguous_format)
            else:
                velocity = self._velocity[: len(gradient)]
                velocity.mul_(sgd.momentum).add_(gradient, alpha=1 - sgd.dampening)
            gradient = gradient.add(velocity, alpha=sgd.momentum) if sgd.nesterov else velocity
        values.add_(gradient, alpha=-sgd.lr)

    def step_product(self, left: Tensor, right: Tensor) -> None:
        """`step(left @ right)`, without writing that gradient out where SGD allows."""
        sgd, mu = self._recipe.optimizer, self._recipe.proximal_mu
        if sgd.momentum or mu:
            self.step(torch.bmm(left, right))
        else:
            decay = 1 - sgd.lr * sgd.weight_decay
            self.values[: len(left)].baddbmm_(left, right, beta=decay, alpha=-sgd.lr)

    def finish(self) -> Change:
        return DenseChange(self.values.sub_(self.start).reshape(len(self.values), -1))
