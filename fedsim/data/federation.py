"""A data set as the engines and the server see it: resident tensors, and who owns which rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class ClientData:
    """Rows of `x` and `y`, divided among clients without being copied.

    Client c owns `rows[offsets[c]:offsets[c + 1]]`. Rows past `offsets[-1]` belong to nobody: a
    shared test set has such rows when no client holds their class.
    """

    x: Tensor
    y: Tensor
    rows: Indices
    offsets: Indices  # [clients + 1]
    weights: Tensor | None = None  # a sample weight for each row of x

    @property
    def num_clients(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> Indices:
        return np.diff(self.offsets)

    @property
    def owners(self) -> Indices:
        """The client of each owned row, in the order of `rows`."""
        return np.repeat(np.arange(self.num_clients), self.sizes)

    def rows_of(self, client: int) -> Indices:
        return self.rows[self.offsets[client] : self.offsets[client + 1]]


@dataclass(frozen=True)
class Federation:
    train: ClientData
    test: ClientData | None
    validation: ClientData | None
    classes: tuple[str, ...]  # the name of each label
    fingerprint: str  # of the values and their division, so that resume notices other data

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.train.x.shape[1:])
