"""For `fedsim init`: the settings that a table probably needs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim.data.tables import limits
from fedsim.data.tables.columns import common_names, expected_names, renamed, resolve
from fedsim.data.tables.files import find_files
from fedsim.data.tables.formats import read_table
from fedsim.data.tables.kinds import guess_kind, is_identifier, read_words
from fedsim.data.tables.record import Record
from fedsim.data.tables.spelling import MISSING, name_key, value_key
from fedsim.data.tables.table import Table, Text, joined
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.experiment.tables import TableSettings

_LABELS = ("label", "target", "class", "y", "outcome", "diagnosis", "response", "species")
_CLIENTS = (
    *("client", "site", "hospital", "clinic", "centre", "center", "institution", "silo"),
    *("bank", "branch", "school", "user", "device"),
)
_HELD_OUT = {"test": "test", "val": "validation", "valid": "validation", "validation": "validation"}
_ROWS = 100_000


def guess_settings(source: str, given: "TableSettings") -> dict[str, Any]:
    """Those that `given` lacks: the label, the client column, and files named as held out."""
    files = find_files(source, "DATA")
    guesses: dict[str, Any] = {}
    if own := [file for file in files if file.stem.lower() not in _HELD_OUT]:
        guesses = {_HELD_OUT[file.stem.lower()]: str(file) for file in files if file not in own}
    if not given.schema:
        tables = [read_table(f, expected_names(given), given, Record()) for f in own or files]
        names = common_names(tables, given.columns)
        tables = [renamed(table, names) for table in tables]
        client = _client_column(tables[0]) if len(tables) == 1 else None
        if given.client_column is not None:
            client = resolve(given.client_column, names, "data.client_column", tables[0])
        if given.label is None:
            label = _label(tables, [name for name in names if name != client], given)
            is_named = tables[0].has_header or given.columns
            guesses["label"] = label if is_named else names.index(label)
        elif client == resolve(given.label, names, "data.label", tables[0]):
            client = None
        guesses["client_column"] = client
    return {k: v for k, v in guesses.items() if v is not None and getattr(given, k) is None}


def _client_column(table: Table) -> str | None:
    for name, cells in table.columns.items():
        is_named_so = name_key(name).removesuffix("id").removesuffix("name") in _CLIENTS
        if is_named_so and 2 <= len(Text.of(cells).values) <= len(table) / 3:
            return name
    return None


def _label(tables: Sequence[Table], names: list[str], settings: "TableSettings") -> str:
    """A column with a telling name, or else the last that could be predicted."""
    telling = [name for word in _LABELS for name in names if name_key(name) == word]
    for name in (*telling, *reversed(names)):
        parts = [table.columns[name][:_ROWS] for table in tables if name in table.columns]
        kind = guess_kind(parts, settings)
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
