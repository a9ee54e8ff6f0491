"""Learning each column's scale or categories, and turning rows into a model's inputs."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedsim.data.tables import limits
from fedsim.data.tables.categories import UNKNOWN, learn_categories, positions
from fedsim.data.tables.record import Record
from fedsim.data.tables.schema import Feature, Kind
from fedsim.data.tables.table import Cells, Numbers, Table, Text, is_missing
from fedsim.data.tables.threads import in_threads
from fedsim.data.wording import quoted
from fedsim.errors import InputError

_BLOCK = 2**20  # inputs that are filled at once, so that they stay in the cache


def learn_feature(name: str, kind: Kind, cells: Cells) -> Feature | None:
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

    in_threads(fill, range(0, rows, step))
    return torch.from_numpy(x)


def note_unknown(table: Table, features: Sequence[Feature], record: Record) -> None:
    for feature in features:
        if isinstance(cells := table.columns[feature.name], Text):
            unknown = positions(cells, feature.categories) == UNKNOWN
            what = f"Cells of {quoted(feature.name)} in no known category, taken as missing"
            record.add_rows(what, table, unknown, cells)
