"""Reading each file's cells as their types, and leaving out the rows that cannot be used."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fedsim.data.checks import OF_STRANGERS
from fedsim.data.federation import Indices
from fedsim.data.paths import client_names
from fedsim.data.source import UNDEALT
from fedsim.data.tables.categories import learn_categories, positions
from fedsim.data.tables.kinds import read_column, read_words
from fedsim.data.tables.record import Record
from fedsim.data.tables.roles import Roles
from fedsim.data.tables.schema import Kind
from fedsim.data.tables.table import Table, Text, is_missing, joined
from fedsim.data.wording import quoted
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.experiment.tables import TableSettings


def usable_rows(
    table: Table, roles: Roles, label_kind: Kind, settings: "TableSettings", record: Record
) -> Table:
    kinds = roles.features | {roles.label: label_kind}
    if roles.weight in table.columns:
        kinds[roles.weight] = "number"
    columns = {name: read_column(table, name, k, settings, record) for name, k in kinds.items()}
    gaps = {"Rows with no label, left out": is_missing(columns[roles.label])}
    if roles.client in table.columns:  # "NA" may well be a site
        columns[roles.client] = read_words(table.columns[roles.client], {"", "?"})
        gaps["Rows with no client, left out"] = is_missing(columns[roles.client])
    if settings.drop_incomplete:
        gaps["Incomplete rows, left out"] = np.any([is_missing(c) for c in columns.values()], 0)
    kept = np.ones(len(table), dtype=bool)
    for what, rows in gaps.items():
        record.add_rows(what, table, rows & kept)
        kept &= ~rows
        if not kept.any():
            cause = what.partition(",")[0].lower()
            record.add("Files with no usable row", f"{table.path} ({cause})")
            break
    return replace(table, columns=columns).keeping(kept)


def find_owners(
    own: Sequence[Table], separate: Sequence[Sequence[Table]], column: str | None, record: Record
) -> tuple[tuple[str, ...], Indices]:
    """The clients, and each row's. Held-out rows that name none are left to be dealt out."""
    cells = joined(_owner_cells(own, column))
    names = learn_categories(cells) if column else cells.values
    owners = [positions(cells, names).astype(np.int64)]
    for tables in separate:
        for table, part in zip(tables, _held_out_owners(tables, column, names), strict=True):
            if part is None:
                owners.append(np.full(len(table), UNDEALT))
                continue
            found = positions(part, names)
            record.add_rows(OF_STRANGERS, table, found < 0, part)
            owners.append(np.where(found < 0, len(names), found))
    return tuple(names), np.concatenate(owners)


def find_weights(own: Sequence[Table], column: str, rows: int) -> Tensor:
    """Rows past the clients' own are never trained on, and weigh 1."""
    for table in own:
        weights = np.asarray(table.columns[column])
        if not (is_sound := weights >= 0).all():
            row = int(is_sound.argmin())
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
