"""Rows that are read or made when a batch asks for them, and never held all at once."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedsim.data.examples import Examples, Moment, Resident, at, widen
from fedsim.data.federation import Indices
from fedsim.inputs import Inputs, each_input
from fedsim.tensors import sent

Block = tuple[Inputs, Tensor]


@dataclass(frozen=True)
class OnDemand:
    read: Callable[[Indices, Moment | None], Block]  # new tensors on the CPU, for one row or more
    count: int
    labels: Tensor | None
    signature: bytes
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (it is immutable)
    is_wide: bool = False
    moment: Moment | None = None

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
    return {key: torch.cat([x[key] for x in inputs]) for key in inputs[0]}, torch.cat(labels)
