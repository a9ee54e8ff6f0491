"""Rows to predict for. They need no label, and none is left out."""

from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from fedsim.data.tables.columns import renamed, require, with_header_replaced
from fedsim.data.tables.features import encode, note_unknown
from fedsim.data.tables.files import find_files
from fedsim.data.tables.formats import read_table
from fedsim.data.tables.kinds import read_column
from fedsim.data.tables.record import Record
from fedsim.data.tables.schema import Schema
from fedsim.data.tables.table import Table, is_missing
from fedsim.data.wording import quoted

if TYPE_CHECKING:
    from fedsim.experiment.tables import TableSettings


def read_new_rows(
    source: str, schema: Schema, settings: "TableSettings"
) -> list[tuple[Table, Tensor]]:
    """Each file, and its inputs."""
    record = Record()
    used = [feature.name for feature in schema.features]
    names = schema.columns or [*used, schema.label.name]
    unlabelled = [name for name in names if name != schema.label.name]
    found = []
    for file in find_files(source, "DATA"):
        table = read_table(file, names, settings, record)
        if settings.columns or names[0] == "column 0":
            for choice in (names, unlabelled):
                (table,) = with_header_replaced({"source": [table]}, choice)["source"]
        table = renamed(table, names, unlabelled, used)
        require(table, used, names)
        columns = {
            f.name: read_column(table, f.name, f.type, settings, record) for f in schema.features
        }
        table = replace(table, columns=columns)
        note_unknown(table, schema.features, record)
        for feature in schema.features:
            if feature.type != "category" and not feature.flag_missing:
                what = f"Missing values of {quoted(feature.name)}, filled in"
                record.add_rows(what, table, is_missing(columns[feature.name]))
        found.append((table, encode(columns, schema.features, str(file))))
    record.tell()
    return found
