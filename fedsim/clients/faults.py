"""Clients that drop out of rounds, or are hostile."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedsim.data.examples import Examples, Moment, at
from fedsim.data.federation import ClientData
from fedsim.inputs import Inputs
from fedsim.randomness import stream
from fedsim.tensors import sent


def draw_present(seed: int, dropout: float, round: int, clients: Sequence[int]) -> list[int]:
    """Each client's draw is its own, so it says nothing about any other."""
    return [c for c in clients if not dropout or stream(seed, "drop", round, c).random() >= dropout]


def draw_hostile(seed: int, clients: int, share: float) -> np.ndarray:
    """Whether each client is hostile. A larger share adds to those of a smaller one."""
    return stream(seed, "hostile").permutation(clients) < round(share * clients)


def with_flipped_labels(data: ClientData, hostile: np.ndarray, classes: int) -> ClientData:
    rows = np.sort(np.concatenate([data.rows_of(c) for c in np.flatnonzero(hostile).tolist()]))
    flipped = torch.from_numpy(np.append(rows, len(data.examples))).to(data.device)
    return replace(data, examples=_Flipped(data.examples, flipped, classes))


@dataclass(frozen=True)
class _Flipped:
    """Class k becomes `classes - 1 - k`."""

    honest: Examples
    rows: Tensor  # in order, and ending with one that is past them all
    classes: int
    labels = None

    def at(self, moment: Moment | None) -> "_Flipped":
        return replace(self, honest=at(self.honest, moment))

    def __len__(self) -> int:
        return len(self.honest)

    @property
    def device(self) -> torch.device:
        return self.honest.device

    @property
    def longest(self) -> int | None:
        return getattr(self.honest, "longest", None)

    def take(self, rows: Tensor) -> tuple[Inputs, Tensor]:
        x, y = self.honest.take(rows)
        rows = sent(rows, self.device).contiguous()
        is_flipped = self.rows[torch.searchsorted(self.rows, rows)] == rows
        return x, torch.where(is_flipped, self.classes - 1 - y, y)

    def to(self, device: torch.device) -> "_Flipped":
        return _Flipped(self.honest.to(device), self.rows.to(device), self.classes)

    def widened(self) -> "_Flipped":
        return replace(self, honest=self.honest.widened())

    def digest(self) -> bytes:
        return self.honest.digest()
