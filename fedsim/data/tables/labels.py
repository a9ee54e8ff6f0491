"""The column to predict: its classes or its scale, and labels that training never saw."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedsim.data.checks import check_unknown_labels
from fedsim.data.tables import limits
from fedsim.data.tables.categories import UNKNOWN, learn_categories, positions
from fedsim.data.tables.record import Record
from fedsim.data.tables.schema import Label
from fedsim.data.tables.spelling import value_key
from fedsim.data.tables.table import Cells, Numbers, Table, Text
from fedsim.data.wording import listed, quoted
from fedsim.errors import InputError

_MOST_NUMBERED_CLASSES = 20


def are_classes(numbers: Numbers) -> bool:
    """Whether numbers stand for classes, as two values do, or a few whole ones that repeat."""
    numbers = numbers[~np.isnan(numbers)]
    distinct = pd.unique(numbers)
    is_few = len(distinct) <= min(_MOST_NUMBERED_CLASSES, max(3, len(numbers) / 2))
    return len(distinct) <= 2 or (is_few and not (distinct % 1).any())


def learn_classes(name: str, cells: Text, positive: Sequence[Any] | None, place: str) -> Label:
    if (count := np.count_nonzero(cells.counts())) > limits.CLASSES:
        raise InputError(
            f"data.label: {quoted(name)} has {count:,} values in {place}, and there can be at most "
            f"{limits.CLASSES:,} classes. Is it the right column?"
        )
    classes = learn_categories(cells)
    if len(classes) < 2:
        raise InputError(
            f"data.label: {quoted(name)} has only one class in {place}, {listed(classes)}, so "
            "there is nothing to learn. Add rows of another, or name another column."
        )
    chosen = find_positive(classes, positive or (), name)
    if len(chosen) == len(classes):
        raise InputError(f"data.positive: that is every label of {quoted(name)}. Leave some out.")
    return Label(name=name, type="category", categories=classes, positive=chosen)


def find_positive(classes: list[str], positive: Sequence[Any], name: str) -> list[str]:
    keys = set(map(value_key, classes))
    if absent := [str(value) for value in positive if value_key(value) not in keys]:
        raise InputError(
            f"data.positive: {quoted(name)} has no label {listed(absent)}, only {listed(classes)}."
        )
    return [label for label in classes if value_key(label) in set(map(value_key, positive))]


def without_unknown(table: Table, label: Label, known_to: str, record: Record) -> Table:
    if label.type == "number":
        return table
    cells = Text.of(table.columns[label.name])
    unknown = positions(cells, label.categories) == UNKNOWN
    if count := int(unknown.sum()):
        place, names = table.place(int(unknown.argmax())), learn_categories(cells[unknown])
        check_unknown_labels(place, count, len(table), names, label.categories, known_to)
    record.add_rows(f"Rows with a label that {known_to} lacks, left out", table, unknown, cells)
    return replace(table, columns=table.columns | {label.name: cells}).keeping(~unknown)


def encode_labels(cells: Cells, label: Label) -> Tensor:
    if not isinstance(cells, Text):
        return torch.from_numpy((cells - label.shift) / label.scale).float()[:, None]
    found = positions(cells, label.categories)
    if label.positive:
        found = np.isin(label.categories, label.positive).astype(found.dtype)[found]
    return torch.from_numpy(found).long()
