"""The persons of a torch data set: an attribute with one for each row, or a key of its items."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from fedsim.data.examples import Indices
from fedsim.data.persons import KEY, hash_persons
from fedsim.errors import InputError
from fedsim.user_code import describe_located


def take_persons(dataset: Any, column: Any, name: str) -> tuple[Any, Indices | None]:
    """The data set as a model may see it, and its persons if it has them."""
    if not isinstance(column, str):
        raise InputError(f"{KEY}: a torch data set's columns have no positions. Give a name.")
    if isinstance(dataset, IterableDataset):
        raise InputError(f"{KEY}: {name} is an IterableDataset. Give one that has an index.")
    try:
        found = _listed(dataset, column)
        if len(dataset) and isinstance(first := dataset[0], Mapping) and column in first:
            if found is None:
                found = [dataset[row][column] for row in range(len(dataset))]
            hidden = _Without(dataset, column)
            dataset = [*map(hidden.__getitem__, range(len(found)))] if _is_list(dataset) else hidden
    except Exception as error:
        raise InputError(f"{KEY}: {name} cannot give them: {describe_located(error)}") from error
    if found is None:
        return dataset, None if len(dataset) else np.empty(0, np.int64)
    return dataset, hash_persons(_spelt(each, name, row) for row, each in enumerate(found))


def _is_list(dataset: Any) -> bool:
    return type(dataset) in (list, tuple)


def _listed(dataset: Any, column: str) -> list[Any] | None:
    if (own := getattr(dataset, column, None)) is not None:
        if len(own) != len(dataset):
            raise ValueError(f"`{column}` has {len(own):,} values for {len(dataset):,} rows")
        return own.tolist() if hasattr(own, "tolist") else list(own)
    if isinstance(dataset, Subset) and (whole := _listed(dataset.dataset, column)) is not None:
        return [whole[row] for row in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        parts = [_listed(part, column) for part in dataset.datasets]
        return None if None in parts else [each for part in parts for each in part or ()]
    return None


def _spelt(person: Any, name: str, row: int) -> str:
    """A float is refused, since it may be a missing value, or have rounded two persons into one."""
    if isinstance(person, Tensor | np.ndarray) and not person.ndim:
        person = person.item()
    if isinstance(person, bool) or not isinstance(person, str | Integral) or person == "":
        raise InputError(
            f"{KEY}: {name}, row {row} has {person!r:.40} for its person. Give each row a whole "
            "number or a string."
        )
    return str(person)


@dataclass(frozen=True)
class _Without:
    dataset: Any
    column: str

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {key: value for key, value in self.dataset[row].items() if key != self.column}

    def __getattr__(self, name: str) -> Any:
        if name not in ("targets", "labels"):
            raise AttributeError(name)
        return getattr(self.dataset, name)
