"""Learning a column's categories, and finding its cells among them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedsim.data.tables.spelling import value_key, value_order
from fedsim.data.tables.table import Text

UNKNOWN = -2  # the position of a cell in no category. That of a missing one is -1.


def spellings(cells: Text) -> list[list[str]]:
    """The spellings of each category. The most common come first, in both."""
    counts = cells.counts()
    groups: dict[str, list[int]] = {}
    for code in sorted(
        np.flatnonzero(counts).tolist(), key=lambda c: (-counts[c], cells.values[c])
    ):
        groups.setdefault(value_key(cells.values[code]), []).append(code)
    ranked = sorted(groups.values(), key=lambda codes: -sum(counts[code] for code in codes))
    return [[cells.values[code] for code in codes] for codes in ranked]


def learn_categories(cells: Text, most: int | None = None) -> list[str]:
    return sorted((group[0] for group in spellings(cells)[:most]), key=value_order)


def positions(cells: Text, categories: Sequence[str]) -> NDArray[np.int32]:
    """An exact match comes first, so a schema can keep "a" and "A" apart."""
    exact = {name: at for at, name in enumerate(categories)}
    is_exact = all(value in exact for value in cells.values)
    alike = {} if is_exact else {value_key(name): at for name, at in exact.items()}
    found = [exact[v] if v in exact else alike.get(value_key(v), UNKNOWN) for v in cells.values]
    return cells.spread(found, -1)
