"""The other way round: a federation's rows as torch data sets."""

from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from fedsim.data.examples import Block, Resident
from fedsim.data.federation import ClientData
from fedsim.inputs import Inputs, each_input


class Rows(Dataset):
    """Some of `data.rows`, as `(input, label)` in the form that a model gets them."""

    def __init__(self, data: ClientData, places: range) -> None:
        self._data, self._places = data, places
        self._is_resident = isinstance(data.examples, Resident)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> tuple[Inputs, Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Inputs, Tensor]]:
        """A DataLoader asks for a whole batch."""
        x, y = self._read(indices)
        return [(each_input(itemgetter(row), x), y[row]) for row in range(len(y))]

    def _read(self, indices: Sequence[int]) -> Block:
        places = np.array([self._places[index] for index in indices], dtype=np.int64)
        return self._data.read(self._data.rows[places])

    def __repr__(self) -> str:
        return f"<data set of {len(self):,} rows>"


class ByClient(Sequence[Rows]):
    """A data set for each client, made when asked for: there may be millions."""

    def __init__(self, data: ClientData) -> None:
        self._data = data

    def __len__(self) -> int:
        return self._data.num_clients

    def __getitem__(self, client: Any) -> Any:
        if isinstance(picked := range(len(self))[client], range):
            return [self[each] for each in picked]
        return Rows(self._data, range(*self._data.offsets[picked : picked + 2]))

    def __repr__(self) -> str:
        return f"<data sets of {len(self):,} clients>"


class Split(Rows):
    """All the rows of a split."""

    def __init__(self, data: ClientData) -> None:
        super().__init__(data, range(len(data.rows)))

    @cached_property
    def clients(self) -> ByClient:
        return ByClient(self._data)
