"""Matching columns across files by name, and giving each its role: label, client or feature."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedsim.data.tables.categories import find_name, name_key
from fedsim.data.tables.column_types import infer_kind, is_identifier
from fedsim.data.tables.features import find_positive
from fedsim.data.tables.schema import Kind, Label, Schema
from fedsim.data.tables.settings import TableSettings
from fedsim.data.tables.table import Table, is_missing
from fedsim.errors import InputError, counted, listed, quoted, suggestion

logger = logging.getLogger(__name__)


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


def with_header_replaced(table: Table, header: list[str], names: list[str]) -> Table:
    """If the files' `header` is mostly other names, `names` stand for those, in order."""
    shared = set(map(name_key, header)).intersection(map(name_key, names))
    if not table.has_header or len(header) != len(names) or 2 * len(shared) > len(names):
        return table
    new, columns = dict(zip(header, names, strict=True)), renamed(table, header).columns
    return replace(table, columns={new.get(name, name): columns[name] for name in columns})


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
            cure = _nearest(column, names)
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


def _nearest(name: str, names: Sequence[str]) -> str:
    hint = suggestion(name, names)
    return hint if hint.startswith("Did") else f"Choose from: {listed(names, 30)}."


@dataclass(frozen=True)
class Roles:
    labels: list[str]
    client: str | None
    weight: str | None
    features: dict[str, Kind]
    left_out: dict[str, str]  # and why
    label_kind: Kind | None  # if it was given, or follows from there being several
    person: str | None


def find_roles(tables: Sequence[Table], names: list[str], settings: TableSettings) -> Roles:
    if settings.label is None:
        raise InputError(
            "data.label: a table needs this key, the column to predict. "
            f"Choose from: {listed(names, 30)}."
        )
    first = tables[0]
    labels = [resolve(column, names, "data.label", first) for column in settings.label_columns]
    if twice := [name for name, count in Counter(labels).items() if count > 1]:
        raise InputError(f"data.label: {quoted(twice[0])} is there twice. Remove one.")
    client, weight = _client_and_weight(first, names, labels, settings)
    person = _person(first, names, [*labels, weight], settings)
    everywhere = list(dict.fromkeys([*names, *(name for t in tables for name in t.columns)]))
    dropped = [resolve(column, everywhere, "data.drop", first) for column in settings.drop or ()]
    types = {resolve(c, names, "data.types", first): t for c, t in (settings.types or {}).items()}
    are_several = len(labels) > 1
    for label in labels:
        if label in dropped:
            raise InputError(f"data.drop: {quoted(label)} is the label. Remove it from the list.")
        kind = types.get(label)
        if kind == "date" or (kind == "number" and (settings.positive or are_several)):
            raise InputError(f'data.types: the label {quoted(label)} should be a "category" here.')

    features: dict[str, Kind] = {}
    left_out = dict.fromkeys(dropped, "in data.drop")
    for name in names:
        if name in (*labels, client, weight, person) or name in left_out:
            continue
        parts = [table.columns[name] for table in tables if name in table.columns]
        kind = types.get(name) or infer_kind(parts, settings)
        if all(is_missing(part).all() for part in parts):
            left_out[name] = "empty"
        elif name not in types and is_identifier(name, kind, parts):
            left_out[name] = "an identifier or free text"
        else:
            features[name] = kind
    label_kind = "category" if are_several else types.get(labels[0])
    return Roles(labels, client, weight, features, left_out, label_kind, person)


def roles_in_schema(
    schema: Schema, tables: Sequence[Table], names: list[str], settings: TableSettings
) -> Roles:
    """The settings may repeat what the schema says, but not contradict it."""
    first, labels = tables[0], [label.name for label in schema.labels]
    features = {feature.name: feature.type for feature in schema.features}
    site = settings.client_column
    if len(tables) == 1 and isinstance(site, str) and not find_name(site, list(first.columns)):
        logger.warning("%s has no column %r, so it is taken as one client's.", first.path, site)
        settings = settings.model_copy(update={"client_column": None})
    client, weight = _client_and_weight(first, names, labels, settings)
    person = _person(first, names, [*labels, weight], settings)
    kinds = features | {label.name: label.type for label in schema.labels}
    named = [resolve(column, names, "data.label", first) for column in settings.label_columns]
    conflicts = {
        "label": named and named != labels,
        "positive": settings.positive and not _has_positive(schema.labels, settings.positive),
        "client_column": client and features.get(client, "category") != "category",
        "weight_column": weight and features.get(weight, "number") != "number",
        "person_column": person in features,
        "drop": any(_known(column, names) in kinds for column in settings.drop or ()),
        "types": any(
            kinds.get(_known(c, names), t) != t for c, t in (settings.types or {}).items()
        ),
    }
    for key, is_in_conflict in conflicts.items():
        if is_in_conflict:
            raise InputError(
                f"data.{key}: {settings.schema} says otherwise. Remove the key, or edit the schema."
            )
    used = {*kinds, client, weight, person}
    unused = (name for table in tables for name in table.columns if name not in used)
    left_out = dict.fromkeys(unused, "not in the schema")
    return Roles(labels, client, weight, features, left_out, schema.labels[0].type, person)


def _has_positive(labels: Sequence[Label], positive: Sequence[Any]) -> bool:
    """Whether these values, and no others, are the positive ones of each label."""
    categories = [category for label in labels for category in label.categories]
    chosen = set(find_positive(categories, positive, labels[0].name))
    return all(
        chosen.intersection(label.categories) == set(label.positive or label.categories[1:2])
        for label in labels
    )


def _person(
    table: Table, names: list[str], taken: list[str | None], settings: TableSettings
) -> str | None:
    if settings.person_column is None:
        return None
    if (found := resolve(settings.person_column, names, "data.person_column", table)) in taken:
        raise InputError(
            f"data.person_column: {quoted(found)} is the label or the weight. Name another column."
        )
    return found


def _client_and_weight(
    table: Table, names: list[str], labels: list[str], settings: TableSettings
) -> tuple[str | None, str | None]:
    found = []
    for key in ("client_column", "weight_column"):
        column = getattr(settings, key)
        found.append(None if column is None else resolve(column, names, f"data.{key}", table))
        if (label := found[-1]) is not None and label in labels:
            raise InputError(f"data.{key}: {quoted(label)} is the label. Name another column.")
    if found[0] and found[0] == found[1]:
        raise InputError(f"data.weight_column: {quoted(found[0])} names the clients. Name another.")
    return found[0], found[1]


def _known(column: str | int, names: list[str]) -> str:
    if isinstance(column, str):
        return find_name(column, names) or ""
    return names[column] if -len(names) <= column < len(names) else ""
