"""Opening a file as what it is, whatever its name says: text, a workbook or Parquet."""

import csv
import gzip
import io
import re
import warnings
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import iterparse

import numpy as np

from fedsim.data.tables import limits
from fedsim.data.tables.categories import find_name, tidy
from fedsim.data.tables.delimited import Expected, read_delimited
from fedsim.data.tables.schema import Schema
from fedsim.data.tables.settings import TableSettings
from fedsim.data.tables.table import Cells, Notes, Table, Text
from fedsim.errors import InputError, describe, listed, quoted
from fedsim.files import GZIP_MAGIC
from fedsim.limits import check_memory
from fedsim.text import find_encoding

_OTHER_FORMATS = re.compile(r"(?i)\s*(<!doctype|<html|<\?xml|\[?\{)")
_TEXT_TYPES = ("string", "large_string")


def read_table(
    path: Path,
    names: Sequence[str],
    settings: TableSettings,
    notes: Notes,
    schema: Schema | None = None,
    is_all_text: bool = False,
) -> Table:
    """`names` are columns that the file is expected to have.

    Given a `schema`, it is read `by_cell`, and all but the columns of numbers as text.
    """
    expected = Expected(names, settings.header, settings.decimal, schema, is_all_text)
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"PAR1":
            return replace(_read_parquet(path, notes), by_cell=expected.by_cell)
        if start == b"\xd0\xcf\x11\xe0" or path.suffix.lower() == ".ods":
            raise InputError(
                f"{path}: .xls, .ods and locked workbooks cannot be read. Save it as .xlsx or CSV."
            )
        if start == b"PK\x03\x04":
            title, text = _read_sheet(path, settings.sheet, notes)
            return replace(read_delimited(path, text, expected, notes, "row"), sheet=title)
        return _read_text(path, start.startswith(GZIP_MAGIC), expected, notes)
    except UnicodeError as error:
        raise InputError(f"{path}: {error}.") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or describe(error)
        raise InputError(f"{path} cannot be read: {cause}.") from error


def _read_text(path: Path, is_packed: bool, expected: Expected, notes: Notes) -> Table:
    opened: Any = partial(gzip.open if is_packed else open, path)
    with opened("rb") as file:
        if (encoding := find_encoding(file)) == "cp1252":
            file.seek(0)
            _note_windows_1252(file.read(), path, expected, notes)
    with opened("rt", encoding=encoding) as text:
        if _OTHER_FORMATS.match(text.read(4096)):
            raise InputError(f"{path} is not a table. Save it as CSV, Excel or Parquet.")
        text.seek(0)
        return read_delimited(path, text, expected, notes)


def _note_windows_1252(content: bytes, path: Path, expected: Expected, notes: Notes) -> None:
    if not content.isascii():
        cure = "If its letters come out wrong, save it as UTF-8."
        notes.add("Files read as Windows-1252", str(path), cure=cure)
    if expected.by_cell and not content.decode("utf-8", "ignore").isascii():
        what = f"{path} is partly UTF-8, so some cells decide how the others are read"
        notes.infer("data.source", what, "Save all of it as UTF-8.")


def _read_parquet(path: Path, notes: Notes) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns: dict[str, Cells] = {}
    try:
        # As a dictionary, a long text that is repeated in every row is held once.
        texts = [field.name for field in pq.read_schema(path) if str(field.type) in _TEXT_TYPES]
        with pq.ParquetFile(path, read_dictionary=texts) as file:
            rows, width = file.metadata.num_rows, len(file.schema_arrow)
            limits.check(path, width, limits.COLUMNS, "columns")
            limits.check(path, rows * width, limits.CELLS, "cells")
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            size = sum(group.total_byte_size for group in groups)
            check_memory(path, max(size, 8 * rows * width), "its cells", limits.CURE)
            table = file.read()
        for name, column in zip(map(tidy, table.column_names), table.columns, strict=True):
            if name in columns:
                raise InputError(f"{path}: two columns are called {name!r}. Rename one of them.")
            if pa.types.is_nested(column.type):
                notes.add("Columns of lists or records, left out", f"{path} ({name!r})")
            else:
                columns[name] = _arrow_cells(column)
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a valid Parquet file: {describe(error)}.") from error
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


def _read_sheet(path: Path, name: str | None, notes: Notes) -> tuple[str, io.StringIO]:
    """Its title, and its rows as separated text, since it has titles and totals as CSV has."""
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.worksheet.cell_range import CellRange

    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:  # about styles
            reader = ExcelReader(file, read_only=True, data_only=True)
            size = sum(member.file_size for member in reader.archive.infolist())
            limits.check(path, size, limits.EXCEL_BYTES, "unpacked bytes")
            reader.read()
            sheet = _pick_sheet(reader.wb, name, path, notes)
            rows, width = [], 0
            for row in _rows(sheet):  # a few stray cells may span billions
                rows.append(row)
                width = max(width, len(row))
                limits.check(path, width * len(rows), limits.CELLS, "or more cells")
            members = {each.name: link.target for each, link in reader.parser.find_sheets()}
            with reader.archive.open(members[sheet.title]) as xml:
                ranges, uncomputed = _merged_and_uncomputed(xml)
            merged = list(map(CellRange, ranges))
    except InputError:
        raise
    except Exception as error:  # openpyxl raises whatever its parsers do
        raise InputError(f"{path} is not a valid Excel workbook: {describe(error)}.") from error
    if uncomputed:
        what = "Formulas with no saved value, taken as missing"
        cure = "Open the workbook in a spreadsheet program and save it."
        notes.add(what, f"{path}, cell {uncomputed[0]}", len(uncomputed), cure)
    text = io.StringIO()
    for row in filter(None, rows):
        row += [""] * (width - len(row))
    for cells in merged:
        _fill_down(rows, cells)
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerows(row or [""] * width for row in rows)
    text.seek(0)
    return sheet.title, text


def _pick_sheet(book: Any, name: str | None, path: Path, notes: Notes) -> Any:
    if name is not None:
        if found := find_name(name, book.sheetnames):
            return book[found]
        if len(book.sheetnames) > 1:
            raise InputError(f"data.sheet: {path} has no {name!r}, only {listed(book.sheetnames)}.")
        notes.add(f"Workbooks whose only sheet is not called {quoted(name)}", str(path))
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    tables = [sheet for sheet in visible if any(len(row) > 1 for row in _rows(sheet))]
    if len(tables) > 1:
        titles = listed(sheet.title for sheet in tables)
        raise InputError(f"{path}: the sheets {titles} all hold data. Name one in data.sheet.")
    return (tables or visible)[0]


def _rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs store wrong ones
    for values in sheet.iter_rows(values_only=True):
        row = list(map(_as_text, values))
        while row and not row[-1]:
            row.pop()
        yield row


def _as_text(value: Any) -> str:
    text = "" if value is None else " ".join(str(value).split())
    # Beside text with decimal commas, 1.234 would be read as a thousand.
    return f"{text}0" if type(value) is float and text[-4:-3] == "." and "e" not in text else text


def _merged_and_uncomputed(xml: IO[bytes]) -> tuple[list[str], list[str]]:
    """openpyxl tells of these only if it holds an object for every cell, in two copies."""
    merged, uncomputed = [], []
    for _, element in iterparse(xml):
        space, _, tag = element.tag.rpartition("}")
        if tag == "mergeCell":
            merged.append(element.get("ref", ""))
        elif tag == "row":
            element.clear()
        elif tag == "c" and element.find(f"{space}}}f") is not None:
            value = element.findtext(f"{space}}}v")
            is_text = element.get("t") == "inlineStr" or (element.get("t") == "str" and value == "")
            if not (value or is_text):
                uncomputed.append(element.get("r", "?"))
    return merged, uncomputed


def _fill_down(rows: list[list[str]], cells: Any) -> None:
    """A merged cell holds for each row beside it. Across columns it is a title, and stays one."""
    top, *below = rows[cells.min_row - 1 : cells.max_row] or [[]]
    if (column := cells.min_col - 1) < len(top):
        for row in filter(None, below):
            row[column] = top[column]
