"""A Linear weight kept as the shared start plus each client's few past gradients.

SGD is linear in the start and the gradients, momentum, weight decay and the proximal term
included. So after t steps a client's weight is

    W = (1 + c[t, 0]) W0 + sum over s < t of c[t, 1 + s] G_s^T A_s

with one table c for all clients. The costly product with W0 is then one matrix product for the
whole chunk, and so is the sum of the clients' updates.
"""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fedsim.clients.batched.parameters import Factors, LinearWeight
from fedsim.clients.engine import Change
from fedsim.clients.memory import Scratch
from fedsim.dpsgd.norms import joint_norm, product_squared_norms, rounding_allowance
from fedsim.learning.optimizers import STEPS, SGDConfig
from fedsim.tensors import sent, silenced
from fedsim.vmap.matmul import matmul, summed_outer


def pays(shape: torch.Size, rows: int) -> bool:
    """Whether reading a client's past rows at each step beats rewriting its whole weight."""
    outputs, inputs = shape
    return rows * (inputs + outputs) <= 2 * inputs * outputs


@lru_cache(maxsize=64)
def coefficients(sgd: SGDConfig, mu: float, steps: int) -> Tensor:
    """The table c, found by running the optimiser on coordinates in the basis W0, G_s^T A_s."""
    basis = torch.eye(steps + 1, dtype=torch.float64, device="cpu")
    weight, state = basis[:1].clone(), dict[str, Any]()
    table = [weight[0] - basis[0]]
    for step in range(steps):
        STEPS["sgd"](weight, basis[1 + step] + mu * (weight - basis[0]), state, sgd.defaults)
        table.append(weight[0] - basis[0])
    return torch.stack(table)


class LowRankWeight(LinearWeight):
    def __init__(
        self, start: Tensor, clients: int, rows: int, table: Tensor, scratch: Scratch
    ) -> None:
        """`rows` is the most that any client will bring, and `table` is from `coefficients`."""
        self._start = start
        self._shrinkage: list[float] = table[:, 0].tolist()
        self._table = sent(table[:, 1:], start.device, start.dtype)
        self._inputs = scratch.empty(self, start, clients, rows, start.shape[1])  # A
        self._gradients = scratch.empty(self, start, clients, rows, start.shape[0])  # G
        self._scales = start.new_empty(len(table), rows)  # c, spread over the rows of each step
        self._rows_after = [0]  # rows stored after each step
        self._steps_taken = [0] * clients

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x, self._start.T, self._inputs, self._gradients)

    def backward(self, gradient: Tensor) -> Tensor:
        return self._product(gradient, self._start, self._gradients, self._inputs)

    def _product(self, x: Tensor, start: Tensor, near: Tensor, far: Tensor) -> Tensor:
        clients, step, rows = len(x), len(self._rows_after) - 1, self._rows_after[-1]
        # Detached, because a view could not be overwritten by an in-place activation.
        y = matmul(x.flatten(0, 1), start).unflatten(0, x.shape[:2]).detach()
        if step:
            overlaps = torch.bmm(x, near[:clients, :rows].mT).mul_(self._scales[step, :rows])
            y.baddbmm_(overlaps, far[:clients, :rows], beta=1 + self._shrinkage[step])
        return y

    def step(self, gradient: Factors) -> None:
        inputs, gradients = gradient
        clients, step, first = len(inputs), len(self._rows_after) - 1, self._rows_after[-1]
        last = first + inputs.shape[1]
        if last > self._inputs.shape[1]:  # a model may call a layer more often than it was seen to
            self._inputs, self._gradients, self._scales = (
                _widened(store, 2 * last) for store in (self._inputs, self._gradients, self._scales)
            )
        self._inputs[:clients, first:last] = inputs
        self._gradients[:clients, first:last] = gradients
        self._scales[:, first:last] = self._table[:, step, None]
        self._rows_after.append(last)
        self._steps_taken[:clients] = [step + 1] * clients

    def finish(self) -> Change:
        return self

    def rows(self, part: slice) -> Tensor:
        parts = []
        for peers in self._peers():
            if (first := max(peers.start, part.start)) < (end := min(peers.stop, part.stop)):
                shrinkage, inputs, gradients = self._terms(slice(first, end))
                parts.append(torch.baddbmm(self._start, gradients.mT, inputs, beta=shrinkage))
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).flatten(1)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        total = torch.zeros_like(self._start)
        for clients in self._peers():
            shrinkage, inputs, gradients = self._terms(clients)
            gradients.mul_(weights[clients, None, None])
            factors = (silenced(each, weights[clients]) for each in (gradients, inputs))
            total += summed_outer(*(factor.flatten(0, 1) for factor in factors))
            if shrinkage:
                total.addcmul_(self._start, weights[clients].sum(), value=shrinkage)
        return total.flatten()

    def magnitudes(self) -> Tensor:
        bounds, base = [], self._start.norm(1)
        for shrinkage, inputs, gradients in map(self._terms, self._peers()):
            by_row = inputs.norm(1, dim=2) * gradients.norm(1, dim=2)
            bounds.append(by_row.sum(dim=1) + abs(shrinkage) * base)
        return torch.cat(bounds)

    def squared_norms(self) -> Tensor:
        squares = []
        for clients in self._peers():
            shrinkage, inputs, gradients = self._terms(clients)
            square = product_squared_norms(inputs, gradients)
            if shrinkage:
                base = joint_norm([self._start]) * shrinkage
                overlap = ((inputs @ self._start.T) * gradients).sum(dim=(1, 2))
                square += 2 * shrinkage * overlap + base.square() + 4 * rounding_allowance(base)
            squares.append(square)
        return torch.cat(squares)

    def _peers(self) -> Iterator[slice]:
        """Runs of clients that took the same number of steps."""
        first = 0
        for count in Counter(self._steps_taken).values():
            yield slice(first, first + count)
            first += count

    def _terms(self, peers: slice) -> tuple[float, Tensor, Tensor]:
        """The a, A and G for which each peer's change is `a W0 + G^T A`."""
        steps = self._steps_taken[peers.start]
        rows = self._rows_after[steps]
        gradients = self._gradients[peers, :rows] * self._scales[steps, :rows, None]
        return self._shrinkage[steps], self._inputs[peers, :rows], gradients


def _widened(store: Tensor, rows: int) -> Tensor:
    wider = store.new_empty(len(store), rows, *store.shape[2:])
    wider[:, : store.shape[1]] = store
    return wider
