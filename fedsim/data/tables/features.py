"""Learning each column's scale or categories, and encoding rows as inputs and labels."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedsim.data.checks import check_unknown_labels
from fedsim.data.federation import Indices
from fedsim.data.tables import limits
from fedsim.data.tables.categories import UNKNOWN, learn_categories, positions, value_key
from fedsim.data.tables.schema import Feature, Kind, Label
from fedsim.data.tables.table import Cells, Notes, Numbers, Table, Text, is_missing
from fedsim.errors import InputError, listed, quoted

_MOST_NUMBERED_CLASSES = 20
_BLOCK = 2**20  # inputs that are filled at once, so that they stay in the cache


def learn_features(
    kinds: Mapping[str, Kind], columns: Mapping[str, Cells], train: Indices
) -> list[Feature]:
    with ThreadPoolExecutor(limits.THREADS) as pool:
        learnt = pool.map(lambda name: _learn(name, kinds[name], columns[name][train]), kinds)
        return [feature for feature in learnt if feature]


def _learn(name: str, kind: Kind, cells: Cells) -> Feature | None:
    """None if the cells are all the same."""
    missing = is_missing(cells)
    if missing.all():
        return None
    has_gaps = bool(missing.any())
    if isinstance(cells, Text):
        categories = learn_categories(cells, limits.CATEGORIES)
        varies = has_gaps or len(categories) > 1
        return Feature(name=name, type=kind, categories=categories) if varies else None
    numbers = cells[~missing] if has_gaps else cells
    if not has_gaps and numbers.min() == numbers.max():
        return None
    return Feature(name=name, type=kind, flag_missing=has_gaps, **moments(numbers))


def moments(numbers: Numbers) -> dict:
    """Rounded, so that the schema can be read and the rows' order does not show in it."""
    mean, deviation = float(numbers.mean()), float(numbers.std())
    if numbers.min() == numbers.max() or not deviation:
        return {"shift": float(numbers[0]), "scale": 1.0}
    digits = 6 - int(np.floor(np.log10(deviation)))
    return {"shift": round(mean, digits), "scale": round(deviation, digits)}


def encode(columns: Mapping[str, Cells], features: Sequence[Feature], place: str) -> Tensor:
    """[rows, inputs]. A missing number is 0, and a missing or unknown category is all 0."""
    rows, width = len(columns[features[0].name]), sum(feature.width for feature in features)
    limits.check(place, rows * width, limits.INPUTS, "inputs (rows times encoded columns)")
    x = np.empty((rows, width), dtype=np.float32)
    found = {
        feature.name: positions(cells, feature.categories)
        for feature in features
        if isinstance(cells := columns[feature.name], Text)
    }
    step = max(_BLOCK // width, 256)

    def fill(first: int) -> None:
        block = slice(first, first + step)
        inputs, at = np.empty(x[block].shape[::-1], dtype=np.float32), 0
        for feature in features:
            cells = columns[feature.name][block]
            if isinstance(cells, Text):
                each = np.arange(len(feature.categories))[:, None]
                inputs[at : at + len(each)] = found[feature.name][block] == each
            else:
                with np.errstate(over="ignore"):
                    inputs[at] = (cells - feature.shift) / feature.scale
                if np.isinf(inputs[at]).any():
                    raise InputError(
                        f"{place}: {quoted(feature.name)} has a value too large for its scale of "
                        f"{feature.scale:g}. Correct the value, or the schema."
                    )
            at += feature.width
            if feature.flag_missing:
                inputs[at - 1] = is_missing(cells)
        inputs[np.isnan(inputs)] = 0
        x[block] = inputs.T

    with ThreadPoolExecutor(limits.THREADS) as pool:
        list(pool.map(fill, range(0, rows, step)))
    return torch.from_numpy(x)


def note_unknown(table: Table, features: Sequence[Feature], notes: Notes) -> None:
    for feature in features:
        if isinstance(cells := table.columns[feature.name], Text):
            unknown = positions(cells, feature.categories) == UNKNOWN
            what = f"Cells of {quoted(feature.name)} in no known category, taken as missing"
            notes.add_rows(what, table, unknown, cells)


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


def learn_flags(
    columns: Mapping[str, Text], positive: Sequence[Any] | None, place: str
) -> list[Label]:
    """The labels of a multi-label table. Each column may spell its positive in its own way."""
    labels, unused = [], {value_key(value): str(value) for value in positive or ()}
    for name, cells in columns.items():
        values = learn_categories(cells, limits.CLASSES + 1)
        if len(values) > 2 and not positive:
            raise InputError(
                f"data.label: each of several labels is a yes or a no, but {quoted(name)} has "
                f"{listed(values)}. Say which count as yes in data.positive. To predict several "
                "numbers, save the arrays as an NPZ file."
            )
        keys = set(map(value_key, values))
        own = [value for value in positive or () if value_key(value) in keys]
        labels.append(learn_classes(name, cells, own or positive, place))
        unused = {key: value for key, value in unused.items() if key not in keys}
    if unused:
        raise InputError(f"data.positive: no label column has {listed(unused.values())}.")
    return labels


def find_positive(classes: list[str], positive: Sequence[Any], name: str) -> list[str]:
    keys = set(map(value_key, classes))
    if absent := [str(value) for value in positive if value_key(value) not in keys]:
        raise InputError(
            f"data.positive: {quoted(name)} has no label {listed(absent)}, only {listed(classes)}."
        )
    return [label for label in classes if value_key(label) in set(map(value_key, positive))]


def without_unknown(table: Table, label: Label, known_to: str, notes: Notes) -> Table:
    if label.type == "number":
        return table
    cells = Text.of(table.columns[label.name])
    unknown = positions(cells, label.categories) == UNKNOWN
    if count := int(unknown.sum()):
        place, names = table.place(int(unknown.argmax())), learn_categories(cells[unknown])
        check_unknown_labels(place, count, len(table), names, label.categories, known_to)
    notes.add_rows(f"Rows with a label that {known_to} lacks, left out", table, unknown, cells)
    return replace(table, columns=table.columns | {label.name: cells}).keeping(~unknown)


def encode_labels(column: Callable[[str], Cells], labels: Sequence[Label]) -> Tensor:
    each = [_encode_label(column(label.name), label) for label in labels]
    return each[0] if len(each) == 1 else torch.stack(each, dim=1).float()


def _encode_label(cells: Cells, label: Label) -> Tensor:
    if not isinstance(cells, Text):
        return torch.from_numpy((cells - label.shift) / label.scale).float()[:, None]
    found = positions(cells, label.categories)
    if label.positive:
        found = np.isin(label.categories, label.positive).astype(found.dtype)[found]
    return torch.from_numpy(found).long()
