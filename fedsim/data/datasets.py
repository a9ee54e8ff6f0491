"""Reading a user's torch data sets into one pair of tensors."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from fedsim.data.examples import Resident
from fedsim.data.source import Source, numbered_classes
from fedsim.errors import InputError, describe
from fedsim.randomness import seeded_globals, stream

# A larger label is an identifier or a measurement, and would ask for an enormous output layer.
MAX_CLASSES = 1_000_000


def stack_datasets(clients: Sequence[Dataset], test: Dataset | None, seed: int) -> Source:
    if isinstance(clients, Dataset):
        raise InputError("The clients are a single data set. Pass a list, with one per client.")
    stack = _Stack()
    sizes = []
    for client, dataset in enumerate(clients):
        with seeded_globals(stream(seed, "read client", client=client), torch.device("cpu")):
            sizes.append(stack.read(dataset, f"Client {client}"))
    if not any(sizes):
        raise InputError("No client has any rows. Pass at least one data set that is not empty.")
    test_rows = 0
    if test is not None:
        with seeded_globals(stream(seed, "read test set"), torch.device("cpu")):
            test_rows = stack.read(test, "The test set")
        if not test_rows:
            raise InputError("The test set has no rows. Pass None to hold out clients' rows.")
    x, y = torch.cat(stack.inputs), torch.cat(stack.labels)
    names, owners = tuple(map(str, range(len(sizes)))), np.repeat(np.arange(len(sizes)), sizes)
    return Source(Resident(x, y), numbered_classes(y), test_rows, client_names=names, owners=owners)


class _Stack:
    """Checked blocks of rows, all with inputs like the first."""

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self.labels: list[Tensor] = []

    def read(self, dataset: Dataset, owner: str) -> int:
        """Add the rows of `dataset`, and say how many there were."""
        rows = 0
        try:
            for x, y in _blocks(dataset):
                self._add(x, y)
                rows += len(x)
        except _BadRow as error:
            raise InputError(f"{owner}, row {rows + error.row}: {error}") from error
        except Exception as error:
            raise InputError(f"{owner}, row {rows}: cannot be read ({describe(error)}).") from error
        return rows

    def _add(self, x: Tensor, y: Tensor) -> None:
        first = self.inputs[0] if self.inputs else x
        if x.shape[1:] != first.shape[1:]:
            raise _BadRow(
                f"the input has shape {tuple(x.shape[1:])}, but earlier ones have "
                f"{tuple(first.shape[1:])}. Resize or pad them to one shape."
            )
        if x.dtype != first.dtype:
            raise _BadRow(
                f"the input is {x.dtype}, but earlier ones are {first.dtype}. "
                "Convert them to one type."
            )
        _refuse(~x.isfinite(), "the input holds NaN or infinity. Fill in or remove such values.")
        self.labels.append(_class_labels(y))
        self.inputs.append(x)


class _BadRow(Exception):
    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row  # within its block


def _blocks(dataset: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Inputs and labels on the CPU: all at once where that is possible, else a row at a time."""
    # Not a subclass, which may transform its rows.
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        x, y = dataset.tensors
        if len(x):
            yield x.detach().cpu(), y.detach().cpu()
        return
    iterable = isinstance(dataset, IterableDataset)
    for item in dataset if iterable else (dataset[row] for row in range(len(dataset))):
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise _BadRow("the item is not a pair. A data set must yield (input, label).")
        yield _copy(item[0], "input")[None], _copy(item[1], "label")[None]


def _copy(value: Any, role: str) -> Tensor:
    """A copy, because a data set may fill the same buffer for every row."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    try:
        # torch refuses the negative strides of a flipped array.
        return torch.tensor(value.copy() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _BadRow(
            f"the {role} is a {type(value).__name__} that torch cannot make a tensor of. "
            "Have the data set yield tensors, arrays or numbers."
        ) from error


def _class_labels(y: Tensor) -> Tensor:
    if y.numel() != len(y):
        raise _BadRow(
            f"the label has shape {tuple(y.shape[1:])}. Give one class number, not a one-hot row."
        )
    if y.is_floating_point() or y.is_complex():
        raise _BadRow(f"the label is {y.dtype}. Give class numbers as integers, e.g. by .long().")
    y = y.flatten().long()
    _refuse(y < 0, "the label is negative. Number the classes from 0.")
    _refuse(y >= MAX_CLASSES, f"the label is {MAX_CLASSES:,} or more. Number the classes from 0.")
    return y


def _refuse(faults: Tensor, message: str) -> None:
    if faults.any():
        rows = faults.reshape(len(faults), -1).any(dim=1)
        raise _BadRow(message, row=int(rows.nonzero()[0]))
