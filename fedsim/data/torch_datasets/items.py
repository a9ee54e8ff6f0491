"""The items of torch data sets as checked tensors, read at once or when a batch asks for them."""

import hashlib
import logging
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from fedsim.data.checks import (
    BadRow,
    check_inputs,
    checked_labels,
    float_type,
    mask_labels,
    naming_rows,
    refuse,
)
from fedsim.data.examples import SAME_DRAWS, Block, Moment, OnDemand, Resident
from fedsim.data.federation import Indices, Target
from fedsim.inputs import Inputs, each_input
from fedsim.randomness import seeded_globals, stream
from fedsim.user_code import describe_located

logger = logging.getLogger(__name__)

FIRST_LOOK = 16  # rows, for the shapes and to check the listed labels
LABEL_SAMPLE = 1000  # rows, for the number of classes when nothing else gives it
MASK_SAMPLE = 100
_LABEL_KEYS = ("labels", "label")  # Hugging Face's


class Collator:
    """Makes blocks of rows, and holds every row to the shapes and types of the first."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[tuple[int, ...], Any]] = {}

    def stack(self, items: Iterable[Any]) -> Block | None:
        """None if there are no items."""
        inputs: list[Any] = []
        labels: list[Tensor] = []
        try:
            for item in items:
                x, y = item_tensors(item)
                self._compare(x, y, row_axes=0)
                inputs.append(x)
                labels.append(y.reshape(1) if y.numel() == 1 else y)
        except BadRow as error:
            raise BadRow(str(error), len(inputs)) from error
        except Exception as error:
            raise BadRow(f"cannot be read ({describe_located(error)}).", len(inputs)) from error
        if not inputs:
            return None
        if isinstance(inputs[0], Tensor):
            return _checked(torch.stack(inputs), torch.stack(labels))
        columns = {key: torch.stack([x[key] for x in inputs]) for key in inputs[0]}
        return _checked(columns, torch.stack(labels))

    def accept(self, x: Inputs, y: Tensor) -> Block:
        """Rows that are stacked already."""
        self._compare(x, y, row_axes=1)
        return _checked(each_input(lambda t: t.detach().cpu(), x), y.detach().cpu())

    def _compare(self, x: Inputs, y: Tensor, row_axes: int) -> None:
        named = {"input": x} if isinstance(x, Tensor) else {f"input {k!r}": x[k] for k in x}
        found: dict[str, Any] = {n: (tuple(t.shape[row_axes:]), t.dtype) for n, t in named.items()}
        shape = y.shape[row_axes:]
        kind = "a float" if y.is_floating_point() else "an integer"
        found["label"] = (() if shape.numel() == 1 else tuple(shape), kind)
        first = self._first = self._first or found
        if found == first:
            return
        if found.keys() != first.keys():
            raise BadRow(
                f"the item has {', '.join(found)}, but earlier ones have {', '.join(first)}. "
                "Give every item the same parts."
            )
        name = next(name for name in found if found[name] != first[name])
        if found[name][0] != first[name][0]:
            raise BadRow(
                f"the {name} has shape {found[name][0]}, but earlier ones have {first[name][0]}. "
                "Resize or pad them to one shape. Text may differ in length if its items have "
                "input_ids and attention_mask, and do not come from an IterableDataset."
            )
        raise BadRow(
            f"the {name} is {found[name][1]}, but the first is {first[name][1]}. "
            "Convert them to one type."
        )


def _checked(x: Inputs, y: Tensor) -> Block:
    check_inputs(x)
    return x, checked_labels(y, float_type(x))


def item_tensors(item: Any) -> Block:
    if isinstance(item, Mapping) and (key := next((k for k in _LABEL_KEYS if k in item), None)):
        item = {name: value for name, value in item.items() if name != key}, item[key]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise BadRow(
            "the item is not a pair. A data set must yield (input, label), or a dict with 'labels'."
            + " A causal language model's are its input_ids."
            * (isinstance(item, Mapping) and "input_ids" in item)
        )
    x, y = item
    if not isinstance(x, Mapping):
        return _copy(x, "input"), _copy(y, "label")
    if not x or not all(isinstance(key, str) for key in x):
        raise BadRow("the input is a dict that is empty, or has a key that is not a string.")
    return {key: _copy(value, f"input {key!r}") for key, value in x.items()}, _copy(y, "label")


def _copy(value: Any, role: str) -> Tensor:
    """A copy, because a data set may fill the same buffer for every row."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    try:
        # torch refuses the negative strides of a flipped array.
        return torch.tensor(value.copy() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadRow(
            f"the {role} is a {type(value).__name__} that torch cannot make a tensor of. "
            "Have the data set yield only tensors, arrays or numbers."
        ) from error


class LazyRows:
    """Several data sets, end to end. They are named as errors should name them."""

    def __init__(self, datasets: Mapping[str, Any], collator: Collator, seed: int) -> None:
        self._names, self._datasets = list(datasets), list(datasets.values())
        self._starts = np.cumsum([0, *map(len, self._datasets)])
        self._collator, self._seed = collator, seed
        self.count = int(self._starts[-1])

    def read(self, rows: Indices, moment: Moment | None = None) -> Block:
        """A row's random draws follow from the seed, the row and the moment alone."""
        distinct, places = np.unique(rows, return_inverse=True)  # padding repeats rows
        with (
            seeded_globals(stream(self._seed, "read"), torch.device("cpu")),
            naming_rows(lambda index: self.place(distinct[index])),
        ):
            block = self._collator.stack(self._items(distinct, moment))
        assert block is not None
        return Resident(*block).take(torch.from_numpy(places))

    def place(self, row: int) -> str:
        home = np.searchsorted(self._starts, row, side="right") - 1
        return f"{self._names[home]}, row {row - self._starts[home]}"

    def listed_labels(self, floats: torch.dtype) -> Tensor | None:
        """What the data sets' `targets` or `labels` say, if each has usable ones."""
        seen: dict[int, Tensor] = {}
        try:
            parts = [_listed(dataset, seen) for dataset in self._datasets if len(dataset)]
            return checked_labels(torch.cat(parts), floats)
        except (BadRow, LookupError, TypeError, ValueError, RuntimeError):
            return None

    def _items(self, rows: Indices, moment: Moment | None) -> Iterator[Any]:
        homes = np.searchsorted(self._starts, rows, side="right") - 1
        for home, row in zip(homes.tolist(), (rows - self._starts[homes]).tolist(), strict=True):
            place = (
                "" if moment == SAME_DRAWS else f"{self._seed} {moment} {self._names[home]} {row}"
            )
            key = hashlib.shake_128(place.encode())
            python, numpy, own = np.frombuffer(key.digest(12), np.uint32).tolist()
            random.seed(python)
            np.random.seed(numpy)
            torch.default_generator.manual_seed(own)
            yield self._datasets[home][row]


@dataclass(frozen=True)
class Survey:
    """What a few rows tell about all."""

    rows: LazyRows
    sample: Resident
    labels: Tensor | None

    @property
    def seen_labels(self) -> Tensor:
        return self.sample.y if self.labels is None else self.labels

    def examples(self, target: Target) -> OnDemand:
        def read(rows: Indices, moment: Moment | None) -> Block:
            x, y = self.rows.read(rows, moment)
            if target.kind in ("class", "tokens", "pixels"):
                with naming_rows(lambda index: self.rows.place(rows[index])):
                    refuse(
                        (mask_labels(y, target.outputs) if y.ndim > 2 else y) >= target.outputs,
                        f"the label is beyond the {target.outputs:,} classes that were expected. "
                        "Give their number in data.num_classes.",
                    )
            return x, y

        signature = Resident(torch.tensor(self.rows.count), self.seen_labels).digest()
        return OnDemand(read, self.rows.count, self.labels, signature + self.sample.digest())


def survey(rows: LazyRows, num_classes: int | None) -> Survey:
    def sample_of(size: int) -> tuple[Indices, Resident]:
        chosen = stream(0, "survey").choice(rows.count, min(size, rows.count), replace=False)
        chosen.sort()
        return chosen, Resident(*rows.read(chosen))

    chosen, sample = sample_of(FIRST_LOOK)
    has_numbers = sample.y.is_floating_point()
    labels = rows.listed_labels(sample.y.dtype if has_numbers else torch.float32)
    if labels is not None and not _same(labels[chosen], sample.y):
        logger.warning("A data set's `targets` or `labels` are not what it yields, and go unused.")
        labels = None
    if labels is None and not (has_numbers or num_classes) and len(chosen) < rows.count:
        chosen, sample = sample_of(LABEL_SAMPLE if sample.y.ndim < 3 else MASK_SAMPLE)
        if len(chosen) < rows.count:
            logger.info(
                "The number of classes comes from a sample of %s of %s rows. "
                "data.num_classes would set it.",
                *(f"{len(chosen):,}", f"{rows.count:,}"),
            )
    return Survey(rows, sample, sample.y if len(chosen) == rows.count else labels)


def _same(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(a, b)


def _listed(dataset: Any, seen: dict[int, Tensor]) -> Tensor:
    """`seen` spares converting a list again for each of the many subsets that share it."""
    if id(dataset) in seen:
        return seen[id(dataset)]
    if isinstance(dataset, Subset):
        labels = _listed(dataset.dataset, seen)[torch.as_tensor(dataset.indices)]
    elif isinstance(dataset, ConcatDataset):
        labels = torch.cat([_listed(part, seen) for part in dataset.datasets])
    elif isinstance(dataset, TensorDataset):
        labels = dataset.tensors[-1].detach().cpu()
    else:
        listed: Any = getattr(dataset, "targets", getattr(dataset, "labels", None))
        labels = listed.cpu() if isinstance(listed, Tensor) else torch.tensor(np.asarray(listed))
    if len(labels) != len(dataset):
        raise ValueError("not a label for each row")
    seen[id(dataset)] = labels
    return labels
