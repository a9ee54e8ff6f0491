"""From table files to a source, which learns its scaling once the training rows are known."""

import logging
import re
import zlib
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedsim.data.checks import OF_STRANGERS
from fedsim.data.examples import Resident
from fedsim.data.federation import Indices
from fedsim.data.partitioning.hold_out import hash_rows
from fedsim.data.paths import client_names
from fedsim.data.persons import UNKNOWN, hash_persons
from fedsim.data.source import UNASSIGNED, Source
from fedsim.data.tables import summary
from fedsim.data.tables.categories import (
    find_name,
    fold,
    learn_categories,
    positions,
    spellings,
    value_key,
)
from fedsim.data.tables.column_types import infer_kind, read_column, read_words
from fedsim.data.tables.columns import (
    Roles,
    common_names,
    find_roles,
    renamed,
    require,
    resolve,
    respelt,
    roles_in_schema,
    with_header_replaced,
)
from fedsim.data.tables.features import (
    are_classes,
    encode,
    encode_labels,
    learn_classes,
    learn_features,
    learn_flags,
    moments,
    note_unknown,
    without_unknown,
)
from fedsim.data.tables.files import find_files, find_sets
from fedsim.data.tables.formats import read_table
from fedsim.data.tables.scales import TableScales
from fedsim.data.tables.schema import Kind, Label, Schema, read_schema, target_of
from fedsim.data.tables.settings import TableSettings
from fedsim.data.tables.table import Cells, Notes, Table, Text, is_missing, joined
from fedsim.errors import InputError, listed, quoted

logger = logging.getLogger(__name__)

Sets = dict[str, list[Table]]  # the clients' files under "source", then "validation" and "test"

_EMPTY_AS_NO = "If an empty cell means no, write that in it."


@dataclass(frozen=True)
class _Reading:
    place: str
    tables: list[Table]
    names: list[str]
    roles: Roles
    labels: list[Label]
    supplied: Schema | None
    notes: Notes

    def column(self, name: str) -> Cells:
        return joined([table.columns[name] for table in self.tables])


def load_table(place: str, settings: TableSettings, by_cell: bool = False) -> Source:
    """With `by_cell` and a schema, the settings say how cells are written, and no cell does."""
    notes = Notes()
    try:
        return _load(place, settings, by_cell, notes)
    finally:  # what was left out may explain a refusal
        notes.log()


def _load(place: str, settings: TableSettings, by_cell: bool, notes: Notes) -> Source:
    supplied = read_schema(Path(settings.schema)) if settings.schema else None
    sets, names = read_sets(place, settings, supplied, by_cell, notes)
    if supplied:
        roles = roles_in_schema(supplied, sets["source"], names, settings)
    else:
        roles = find_roles(sets["source"], names, settings)
    _check_columns(sets, names, roles, is_strict=not supplied)
    _check_keys_apply([table for tables in sets.values() for table in tables], roles, settings)

    first = roles.labels[0]
    kind = roles.label_kind or infer_kind([t.columns[first] for t in sets["source"]], settings)
    if kind == "date":
        raise InputError(f"data.label: {quoted(first)} holds dates. Name another column.")
    labels, as_written = supplied.labels if supplied else [], sets["source"]
    for key, tables in sets.items():
        sets[key] = [_usable_rows(table, roles, kind, settings, notes) for table in tables]
        if not any(map(len, sets[key])):
            raise InputError(f"data.{key}: {tables[0].path} has no row that can be used.")
        if not labels:
            labels = _learn_labels(sets[key], roles, settings, place)
            kind = labels[0].type
        known_to = "the schema" if supplied else "training"
        for label in labels:
            sets[key] = [without_unknown(table, label, known_to, notes) for table in sets[key]]

    own, *separate = sets.values()
    tables = [table for tables in sets.values() for table in tables]
    reading = _Reading(place, tables, names, roles, labels, supplied, notes)
    clients, owners = None, None
    if len(own) > 1 or settings.client_column is not None:
        clients, owners = _find_owners(own, separate, roles.client, notes)
    y = encode_labels(reading.column, labels)
    source = Source(
        Resident(torch.empty(len(y), 0), y),
        target_of(labels),
        test_rows=sum(map(len, sets.get("test", ()))),
        validation_rows=sum(map(len, sets.get("validation", ()))),
        client_names=clients,
        owners=owners,
        weights=_find_weights(own, roles.weight, len(y)) if roles.weight else None,
        hashes=partial(_hashes, reading, sum(map(len, own))),
        inferred=tuple(notes.inferred.values()) if supplied else (),
        persons=_find_persons(tables, roles.person) if roles.person else None,
    )
    summary.log_files(sets, clients)
    if not supplied:
        summary.note_spellings(own, [*roles.labels, *roles.features, roles.client], notes)
        typed = {resolve(column, names, "data.types", own[0]) for column in settings.types or ()}
        kinds = roles.features | {label.name: label.type for label in labels}
        summary.log_codes(as_written, [n for n in kinds if kinds[n] == "number" and n not in typed])
    return replace(source, fit=partial(_fit, source, reading))


def read_sets(
    place: str, settings: TableSettings, supplied: Schema | None, by_cell: bool, notes: Notes
) -> tuple[Sets, list[str]]:
    """The files, with the same names for the same columns, and those names."""
    files = find_sets(place, settings.validation, settings.test)
    given = settings.columns or (supplied.columns if supplied else None)
    in_schema = [each.name for each in (*supplied.features, *supplied.labels)] if supplied else []
    named = [settings.client_column, settings.weight_column, settings.person_column]
    named = [*settings.label_columns, *named]
    expected = given or in_schema or [name for name in named if isinstance(name, str)]
    schema = supplied if by_cell else None
    own = files.pop("source")
    sets = {"source": [read_table(file, expected, settings, notes, schema) for file in own]}
    names = common_names(sets["source"], given)
    if supplied and not sets["source"][0].has_header and not given:
        raise InputError(
            f"{sets['source'][0].path} has no header. Name its columns in the schema's "
            '"columns", or in data.columns.'
        )
    if supplied:
        names = respelt(names, in_schema)
    for key, held_out in files.items():
        sets[key] = [read_table(file, names, settings, notes, schema) for file in held_out]
    if settings.columns:
        header = common_names(sets["source"], None)
        sets = {key: [with_header_replaced(t, header, names) for t in sets[key]] for key in sets}
    return {key: [renamed(t, names) for t in tables] for key, tables in sets.items()}, names


def _check_columns(sets: Sets, names: list[str], roles: Roles, is_strict: bool) -> None:
    known = set(names)
    for key, tables in sets.items():
        extra = [roles.client, roles.weight, roles.person] if key == "source" else []
        for table in tables:
            require(table, [*roles.labels, *roles.features, *filter(None, extra)], names)
            others = [n for n in table.columns if n not in known and n not in roles.left_out]
            if others and key == "source" and is_strict:
                raise InputError(
                    f"{table.path} has columns that other files lack: {listed(others)}. Give all "
                    "files the same columns, or list these in data.drop."
                )
            roles.left_out.update(dict.fromkeys(others, "not in the clients' files"))


def _check_keys_apply(tables: list[Table], roles: Roles, settings: TableSettings) -> None:
    """With a schema it is no error: the same keys then serve sites whose files differ."""
    sheets = [table.sheet for table in tables if table.sheet is not None]
    has_sheet = any(find_name(settings.sheet or "", [title]) for title in sheets)
    no_sheet = (
        f"the workbooks have only {listed(sorted(set(sheets)))}"
        if sheets
        else "no file is a workbook"
    )
    idle = {
        "sheet": not has_sheet and no_sheet,
        "header": all(table.is_parquet for table in tables) and "Parquet files name their columns",
        "day_first": "date" not in roles.features.values() and "no column is read as dates",
    }
    for key, cause in idle.items():
        if cause and getattr(settings, key) is not None:
            if not settings.schema:
                raise InputError(f"data.{key}: it does not apply, as {cause}. Remove the key.")
            logger.warning("data.%s has no effect, as %s.", key, cause)


def _learn_labels(
    own: list[Table], roles: Roles, settings: TableSettings, place: str
) -> list[Label]:
    columns = {name: joined([table.columns[name] for table in own]) for name in roles.labels}
    if len(columns) > 1:
        return learn_flags(columns, settings.positive, place)
    ((name, cells),) = columns.items()
    if (
        isinstance(cells, Text)
        or settings.positive
        or (not roles.label_kind and are_classes(cells))
    ):
        return [learn_classes(name, Text.of(cells), settings.positive, place)]
    if cells.min() == cells.max():
        raise InputError(f"data.label: {quoted(name)} is {cells[0]:g} in all of {place}.")
    return [Label(name=name, type="number")]


def _hashes(reading: _Reading, rows: int) -> np.ndarray:
    """By what the cells mean, so that neither a file's format nor its spelling matters."""

    def values(name: str) -> np.ndarray:
        if isinstance(cells := reading.column(name)[:rows], Text):
            digests = [zlib.crc32(value_key(value).encode()) for value in cells.values]
            return np.array([*digests, -1])[cells.codes]
        return np.where(np.isnan(cells), np.inf, cells)

    columns = map(values, reading.roles.features)
    # A learnt schema leaves constant columns out, and should then give the same rows as here.
    varying = (c for c in columns if reading.supplied or c.min() < c.max())
    return np.broadcast_to(hash_rows(varying), rows)


def _fit(source: Source, reading: _Reading, train: Indices) -> Source:
    reading = replace(
        reading, notes=deepcopy(reading.notes)
    )  # a comparison fits once for each seed
    columns = {name: reading.column(name) for name in reading.roles.features}
    schema = reading.supplied or _learn_schema(reading, columns, train)
    used = {feature.name for feature in schema.features}
    constant = {name: "the same in every training row" for name in columns if name not in used}
    left_out = reading.roles.left_out | constant
    for table in reading.tables:
        note_unknown(table, schema.features, reading.notes)
    x = encode(columns, schema.features, reading.place)
    y = encode_labels(reading.column, schema.labels)
    summary.log_columns(schema, left_out, is_supplied=reading.supplied is not None)
    summary.log_untrained(schema.target, y.numpy(), train)
    reading.notes.log()
    read = {
        "files": len(reading.tables),
        "rows": len(y),
        "columns_left_out": left_out,
        "notes": dict(reading.notes.counts),
    }
    return replace(
        source,
        examples=Resident(x, y),
        target=schema.target,
        schema=schema.to_dict(bool(reading.supplied)) | {"read": read},
        open_scales=TableScales(schema, bool(reading.supplied), reading.column, reading.place),
    )


def _learn_schema(reading: _Reading, columns: dict[str, Cells], train: Indices) -> Schema:
    labels, features = reading.labels, learn_features(reading.roles.features, columns, train)
    if not features:
        raise InputError(
            f"{reading.place}: no column is left to learn from. Apart from the label, they are "
            "dropped, empty, constant, identifiers or free text. data.types keeps one that varies."
        )
    if (label := labels[0]).type == "number":
        labels = [label.model_copy(update=moments(np.asarray(reading.column(label.name))[train]))]
    return Schema.of(labels, features, reading.names)


def _usable_rows(
    table: Table, roles: Roles, label_kind: Kind, settings: TableSettings, notes: Notes
) -> Table:
    kinds = roles.features | dict.fromkeys(roles.labels, label_kind)
    if roles.weight in table.columns:
        kinds[roles.weight] = "number"
    columns = {name: read_column(table, name, k, settings, notes) for name, k in kinds.items()}
    lacking = "no label" if len(roles.labels) == 1 else "a missing label"
    unlabelled = np.any([is_missing(columns[name]) for name in roles.labels], axis=0)
    gaps = {f"Rows with {lacking}, left out": unlabelled}
    if roles.client in table.columns:  # "NA" may well be a site
        columns[roles.client] = read_words(table.columns[roles.client], {"", "?"})
        gaps["Rows with no client, left out"] = is_missing(columns[roles.client])
    if roles.person in table.columns:
        columns[roles.person] = _read_persons(table, roles.person, settings, notes)
        gaps["Rows with no person, left out"] = is_missing(columns[roles.person])
    if settings.drop_incomplete:
        gaps["Incomplete rows, left out"] = np.any([is_missing(c) for c in columns.values()], 0)
    kept = np.ones(len(table), dtype=bool)
    for what, rows in gaps.items():
        cure = _EMPTY_AS_NO * (rows is unlabelled and len(roles.labels) > 1)
        notes.add_rows(what, table, rows & kept, cure=cure)
        kept &= ~rows
        if not kept.any():
            cause = what.partition(",")[0].lower()
            notes.add("Files with no usable row", f"{table.path} ({cause})")
            break
    return replace(table, columns=columns).keeping(kept)


def _find_owners(
    own: Sequence[Table], separate: Sequence[Sequence[Table]], column: str | None, notes: Notes
) -> tuple[tuple[str, ...], Indices]:
    """The clients, and each row's. Held-out rows that name none are left to be dealt out."""
    cells = joined(_owner_cells(own, column))
    names = learn_categories(cells) if column else cells.values
    owners = [positions(cells, names).astype(np.int64)]
    for tables in separate:
        for table, part in zip(tables, _held_out_owners(tables, column, names), strict=True):
            if part is None:
                owners.append(np.full(len(table), UNASSIGNED))
                continue
            found = positions(part, names)
            notes.add_rows(OF_STRANGERS, table, found < 0, part)
            owners.append(np.where(found < 0, len(names), found))
    return tuple(names), np.concatenate(owners)


def _read_persons(table: Table, column: str, settings: TableSettings, notes: Notes) -> Cells:
    cells = table.columns[column]
    if not isinstance(cells, Text) and (is_rounded := np.abs(cells) >= 2**53).any():
        raise InputError(
            f"{table.place(int(is_rounded.argmax()))}: {quoted(column)} is too long for a float, "
            "so two persons could be taken for one. Put a letter before each identifier."
        )
    if not isinstance(cells, Text):
        _refuse_fractions(cells % 1 > 0, table, column)
    cells = Text.of(read_column(table, column, "category", settings, notes))
    if merged := [group for group in spellings(cells) if len(group) > 1]:
        what = f"Values of {quoted(column)} with several spellings, taken as one person"
        notes.add(what, f"{table.path} ({listed(merged[0])})", len(merged))
    return cells


def _refuse_fractions(rows: np.ndarray, table: Table, column: str) -> None:
    if rows.any():
        raise InputError(
            f"{table.place(int(rows.argmax()))}: {quoted(column)} has a fraction, so 1.1 and 1.10 "
            "would be one person. Put a letter before each identifier."
        )


def _find_persons(tables: Sequence[Table], column: str) -> Indices:
    """By what the cells mean, as categories are matched. A separate set may name none."""
    decimals: dict[str, str] = {}  # of each fraction, as it was first written in any file

    def is_ambiguous(value: str, key: str) -> bool:
        if not re.fullmatch(r"-?\d+\.\d+", key):
            return False
        written = fold(value).partition(".")[2]
        return decimals.setdefault(key, written) != written

    def of(table: Table) -> Indices:
        if column not in table.columns:
            return np.full(len(table), UNKNOWN)
        cells = Text.of(table.columns[column])
        keys = list(map(value_key, cells.values))
        ambiguous = list(map(is_ambiguous, cells.values, keys))
        _refuse_fractions(cells.spread(ambiguous, False), table, column)
        return hash_persons(keys)[cells.codes]

    return np.concatenate([of(table) for table in tables])


def _find_weights(own: Sequence[Table], column: str, rows: int) -> Tensor:
    """Rows past the clients' own are never trained on, and weigh 1."""
    for table in own:
        weights = np.asarray(table.columns[column])
        if not (is_valid := weights >= 0).all():
            row = int(is_valid.argmin())
            found = "missing" if np.isnan(weights[row]) else f"{weights[row]:g}"
            raise InputError(
                f"{table.place(row)}: the weight in {quoted(column)} is {found}. Give it a number "
                "from 0 up."
            )
    weights = joined([table.columns[column] for table in own])
    if not weights.any():
        raise InputError(f"data.weight_column: {quoted(column)} is 0 in every row.")
    return torch.from_numpy(np.pad(weights, (0, rows - len(weights)), constant_values=1)).float()


def _held_out_owners(
    tables: Sequence[Table], column: str | None, clients: Sequence[str]
) -> Sequence[Text | None]:
    """None for a file that names no owners. Files' names count only if one is a client's."""
    if column:
        return [Text.of(t.columns[column]) if column in t.columns else None for t in tables]
    parts = _owner_cells(tables, None)
    is_named = any((positions(part, clients) >= 0).any() for part in parts)
    return parts if is_named else [None] * len(tables)


def _owner_cells(tables: Sequence[Table], column: str | None) -> list[Text]:
    if column:
        return [Text.of(table.columns[column]) for table in tables]
    names = client_names([table.path for table in tables])
    return [Text(np.zeros(len(t), np.int32), [n]) for t, n in zip(tables, names, strict=True)]


def read_new_rows(
    source: str, schema: Schema, settings: TableSettings, ids: Sequence[str] = ()
) -> list[tuple[Table, Tensor, dict[str, list[str]]]]:
    """Each file, its inputs, and its columns `ids` as they are written."""
    notes = Notes()
    used = [feature.name for feature in schema.features]
    labels = [label.name for label in schema.labels]
    names = schema.columns or [*used, *labels]
    unlabelled = [name for name in names if name not in labels]

    def read(file: Path, notes: Notes, is_all_text: bool) -> Table:
        table = read_table(file, names, settings, notes, is_all_text=is_all_text)
        if settings.columns or names[0] == "column 0":
            for choice in (names, unlabelled):
                table = with_header_replaced(table, list(table.columns), choice)
        return renamed(table, names, unlabelled, used)

    found = []
    for file in find_files(source, "DATA"):
        table = read(file, notes, False)
        require(table, used, names)
        # Read apart, since a column may be both an identifier and one of the model's numbers.
        written = read(file, Notes(), True) if ids else table
        kept = {name: _as_written(written, name) for name in ids}
        columns = {
            f.name: read_column(table, f.name, f.type, settings, notes) for f in schema.features
        }
        table = replace(table, columns=columns)
        note_unknown(table, schema.features, notes)
        for feature in schema.features:
            if feature.type != "category" and not feature.flag_missing:
                what = f"Missing values of {quoted(feature.name)}, filled in"
                notes.add_rows(what, table, is_missing(columns[feature.name]))
        found.append((table, encode(columns, schema.features, str(file)), kept))
    notes.log()
    return found


def _as_written(table: Table, column: str) -> list[str]:
    cells = Text.of(table.columns[resolve(column, list(table.columns), "--id", table)])
    return np.array([*cells.values, ""], dtype=object)[cells.codes].tolist()
