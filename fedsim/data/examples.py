"""Where a data set's rows are kept, in memory or on demand, and the one way to read them."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fedsim.inputs import Inputs, each_input, input_tensors, pick
from fedsim.tensors import raw_bytes, sent

Indices = NDArray[np.int64]
Block = tuple[Inputs, Tensor]  # the inputs and labels of some rows
Moment = tuple[int, int, int]  # of a training step: the seed, the round and the step
SAME_DRAWS: Moment = (-1, -1, -1)  # at which every row's transform draws alike, wherever it lies
IGNORED = -100  # the label of a token that is not scored
TEXT_KEYS = {"input_ids", "attention_mask"}  # inputs that have both may differ in length


class Examples(Protocol):
    """Those with random transforms also have `at(moment)`: the examples as drawn for a step."""

    def __len__(self) -> int: ...

    @property
    def device(self) -> torch.device:
        """Where `take` puts its result."""

    @property
    def labels(self) -> Tensor | None:
        """Every row's label, if that is known without reading the inputs."""

    def take(self, rows: Tensor) -> tuple[Inputs, Tensor]:
        """New tensors with the inputs and labels of `rows`, a vector on the host or `device`."""

    def to(self, device: torch.device) -> "Examples": ...

    def widened(self) -> "Examples":
        """With float64 in place of float32, for a float64 model."""

    def digest(self) -> bytes:
        """Changes with the data, so that a resumed run can tell."""


@dataclass(frozen=True)
class Resident:
    """All rows, in the device's memory."""

    x: Inputs
    y: Tensor

    def __len__(self) -> int:
        return len(self.y)

    @property
    def device(self) -> torch.device:
        return self.y.device

    @property
    def labels(self) -> Tensor:
        return self.y

    def take(self, rows: Tensor) -> tuple[Inputs, Tensor]:
        rows = sent(rows, self.device)
        return pick(self.x, rows), self.y.index_select(0, rows)

    def to(self, device: torch.device) -> "Resident":
        if device == self.device:
            return self  # with its digest
        return Resident(each_input(lambda t: t.to(device), self.x), self.y.to(device))

    def widened(self) -> "Resident":
        return Resident(each_input(widen, self.x), widen(self.y))

    def digest(self) -> bytes:
        return self._digest

    @cached_property
    def _digest(self) -> bytes:
        digest = hashlib.sha256()
        for tensor in (*input_tensors(self.x), self.y):
            digest.update(f"{tuple(tensor.shape)} {tensor.dtype}".encode())
            digest.update(raw_bytes(tensor))
        return digest.digest()


def at(examples: Examples, moment: Moment | None) -> Examples:
    return examples.at(moment) if hasattr(examples, "at") else examples


def widen(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.dtype == torch.float32 else tensor


@dataclass(frozen=True)
class OnDemand:
    read: Callable[[Indices, Moment | None], Block]  # new tensors on the CPU, for one row or more
    count: int
    labels: Tensor | None
    signature: bytes
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (it is immutable)
    is_wide: bool = False
    moment: Moment | None = None
    longest: int | None = None  # of texts that differ in length, which `read` pads to its longest

    def __len__(self) -> int:
        return self.count

    def at(self, moment: Moment | None) -> "OnDemand":
        return replace(self, moment=moment)

    def take(self, rows: Tensor) -> Block:
        if not len(rows):  # a Poisson batch may be empty, and still needs its shape
            x, y = self.take(rows.new_zeros(1))
            return each_input(lambda tensor: tensor[:0], x), y[:0]
        x, y = self.read(rows.cpu().numpy(), self.moment)
        return each_input(self._placed, x), self._placed(y)

    def to(self, device: torch.device) -> "OnDemand":
        labels = None if self.labels is None else self.labels.to(device)
        return replace(self, device=device, labels=labels)

    def widened(self) -> "OnDemand":
        return replace(self, is_wide=True)

    def digest(self) -> bytes:
        return self.signature

    def _placed(self, tensor: Tensor) -> Tensor:
        return sent(widen(tensor) if self.is_wide else tensor, self.device)


def concatenate(parts: Sequence[Examples]) -> Examples:
    """One after the other. They are on the CPU, and their rows are alike in shape and type."""
    if len(parts) == 1:
        return parts[0]
    held = [(part.x, part.y) for part in parts if isinstance(part, Resident)]
    if len(held) == len(parts):
        return Resident(*join_blocks(held))
    starts = np.cumsum([0, *map(len, parts)])

    def read(rows: Indices, moment: Moment | None) -> Block:
        homes = np.searchsorted(starts, rows, side="right") - 1
        blocks = [
            at(parts[home], moment).take(torch.from_numpy(rows[homes == home] - starts[home]))
            for home in np.unique(homes)
        ]
        if len(blocks) == 1:
            return blocks[0]
        restore = torch.from_numpy(np.argsort(np.argsort(homes, kind="stable")))
        return Resident(*join_blocks(blocks)).take(restore)

    known = [part.labels for part in parts if part.labels is not None]
    return OnDemand(
        read,
        int(starts[-1]),
        torch.cat(known) if len(known) == len(parts) else None,
        hashlib.sha256(b"".join(part.digest() for part in parts)).digest(),
    )


def join_blocks(blocks: Sequence[Block]) -> Block:
    inputs, labels = zip(*blocks, strict=True)
    if isinstance(inputs[0], Tensor):
        return torch.cat(inputs), torch.cat(labels)
    if inputs[0].keys() >= TEXT_KEYS:
        x = {key: _padded([x[key] for x in inputs], 0) for key in inputs[0]}
        return x, _padded(labels, IGNORED)
    return {key: torch.cat([x[key] for x in inputs]) for key in inputs[0]}, torch.cat(labels)


def _padded(blocks: Sequence[Tensor], value: int) -> Tensor:
    """Joined, and filled out on the right. Zeros in the inputs leave a row's hash as it is."""
    if blocks[0].ndim != 2:
        return torch.cat(list(blocks))
    width = max(block.shape[1] for block in blocks)
    return torch.cat([F.pad(block, (0, width - block.shape[1]), value=value) for block in blocks])
