"""The weighted mean of clients' models, in memory that does not grow with their number."""

import torch
from torch import Tensor

from fedsim.learning.state import Buffers, ModelState
from fedsim.rounds.records import Reply
from fedsim.tensors import sent, silenced


class StateMean:
    """Averages changes from the start, which keeps precision and leaves a constant buffer exact.

    Only `result` reads anything from the device.
    """

    def __init__(self, start: ModelState) -> None:
        self._start = start
        self._update = torch.zeros_like(start.parameters)
        # Counts and buffers add up in float64, which MPS lacks.
        self._place = torch.device("cpu") if self._update.is_mps else self._update.device
        self._examples = torch.zeros((), dtype=torch.float64, device=self._place)
        self._buffer_sums = {name: torch.zeros_like(self._examples) for name in start.buffers}

    def add(self, mean_update: Tensor, buffers: Buffers, counts: Tensor) -> None:
        """Add a group. `counts` and each of `buffers` have a row for each member."""
        counts = sent(counts, self._place).double()
        total = counts.sum()
        self._examples += total
        self._update.lerp_(mean_update, (total / self._examples.clamp(min=1)).to(self._update))
        for name, stack in buffers.items():
            ends, start = stack.to(self._place), self._start.buffers[name].to(self._place)
            changes = torch.where(ends == start, 0, ends.double() - start.double())
            weighted = torch.tensordot(counts, silenced(changes, counts), dims=1)
            self._buffer_sums[name] = self._buffer_sums[name] + weighted

    def result(self) -> ModelState:
        buffers = {
            name: _shifted(self._start.buffers[name].to(self._place), total / self._examples)
            for name, total in self._buffer_sums.items()
        }
        return ModelState(self._start.parameters + self._update, buffers).to(torch.device("cpu"))


class RunningMean:
    """One reply in place of many: their models and losses, averaged by their examples."""

    def __init__(self, start: ModelState) -> None:
        self._start, self._mean = start, StateMean(start)
        self._clients: list[int] = []
        self._examples = 0
        self._losses: list[float] = []  # each times its examples

    def add(self, reply: Reply) -> None:
        self._clients += reply.clients
        self._examples += reply.examples
        if reply.loss is not None:
            self._losses.append(reply.examples * reply.loss)
        update = reply.state.parameters - self._start.parameters
        buffers = {name: buffer[None] for name, buffer in reply.state.buffers.items()}
        self._mean.add(update, buffers, torch.tensor([reply.examples], dtype=torch.float64))

    def result(self) -> Reply | None:
        if not self._clients:
            return None
        loss = sum(self._losses) / self._examples if self._losses else None
        return Reply(sorted(self._clients), self._mean.result(), self._examples, loss)


def _shifted(buffer: Tensor, change: Tensor) -> Tensor:
    """A counter or a flag keeps its type, and takes the nearest value."""
    if buffer.is_floating_point():
        return (buffer.double() + change).to(buffer.dtype)
    return (buffer.long() + change.round().long()).to(buffer.dtype)
