"""A data set, whole, before it is divided among clients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.data.examples import Examples, Resident
from fedsim.data.federation import Indices, OpenScales, Target
from fedsim.errors import counted

UNASSIGNED = -1  # the owner of a row of a shared set, until it is dealt to a client


@dataclass(frozen=True)
class Source:
    """The clients' rows come first, then any separate validation set, then any test set."""

    examples: Examples  # on the CPU
    target: Target
    test_rows: int = 0
    validation_rows: int = 0
    client_names: tuple[str, ...] | None = None  # if it has clients of its own
    # For the clients' rows, or for all rows. `len(client_names)` stands for nobody. See UNASSIGNED.
    owners: Indices | None = None
    weights: Tensor | None = None  # for all rows
    schema: dict[str, Any] | None = None
    # Gives the finished source, once it is known which rows train. Until then, only the labels and
    # the number of the examples need be right.
    fit: Callable[[Indices], "Source"] | None = None
    # For the clients' rows, if their inputs wait for `fit`: see `hold_out.hash_rows`.
    hashes: Callable[[], np.ndarray] | None = None
    # What some rows decided for all, which epsilon would not cover: sentences with their cures.
    inferred: tuple[str, ...] = ()
    # In place of names and owners, for a population made on demand: client after client.
    sizes: Indices | None = None
    persons: Indices | None = None  # for all rows: see `persons.hash_persons`
    open_scales: OpenScales | None = None  # of a table, after `fit`

    @property
    def num_clients(self) -> int | None:
        """If it has clients of its own."""
        listed = self.client_names if self.sizes is None else self.sizes
        return None if listed is None else len(listed)

    @property
    def train_rows(self) -> int:
        return len(self.examples) - self.validation_rows - self.test_rows

    @property
    def public_splits(self) -> frozenset[str]:
        """The separate sets in which no row is a client's. Ask before a partition replaces them."""
        owners = np.empty(0) if self.owners is None else self.owners[self.train_rows :]
        is_owned = (owners != UNASSIGNED) & (owners < (self.num_clients or 0))
        splits = {
            "validation": self.validation_rows and not is_owned[: self.validation_rows].any(),
            "test": self.test_rows and not is_owned[self.validation_rows :].any(),
        }
        public = frozenset(split for split, is_public in splits.items() if is_public)
        return public - self.splits_with_own_persons

    @property
    def owned_splits(self) -> frozenset[str]:
        """The separate sets of which no row is left to be dealt out."""
        if self.owners is None or len(self.owners) < len(self.examples):
            return frozenset()
        _, *others = np.split(self.owners, np.cumsum([self.train_rows, self.validation_rows]))
        sets = zip(("validation", "test"), others, strict=True)
        return frozenset(
            split for split, owners in sets if len(owners) and UNASSIGNED not in owners
        )

    @property
    def splits_with_own_persons(self) -> frozenset[str]:
        """The separate sets that have rows of the clients' persons."""
        if self.persons is None:
            return frozenset()
        ends = np.cumsum([self.train_rows, self.validation_rows])
        own, *others = np.split(self.persons, ends)
        sets = zip(("validation", "test"), others, strict=True)
        return frozenset(split for split, persons in sets if np.isin(persons, own).any())


def describe_source(source: Source) -> str:
    rows = f"{source.train_rows:,} rows"
    if source.num_clients is not None:
        rows += f" of {counted(source.num_clients, 'client')}"
    for count, use in (source.validation_rows, "validation"), (source.test_rows, "testing"):
        rows += f", {count:,} for {use}" if count else ""
    x, _ = source.examples.take(torch.zeros(1, dtype=torch.int64))
    inputs = _form(x) if isinstance(x, Tensor) else ", ".join(f"{k} {_form(x[k])}" for k in x)
    if longest := getattr(source.examples, "longest", None):
        inputs = f"{', '.join(x)} of up to {longest:,} tokens, padded for each batch"
    weights = "" if source.weights is None else "; a weight for each row"
    manner = "" if isinstance(source.examples, Resident) else " Rows are read or made when needed."
    return f"Data: {rows}; inputs {inputs}; {_asked_for(source.target)}{weights}.{manner}"


def _form(x: Tensor) -> str:
    return f"{'x'.join(map(str, x.shape[1:])) or 'one'} {str(x.dtype).removeprefix('torch.')}"


def _asked_for(target: Target) -> str:
    if target.kind in ("number", "image"):
        return f"{counted(target.outputs, 'number')} to predict" + ", as an image" * (
            target.kind == "image"
        )
    if target.kind == "labels":
        return f"any of {target.outputs:,} labels for each row"
    each = {"tokens": " for each token", "pixels": " for each pixel"}
    return f"{target.outputs:,} classes{each.get(target.kind, '')}"
