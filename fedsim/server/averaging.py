"""The weighted mean of clients' models, in memory that does not grow with their number."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedsim.learning.state import Buffers, ModelState
from fedsim.server.records import Reply


class RunningMean:
    """Averages changes from the start, which keeps precision and leaves a constant buffer exact."""

    def __init__(self, start: ModelState) -> None:
        self._start = start
        self._clients: list[int] = []
        self._examples = 0
        self._losses: list[float] = []  # each times its examples
        self._update = torch.zeros_like(start.parameters)
        self._buffer_sums = {name: torch.zeros(()).double() for name in start.buffers}

    def add(
        self,
        clients: list[int],
        examples: Sequence[int],
        mean_update: Tensor,
        buffers: Buffers,
        losses: Sequence[float | None],
    ) -> None:
        """Add a group. `examples`, `losses` and each of `buffers` have a row for each member."""
        self._clients += clients
        self._examples += sum(examples)
        pairs = zip(examples, losses, strict=True)
        self._losses += [count * loss for count, loss in pairs if loss is not None]
        self._update.lerp_(mean_update, sum(examples) / self._examples)
        for name, stack in buffers.items():
            ends, start = stack.cpu(), self._start.buffers[name].cpu()
            changes = torch.where(ends == start, 0, ends.double() - start.double())
            weighted = torch.tensordot(torch.tensor(examples).double(), changes, dims=1)
            self._buffer_sums[name] = self._buffer_sums[name] + weighted

    def add_reply(self, reply: Reply) -> None:
        update = reply.state.parameters - self._start.parameters
        buffers = {name: buffer[None] for name, buffer in reply.state.buffers.items()}
        self.add(reply.clients, [reply.examples], update, buffers, [reply.loss])

    def result(self) -> Reply | None:
        if not self._clients:
            return None
        buffers = {
            name: _shifted(self._start.buffers[name].cpu(), total / self._examples)
            for name, total in self._buffer_sums.items()
        }
        state = ModelState((self._start.parameters + self._update).cpu(), buffers)
        loss = sum(self._losses) / self._examples if self._losses else None
        return Reply(sorted(self._clients), state, self._examples, loss)


def _shifted(buffer: Tensor, change: Tensor) -> Tensor:
    """A counter or a flag keeps its type, and takes the nearest value."""
    if buffer.is_floating_point():
        return (buffer.double() + change).to(buffer.dtype)
    return (buffer.long() + change.round().long()).to(buffer.dtype)
