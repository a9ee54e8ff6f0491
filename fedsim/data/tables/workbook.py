"""An Excel sheet as separated text, since it has the same titles and totals as a CSV file."""

import csv
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import iterparse

from openpyxl.reader.excel import ExcelReader
from openpyxl.worksheet.cell_range import CellRange

from fedsim.data.tables import limits
from fedsim.data.tables.record import Record
from fedsim.data.tables.spelling import find_name
from fedsim.data.wording import listed, quoted
from fedsim.errors import InputError, describe


def read_sheet(path: Path, name: str | None, record: Record) -> tuple[str, io.StringIO]:
    """The sheet's title, and a line for each of its rows."""
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:  # about styles
            reader = ExcelReader(file, read_only=True, data_only=True)
            size = sum(member.file_size for member in reader.archive.infolist())
            limits.check(path, size, limits.EXCEL_BYTES, "unpacked bytes")
            reader.read()
            sheet = _pick_sheet(reader.wb, name, path, record)
            rows = list(_rows(sheet))
            members = {each.name: link.target for each, link in reader.parser.find_sheets()}
            with reader.archive.open(members[sheet.title]) as xml:
                merged, uncomputed = _merged_and_uncomputed(xml)
    except InputError:
        raise
    except Exception as error:  # openpyxl raises whatever its parsers do
        raise InputError(f"{path} is not a sound Excel workbook: {describe(error)}.") from error
    if uncomputed:
        what = "Formulas with no saved value, taken as missing"
        cure = "Open the workbook in a spreadsheet program and save it."
        record.add(what, f"{path}, cell {uncomputed[0]}", len(uncomputed), cure)
    width, text = max(map(len, rows), default=0), io.StringIO()
    limits.check(path, width * len(rows), limits.CELLS, "cells")
    for row in filter(None, rows):
        row += [""] * (width - len(row))
    for cells in merged:
        _fill_down(rows, cells)
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerows(row or [""] * width for row in rows)
    text.seek(0)
    return sheet.title, text


def _pick_sheet(book: Any, name: str | None, path: Path, record: Record) -> Any:
    if name is not None:
        if found := find_name(name, book.sheetnames):
            return book[found]
        if len(book.sheetnames) > 1:
            raise InputError(f"data.sheet: {path} has no {name!r}, only {listed(book.sheetnames)}.")
        record.add(f"Workbooks whose only sheet is not called {quoted(name)}", str(path))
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


def _merged_and_uncomputed(xml: IO[bytes]) -> tuple[list[CellRange], list[str]]:
    """openpyxl tells of these only if it holds an object for every cell, in two copies."""
    merged, uncomputed = [], []
    for _, element in iterparse(xml):
        space, _, tag = element.tag.rpartition("}")
        if tag == "mergeCell":
            merged.append(CellRange(element.get("ref")))
        elif tag == "row":
            element.clear()
        elif tag == "c" and element.find(f"{space}}}f") is not None:
            value = element.findtext(f"{space}}}v")
            is_text = element.get("t") == "inlineStr" or (element.get("t") == "str" and value == "")
            if not (value or is_text):
                uncomputed.append(element.get("r", "?"))
    return merged, uncomputed


def _fill_down(rows: list[list[str]], cells: CellRange) -> None:
    """A merged cell holds for each row beside it. Across columns it is a title, and stays one."""
    top, *below = rows[cells.min_row - 1 : cells.max_row] or [[]]
    if (column := cells.min_col - 1) < len(top):
        for row in filter(None, below):
            row[column] = top[column]
