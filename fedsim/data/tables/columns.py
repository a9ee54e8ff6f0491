"""Giving every file the same names for the same columns, and finding the ones that keys name."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from fedsim.data.tables.spelling import find_name, name_key
from fedsim.data.tables.table import Table
from fedsim.data.wording import counted, listed, quoted
from fedsim.errors import InputError, suggestion

if TYPE_CHECKING:
    from fedsim.experiment.tables import TableSettings


def expected_names(settings: "TableSettings") -> list[str]:
    """Those by which a header can be recognised."""
    keys = [settings.label, settings.client_column, settings.weight_column]
    return settings.columns or [key for key in keys if isinstance(key, str)]


def common_names(tables: Sequence[Table], given: list[str] | None) -> list[str]:
    """The columns' names, in the order and spelling that most files have."""
    if given:
        if len(set(given)) < len(given):
            raise InputError("data.columns: a name is there twice. Change one of them.")
        return given
    headed = [table for table in tables if table.has_header] or tables
    keys = [tuple(map(name_key, table.columns)) for table in headed]
    return list(headed[keys.index(Counter(keys).most_common(1)[0][0])].columns)


def renamed(table: Table, names: Sequence[str], *shorter: Sequence[str]) -> Table:
    """With the spellings of `names`. A file with no header may also have a `shorter` list."""
    own = list(table.columns)
    if table.has_header:
        names, shorter = respelt(own, names), ()
    for choice in (names, *shorter):
        if len(choice) == len(own):
            return replace(table, columns=dict(zip(choice, table.columns.values(), strict=True)))
    raise InputError(
        f"{table.path} has no header and {counted(len(own), 'column')}, but {len(names):,} are "
        f"expected: {listed(names)}. Give it the same columns, or a header."
    )


def with_header_replaced(sets: dict[str, list[Table]], names: list[str]) -> dict[str, list[Table]]:
    """Where files have a header that is mostly other names, `names` stand for those, in order."""
    header = common_names(sets["source"], None)
    shared = set(map(name_key, header)).intersection(map(name_key, names))
    if len(header) != len(names) or 2 * len(shared) > len(names):
        return sets
    new = dict(zip(header, names, strict=True))

    def replaced(table: Table) -> Table:
        columns = renamed(table, header).columns
        return replace(table, columns={new.get(name, name): columns[name] for name in columns})

    return {key: [replaced(t) if t.has_header else t for t in sets[key]] for key in sets}


def respelt(own: Sequence[str], names: Sequence[str]) -> list[str]:
    """`own`, with the spelling that `names` has for each."""
    spare = {name_key(name): name for name in sorted(set(names).difference(own))}
    known = set(names)
    return [name if name in known else spare.pop(name_key(name), name) for name in own]


def resolve(column: str | int, names: Sequence[str], key: str, table: Table) -> str:
    """The name of the column that a setting means."""
    if isinstance(column, str):
        if found := find_name(column, names):
            return found
        if not column.removeprefix("-").isdecimal():
            cure = nearest(column, names)
            if not table.has_header and names[0] == "column 0":
                cure = "It has no header: give a position from 0, or names in data.columns."
            raise InputError(f"{key}: {table.path} has no column {quoted(column)}. {cure}")
    if not -len(names) <= int(column) < len(names):
        raise InputError(
            f"{key}: {table.path} has no column {column}. Its positions are 0 to {len(names) - 1}."
        )
    return names[int(column)]


def require(table: Table, needed: Sequence[str], known: Collection[str]) -> None:
    if absent := [name for name in needed if name not in table.columns]:
        others = [name for name in table.columns if name not in known]
        instead = f" It has {listed(others)} instead." if others else ""
        raise InputError(
            f"{table.path} lacks the column{'s' * (len(absent) > 1)} {listed(absent)}.{instead} "
            "Give it the same columns as the other data."
        )


def nearest(name: str, names: Sequence[str]) -> str:
    hint = suggestion(name, names)
    return hint if hint.startswith("Did") else f"Choose from: {listed(names, 30)}."
