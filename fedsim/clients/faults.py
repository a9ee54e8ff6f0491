"""Clients that drop out of rounds, flip their labels or scale their updates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedsim.clients.engine import Change, Engine, Failure, Updates
from fedsim.clients.task import Task
from fedsim.data.examples import Examples, Moment, at
from fedsim.data.federation import ClientData
from fedsim.inputs import Inputs
from fedsim.randomness import stream
from fedsim.tensors import sent, silenced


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


@dataclass(frozen=True)
class ScalingEngine:
    """Multiplies each client's update by its entry in `factors`."""

    honest: Engine
    factors: np.ndarray

    @property
    def name(self) -> str:
        return self.honest.name

    def train(self, task: Task, clients: Sequence[int]) -> Iterator[Updates | Failure]:
        start = task.start.parameters
        for outcome in self.honest.train(task, clients):
            if isinstance(outcome, Updates):
                factors = sent(self.factors[outcome.clients], start.device, start.dtype)
                outcome = replace(outcome, changes=[_Scaled(c, factors) for c in outcome.changes])
            yield outcome
            del outcome  # frees this chunk before the next is trained


@dataclass(frozen=True)
class _Scaled:
    change: Change
    factors: Tensor

    def of(self, index: int) -> Tensor:
        return _times(self.factors[index], self.change.of(index))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self.change.weighted_sum(_times(weights, self.factors))

    def magnitudes(self) -> Tensor:
        return _times(self.factors.abs(), self.change.magnitudes())

    def squared_norms(self) -> Tensor:
        return _times(self.factors.square(), self.change.squared_norms())


def _times(factors: Tensor, values: Tensor) -> Tensor:
    return factors * silenced(values, factors)
