"""Cutting a cohort into chunks of bounded memory, and training each."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from fedsim.clients.batched.stack import ModelStack, batch_size_table, client_bytes, steps
from fedsim.clients.engine import Failure, Updates
from fedsim.clients.memory import Scratch
from fedsim.clients.task import Recipe, Task, batch_sizes, needs_two_rows
from fedsim.data.examples import Resident
from fedsim.data.federation import ClientData
from fedsim.device_errors import is_out_of_memory, raise_device_error
from fedsim.learning.batches import Criterion
from fedsim.randomness import seeded_torch, stream
from fedsim.tensors import sent
from fedsim.user_code import Raised
from fedsim.vmap.inspection import Trace

logger = logging.getLogger(__name__)

_LAYOUT_BYTES = 48  # of the indices and weights that are laid out for each row of each step
_MOST_ON_A_CPU = 1024  # clients in a chunk; more would take memory, and save no time


def default_chunk_megabytes(device: torch.device) -> int:
    # From the device's size and not its free memory, so that a rerun cuts the same chunks.
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 2**20 // 4
    return 128


@dataclass
class BatchedEngine:
    model: nn.Module
    criterion: Criterion
    data: ClientData
    trace: Trace
    may_pad: bool  # false if a row's result depends on the rest of its batch
    chunk_bytes: int  # lowered when the memory runs out
    name: str = "batched"
    _scratch: Scratch = field(default_factory=Scratch, init=False)

    def train(self, task: Task, clients: Sequence[int]) -> Iterator[Updates | Failure]:
        for chunk in self.chunks(task.recipe, clients):
            yield from self._train_or_split(task, chunk)

    def chunks(self, recipe: Recipe, clients: Sequence[int]) -> Iterator[list[int]]:
        """Clients of like size, longest first: padding stays small, and they finish last first."""
        fold = needs_two_rows(self.model)
        ordered = np.sort(np.array(clients, dtype=np.int64))
        _, firsts, kinds = np.unique(
            self.data.sizes[ordered], return_index=True, return_inverse=True
        )
        found = [self._batch_sizes(recipe, client, fold) for client in ordered[firsts].tolist()]
        groups: dict[tuple[int, ...], list[int]] = {sizes: [] for sizes in found}
        of_kind = [groups[sizes] for sizes in found]
        for client, kind in zip(ordered.tolist(), kinds.tolist(), strict=True):
            of_kind[kind].append(client)

        chunk: list[int] = []
        room, longest = 0, tuple[int, ...]()
        for sizes in sorted(groups, key=lambda sizes: (len(sizes), sizes), reverse=True):
            waiting = groups[sizes]
            while waiting:
                if chunk and (len(chunk) == room or not self._alike(longest, sizes)):
                    yield chunk
                    chunk = []
                if not chunk:
                    room, longest = self._room(recipe, waiting[0], sizes), sizes
                count = room - len(chunk)
                chunk, waiting = chunk + waiting[:count], waiting[count:]
        if chunk:
            yield chunk

    def _room(self, recipe: Recipe, client: int, widths: Sequence[int]) -> int:
        room = max(1, self.chunk_bytes // self._bytes_for(recipe, client, widths))
        return min(room, _MOST_ON_A_CPU) if self.data.device.type == "cpu" else room

    def _batch_sizes(self, recipe: Recipe, client: int, fold: bool) -> tuple[int, ...]:
        return batch_sizes(int(self.data.sizes[client]), recipe, fold)

    def _bytes_for(self, recipe: Recipe, client: int, widths: Sequence[int]) -> int:
        total = self._client_bytes(recipe, widths) + _LAYOUT_BYTES * len(widths) * max(widths)
        if not isinstance(self.data.examples, Resident):  # its source may hold a chunk's rows
            total += int(self.data.sizes[client]) * self.trace.input_bytes
        return total

    def _client_bytes(self, recipe: Recipe, widths: Sequence[int]) -> int:
        return client_bytes(self.model, self.trace, recipe, widths)

    def _alike(self, longest: tuple[int, ...], other: tuple[int, ...]) -> bool:
        if self.may_pad:
            return 2 * other[0] >= longest[0]
        return other == longest[: len(other)]

    def _train_or_split(self, task: Task, chunk: list[int]) -> Iterator[Updates | Failure]:
        """If a chunk fails, halve it until only the clients at fault do."""
        try:
            updates = self._train_chunk(task, chunk)
        except Exception as error:
            reason = Raised.of(error)
            if not is_out_of_memory(error):
                raise_device_error(error)
            elif len(chunk) == 1:
                raise MemoryError(f"not even one client fits ({reason})") from error
            else:
                self._shrink(task.recipe, chunk)
        else:
            yield updates
            return
        if len(chunk) == 1:
            yield from self._last_resort(task, chunk[0], reason)
        else:
            yield from self._train_or_split(task, chunk[: len(chunk) // 2])
            yield from self._train_or_split(task, chunk[len(chunk) // 2 :])

    def _shrink(self, recipe: Recipe, chunk: list[int]) -> None:
        self._scratch = Scratch()
        widths = self._batch_sizes(recipe, chunk[0], needs_two_rows(self.model))
        if (room := len(chunk) // 2 * self._bytes_for(recipe, chunk[0], widths)) < self.chunk_bytes:
            self.chunk_bytes = room
            logger.warning("Memory ran out, so chunks shrink to %.0f MiB.", room / 2**20)

    def _last_resort(self, task: Task, client: int, reason: str) -> Iterator[Updates | Failure]:
        yield Failure(client, reason)

    def _train_chunk(self, task: Task, chunk: list[int]) -> Updates:
        fold, start = needs_two_rows(self.model), task.start.parameters
        sizes = batch_size_table(self.data.sizes[chunk], task.recipe, fold)
        widths = sizes.max(axis=1).tolist()
        stack = ModelStack(self.model.train(), self.trace, task, chunk, widths, self._scratch)
        losses = start.new_zeros(len(chunk))
        examples = sent(sizes.sum(axis=0), start.device)
        with seeded_torch(stream(task.seed, "model", task.round, chunk[0]), start.device):
            for step in steps(task, chunk, sizes, self.data):
                losses[: len(step.y)] += stack.train_step(step, self.criterion)
        return Updates(chunk, stack.finish(), stack.buffers, losses / examples)
