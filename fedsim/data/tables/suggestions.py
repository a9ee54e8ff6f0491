"""For `fedsim init`: the settings that a table probably needs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedsim.data.tables import limits
from fedsim.data.tables.categories import MISSING, name_key, value_key
from fedsim.data.tables.column_types import infer_kind, is_identifier, read_words
from fedsim.data.tables.columns import resolve
from fedsim.data.tables.loader import read_sets
from fedsim.data.tables.settings import TableSettings
from fedsim.data.tables.table import Notes, Table, Text, joined
from fedsim.errors import InputError

_LABELS = ("label", "target", "class", "y", "outcome", "diagnosis", "response", "species")
_CLIENTS = (
    *("client", "site", "hospital", "clinic", "centre", "center", "institution", "silo"),
    *("bank", "branch", "school", "user", "device"),
)
_ROWS = 100_000


def suggest_settings(source: str, given: TableSettings) -> dict[str, Any]:
    """The label and the client column, unless `given` has them."""
    if given.schema:
        return {}
    sets, names = read_sets(source, given, supplied=None, by_cell=False, notes=Notes())
    tables = sets["source"]
    taken = [
        resolve(column, names, f"data.{key}", tables[0])
        for key in ("label", "client_column", "weight_column")
        if (column := getattr(given, key)) is not None
    ]
    taken += [resolve(column, names, "data.drop", tables[0]) for column in given.drop or ()]
    free = [name for name in names if name not in taken]
    guesses = {}
    if given.client_column is None and len(tables) == 1 and (site := _client(tables[0], free)):
        guesses["client_column"] = site
        free.remove(site)
    if given.label is not None:
        return guesses
    label = _label(tables, free, given)
    return {"label": label if names[0] != "column 0" else names.index(label)} | guesses


def _client(table: Table, names: list[str]) -> str | None:
    for name in filter(table.columns.__contains__, names):
        is_named_so = name_key(name).removesuffix("id").removesuffix("name") in _CLIENTS
        if is_named_so and 2 <= len(Text.of(table.columns[name]).values) <= len(table) / 3:
            return name
    return None


def _label(tables: Sequence[Table], names: list[str], settings: TableSettings) -> str:
    """A column with one of the usual names, or else the last that could be predicted."""
    usual = [name for word in _LABELS for name in names if name_key(name) == word]
    for name in (*usual, *reversed(names)):
        parts = [table.columns[name][:_ROWS] for table in tables if name in table.columns]
        kind = infer_kind(parts, settings)
        if kind == "date" or is_identifier(name, kind, parts):
            continue
        cells = read_words(joined(list(map(Text.of, parts))), set(map(value_key, MISSING)))
        counts = cells.counts()
        distinct = np.count_nonzero(counts)
        is_filled = counts.sum() > len(cells) / 2
        if is_filled and distinct > 1 and (kind == "number" or distinct <= limits.CLASSES):
            return name
    raise InputError(
        f"{tables[0].path}: no column looks like one to predict. Add --set data.label=NAME."
    )
