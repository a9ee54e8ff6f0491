"""Opening a file as what it is, whatever its name says: text, a workbook or Parquet."""

import codecs
import gzip
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim.data.tables import limits
from fedsim.data.tables.delimited import Expected, read_delimited
from fedsim.data.tables.record import Record
from fedsim.data.tables.schema import Schema
from fedsim.data.tables.spelling import tidy
from fedsim.data.tables.table import Cells, Table, Text
from fedsim.errors import InputError, describe

if TYPE_CHECKING:
    from fedsim.experiment.tables import TableSettings


def read_table(
    path: Path,
    names: Sequence[str],
    settings: "TableSettings",
    record: Record,
    schema: Schema | None = None,
) -> Table:
    """`names` are columns that the file is expected to have.

    Given a `schema`, it is read `by_cell`, and all but the columns of numbers as text.
    """
    expected = Expected(names, settings.header, settings.decimal, schema)
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"PAR1":
            return replace(_read_parquet(path, record), by_cell=expected.by_cell)
        if start == b"\xd0\xcf\x11\xe0" or path.suffix.lower() == ".ods":
            raise InputError(
                f"{path}: .xls, .ods and locked workbooks cannot be read. Save it as .xlsx or CSV."
            )
        if start == b"PK\x03\x04":
            return _read_workbook(path, settings.sheet, expected, record)
        return _read_text(path, start.startswith(b"\x1f\x8b"), expected, record)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or describe(error)
        raise InputError(f"{path} cannot be read: {cause}.") from error


def _read_workbook(path: Path, sheet: str | None, expected: Expected, record: Record) -> Table:
    from fedsim.data.tables.workbook import read_sheet  # imports openpyxl

    title, text = read_sheet(path, sheet, record)
    table = read_delimited(path, text, expected, record, "row")
    return replace(table, sheet=title)


def _read_text(path: Path, is_packed: bool, expected: Expected, record: Record) -> Table:
    opener: Any = gzip.open if is_packed else open
    with opener(path, "rb") as file:
        encodings = _encodings(file.read(4096), path)
    for encoding in encodings:
        attempt = Record()
        try:
            with opener(path, "rt", encoding=encoding) as text:
                table = read_delimited(path, text, expected, attempt)
        except UnicodeError:
            continue
        if encoding == "cp1252":
            cure = "If its letters come out wrong, save it as UTF-8."
            record.add("Files read as Windows-1252", str(path), cure=cure)
            with opener(path, "rt", encoding="utf-8", errors="ignore") as text:
                if expected.by_cell and not all(line.isascii() for line in text):
                    what = f"{path} is partly UTF-8, so some cells decide how the others are read"
                    record.infer("data.source", what, "Save all of it as UTF-8.")
        record.extend(attempt)
        return table
    raise InputError(f"{path}: the text is not in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")


def _encodings(start: bytes, path: Path) -> list[str]:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return ["utf-32"]
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ["utf-16"]
    for encoding, high_bytes in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
        if high_bytes.count(0) > 0.8 * len(high_bytes):
            return [encoding]
    is_binary = sum(0 < byte < 9 or 14 <= byte < 26 for byte in start) > len(start) / 50
    if is_binary or start.lstrip().lower().startswith(
        (b"<!doctype", b"<html", b"<?xml", b"{", b"[{")
    ):
        raise InputError(f"{path} is not a table. Save it as CSV, Excel or Parquet.")
    return ["utf-8-sig", "cp1252"]


def _read_parquet(path: Path, record: Record) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns: dict[str, Cells] = {}
    try:
        with pq.ParquetFile(path) as file:
            rows, width = file.metadata.num_rows, len(file.schema_arrow)
            limits.check(path, width, limits.COLUMNS, "columns")
            limits.check(path, rows * width, limits.CELLS, "cells")
            table = file.read()
        for name, column in zip(map(tidy, table.column_names), table.columns, strict=True):
            if name in columns:
                raise InputError(f"{path}: two columns are called {name!r}. Rename one of them.")
            if pa.types.is_nested(column.type):
                record.add("Columns of lists or records, left out", f"{path} ({name!r})")
            else:
                columns[name] = _arrow_cells(column)
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a sound Parquet file: {describe(error)}.") from error
    if not rows:
        raise InputError(f"{path}: the file has no rows.")
    return Table(path, columns, np.arange(1, rows + 1), unit="row", is_parquet=True)


def _arrow_cells(column: Any) -> Cells:
    import pyarrow as pa

    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        numbers = column.cast(pa.float64(), safe=False).to_numpy()
        if not (pa.types.is_integer(kind) and (np.abs(numbers) >= 2**53).any()):
            return numbers
        column = column.cast(pa.string())
    return Text.of(column.to_pandas())
