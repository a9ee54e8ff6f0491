"""A data set as the engines and the server see it: its examples, and who owns which rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from fedsim.data.examples import Examples, Indices, Moment, Resident, at
from fedsim.data.persons import presences
from fedsim.inputs import Inputs, each_input
from fedsim.tensors import sent

# (inputs, their rows, (seed, round, step)) -> inputs. A row's result depends on nothing else, so
# it is the same in any batch and either engine.
Augmentation = Callable[[Inputs, Tensor, Moment], Inputs]


@dataclass(frozen=True)
class Runs:
    """Reads like the array of all clients' rows, where each client's are consecutive."""

    starts: Indices  # [clients]: each one's first row
    offsets: Indices  # [clients + 1]

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Indices:
        return self[:]

    def __getitem__(self, places: slice | Indices) -> Indices:
        if isinstance(places, slice):
            first, end, step = places.indices(len(self))
            places = np.arange(first, end, step)
            client = self.offsets.searchsorted(first, side="right") - 1
            if first < end <= self.offsets[client + 1]:  # one client's, as the engines ask
                return places + (self.starts[client] - self.offsets[client])
        clients = np.searchsorted(self.offsets, places, side="right") - 1
        return self.starts[clients] + places - self.offsets[clients]


@dataclass(frozen=True)
class ClientData:
    """Examples, divided among clients without being copied.

    Client c owns `rows[offsets[c]:offsets[c + 1]]`. Rows past `offsets[-1]` belong to nobody: a
    shared test set has such rows when no client holds their class.
    """

    examples: Examples
    rows: Any  # Indices, or Runs. Take `rows[places]`: all at once may not fit in memory.
    offsets: Indices  # [clients + 1]
    weights: Tensor | None = None  # a sample weight for each of the examples
    augment: Augmentation | None = None
    placeholder: Examples | None = None  # made-up rows to try a model on, if its own may not be
    persons: Indices | None = None  # for each of the examples, where DP-SGD clips persons

    @property
    def device(self) -> torch.device:
        return self.examples.device

    @property
    def longest(self) -> int | None:
        """Of texts that differ in length, which are padded for each batch. Else None."""
        return getattr(self.examples, "longest", None)

    @property
    def num_clients(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def sizes(self) -> Indices:
        return np.diff(self.offsets)

    @cached_property
    def units(self) -> Indices:
        """Each client's size, as others may know it: its persons if it has any, else its rows."""
        if self.persons is None:
            return self.sizes
        clients, _ = presences(self.owners, self.persons[self.owned_rows])
        return np.bincount(clients, minlength=self.num_clients)

    @property
    def owned_rows(self) -> Indices:
        return self.rows[: self.offsets[-1]]

    @property
    def owners(self) -> Indices:
        """The client of each owned row, in the order of `rows`."""
        return np.repeat(np.arange(self.num_clients), self.sizes)

    def rows_of(self, client: int) -> Indices:
        return self.rows[self.offsets[client] : self.offsets[client + 1]]

    def placed(self, rows: Indices) -> Tensor:
        """Where they are looked up: the host would have to wait to get them back from a device."""
        is_resident = isinstance(self.examples, Resident)
        return sent(rows, self.device) if is_resident else torch.from_numpy(rows)

    def read(self, rows: Indices) -> tuple[Inputs, Tensor]:
        """As they are stored."""
        return self.examples.take(self.placed(rows))

    def sample(self, count: int) -> tuple[Inputs, Tensor]:
        """The first rows, repeated if there are too few: enough to try a model on."""
        if self.placeholder is not None:
            return self.placeholder.take(torch.arange(count))
        return self.read(np.resize(self.rows[:count], count))

    def batch(self, rows: Tensor, moment: Moment) -> tuple[Inputs, Tensor]:
        """For training, with the shape of `rows` in front."""
        x, y = at(self.examples, moment).take(rows.flatten())
        if self.augment:
            x = self.augment(x, sent(rows.flatten(), self.device), moment)
        if rows.ndim == 1:
            return x, y
        return each_input(lambda t: t.unflatten(0, rows.shape), x), y.unflatten(0, rows.shape)


def row_shape(batch: Tensor, longest: int | None) -> tuple[int, ...]:
    """A text's length is -1 where they differ. Any one of them would be private."""
    return (-1,) if longest and batch.ndim == 2 else tuple(batch.shape[1:])


@dataclass(frozen=True)
class Target:
    """What is predicted: a class, any of several labels, one or more numbers, an image, or a class
    for each token or pixel.
    """

    kind: Literal["class", "labels", "number", "image", "tokens", "pixels"]
    outputs: int  # the width of a model's last layer; of an image, all its values
    classes: tuple[str, ...] = ()  # the name of each label; of two, the second is the positive
    # Stored numbers are `(original - shift) / scale`. Metrics are in the original units.
    shift: float = 0.0
    scale: float = 1.0

    @classmethod
    def of_classes(cls, classes: tuple[str, ...]) -> "Target":
        return cls("class", len(classes), classes)

    @classmethod
    def numbered(cls, count: int) -> "Target":
        return cls.of_classes(tuple(map(str, range(count))))


class OpenScales(Protocol):
    """A table's numbers and dates whose schema leaves their scales to be found."""

    @property
    def names(self) -> list[str]: ...

    @property
    def label(self) -> str:
        """Which may be among them."""

    def values(self, rows: Indices) -> np.ndarray:
        """[rows, names], as the files have them. NaN where one is missing."""

    def learnt(self, rows: Indices) -> dict[str, dict[str, float]]:
        """Each one's exact shift and scale."""

    def applied(
        self, federation: "Federation", scales: Mapping[str, Mapping[str, float]], read: Any
    ) -> "Federation":
        """Encoded anew, with `read` as its schema's record. Its fingerprint stays."""


@dataclass(frozen=True)
class Federation:
    train: ClientData
    test: ClientData | None
    validation: ClientData | None
    target: Target
    fingerprint: str  # of the values and their division, so that resume notices other data
    client_names: tuple[str, ...] | None = None  # else, they go by their numbers
    separate: frozenset[str] = frozenset()  # the splits that were not held out from clients
    schema: dict[str, Any] | None = None  # how files became examples, as schema.json holds it
    scored_clients: int | None = None  # how many, if only a sample's held-out rows are scored
    public: frozenset[str] = frozenset()  # the separate splits that hold none of the clients' rows
    inferred: tuple[str, ...] = ()  # as its source has them
    persons: Indices | None = None  # likewise
    open_scales: OpenScales | None = None  # likewise
    owned: frozenset[str] = frozenset()  # the separate splits in which every row names its client

    @property
    def schema_without_counts(self) -> dict[str, Any] | None:
        """The record of how a table was read has exact counts of its rows."""
        return self.schema and {key: value for key, value in self.schema.items() if key != "read"}

    @property
    def input_shape(self) -> tuple[int, ...] | dict[str, tuple[int, ...]]:
        x, _ = self.train.sample(1)
        if isinstance(x, Tensor):
            return tuple(x.shape[1:])
        return {key: row_shape(tensor, self.train.longest) for key, tensor in x.items()}

    def class_counts(self) -> Indices | None:
        """[clients, classes]: the training rows, if they have classes that are known unread."""
        train, labels = self.train, self.train.examples.labels
        if self.target.kind != "class" or labels is None:
            return None
        counts = np.zeros((train.num_clients, len(self.target.classes)), dtype=np.int64)
        np.add.at(counts, (train.owners, labels.cpu().numpy()[train.rows]), 1)
        return counts

    def widened(self) -> "Federation":
        placeholder = self.train.placeholder and self.train.placeholder.widened()
        wide = replace(self, train=replace(self.train, placeholder=placeholder))
        return wide.with_examples(self.train.examples.widened())

    def with_examples(self, examples: Examples) -> "Federation":
        parts = {name: getattr(self, name) for name in ("train", "test", "validation")}
        return replace(self, **{n: replace(p, examples=examples) for n, p in parts.items() if p})
