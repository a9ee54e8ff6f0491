"""Where a data set's rows are kept, and the one way to read them."""

import hashlib
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fedsim.inputs import Inputs, each_input, input_tensors, pick
from fedsim.tensors import raw_bytes, sent

Moment = tuple[int, int, int]  # of a training step: the seed, the round and the step
SAME_DRAWS: Moment = (-1, -1, -1)  # at which every row's transform draws alike, wherever it lies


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
        return Resident(each_input(lambda t: t.to(device), self.x), self.y.to(device))

    def widened(self) -> "Resident":
        return Resident(each_input(widen, self.x), widen(self.y))

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for tensor in (*input_tensors(self.x), self.y):
            digest.update(f"{tuple(tensor.shape)} {tensor.dtype}".encode())
            digest.update(raw_bytes(tensor))
        return digest.digest()


def at(examples: Examples, moment: Moment | None) -> Examples:
    return examples.at(moment) if hasattr(examples, "at") else examples


def widen(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.dtype == torch.float32 else tensor
