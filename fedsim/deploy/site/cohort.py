"""A site's table as the values of a cohort table, and its exact figures less the small counts."""

import math
from collections.abc import Callable

import numpy as np

from fedsim.data.federation import Indices
from fedsim.data.tables.categories import positions
from fedsim.data.tables.schema import Column, Label
from fedsim.data.tables.table import Cells, Text
from fedsim.deploy.cohort import FEWEST, ExactFigures, Layout


def values_of(layout: Layout, cells: Callable[[str], Cells], rows: Indices) -> np.ndarray:
    codes = (codes_of(column, cells(column.name))[rows] for column in layout.columns)
    numbers = (np.asarray(cells(column.name))[rows] for column in layout.numbers)
    return np.column_stack([np.zeros(len(rows)), *codes, *numbers])


def codes_of(column: Column, cells: Cells) -> Indices:
    """A category that the schema lacks counts as missing, as it does for the model."""
    if column.type != "category":
        return -np.isnan(np.asarray(cells)).astype(np.int64)
    found = positions(Text.of(cells), column.categories).clip(min=-1)
    if isinstance(column, Label) and column.positive:
        return np.append(np.isin(column.categories, column.positive), -1)[found]
    return found


def exact_figures(layout: Layout, values: np.ndarray, persons: Indices | None) -> ExactFigures:
    units = np.arange(len(values)) if persons is None else persons
    codes = values[:, : 1 + len(layout.columns)].T.astype(np.int64)
    bins = [codes[0], *(codes[1:] + 1)]
    counts = [_counts(*each, units) for each in zip(bins, layout.counts.lengths, strict=True)]
    moments = [_moments(values[:, place], units) for place in layout.places_of_numbers]
    return ExactFigures(counts=counts, moments=moments)


def _counts(bins: Indices, length: int, units: Indices) -> list[int | None]:
    """The rows add up to a known number, so a small count never goes missing alone."""
    if len(np.unique(units)) < FEWEST:
        return [None] * length
    pairs = np.unique(np.stack([bins, units]), axis=1)
    behind = np.bincount(pairs[0], minlength=length)
    is_hidden = (behind > 0) & (behind < FEWEST)
    if is_hidden.any():
        for place in np.argsort(behind, kind="stable"):
            if is_hidden.sum() > 1 and len(np.unique(units[is_hidden[bins]])) >= FEWEST:
                break
            is_hidden[place] |= behind[place] > 0
    counts = np.bincount(bins, minlength=length).tolist()
    return [None if hides else count for count, hides in zip(counts, is_hidden, strict=True)]


def _moments(cells: np.ndarray, units: Indices) -> tuple[float, float] | None:
    """The mean of a column that is nearly constant would count the few that differ."""
    numbers, units = cells[is_known := ~np.isnan(cells)], units[is_known]
    if len(np.unique(units)) < FEWEST:
        return None
    distinct, counts = np.unique(numbers, return_counts=True)
    if len(distinct) == 1:
        return float(distinct[0]), 0.0
    is_usual = numbers == distinct[counts.argmax()]
    fewest = FEWEST if len(distinct) == 2 else 1  # of two values, the mean counts both
    if len(np.unique(units[~is_usual])) < FEWEST or len(np.unique(units[is_usual])) < fewest:
        return None
    deviation = float(numbers.std(ddof=1))
    digits = 2 - math.floor(math.log10(deviation or 1))
    return round(float(numbers.mean()), digits), round(deviation, digits)
