"""Reading separated text. Python checks each row's shape, and pandas' C reader does the rest.

pandas alone would pad a short row in silence, and cannot say on which line a row was.
"""

import csv
import io
import re
import warnings
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd

from fedsim.data.tables import limits
from fedsim.data.tables.layout import Row, find_layout, find_separator, is_note, is_total
from fedsim.data.tables.numbers import decimal_mark
from fedsim.data.tables.record import Record
from fedsim.data.tables.spelling import MISSING, NO_NUMBER, counted, quoted, tidy
from fedsim.data.tables.table import Cells, Table, Text
from fedsim.errors import InputError

Line = tuple[int, str, int]  # a row's line number, text and number of cells

_SAMPLE_ROWS, _FOOTER_ROWS = 100, 10
_ORDINARY_NUMBER = re.compile(r"[+-]?(?!0[0-9])[0-9]{0,15}([.,][0-9]+)?([eE][+-]?[0-9]+)?")


def read_delimited(
    path: Path,
    text: Iterator[str],
    names: Sequence[str],
    has_header: bool | None,
    decimal: str | None,
    record: Record,
    unit: str = "line",
) -> Table:
    """`text` gives the lines of `path`, and `names` are columns that it is expected to have."""
    where = f"{path}, {unit}"
    separator, lines = _split(text, path)
    head = list(islice(lines, _SAMPLE_ROWS))
    if not head:
        raise InputError(f"{path}: the file is empty.")
    limits.check(path, max(count for _, _, count in head), limits.COLUMNS, "columns")
    rows = [_cells(line, separator) for _, line, _ in head]
    layout = find_layout(rows, names, has_header)
    header = None if layout.header is None else rows[layout.header]
    for at in range(layout.start):
        if at != layout.header and not re.match('(?i)"?sep=|```', head[at][1]):
            record.add("Lines above the data, left out", f"{where} {head[at][0]}")
    sample = [row for row in rows[layout.start :] if len(row) >= layout.width]
    # Columns past these have no name and no value, so a row may lack them.
    needed = max(map(_length, [header] if header else sample), default=layout.width)

    body, numbers = io.BytesIO(), array("q")
    header_line = None if layout.header is None else head[layout.header][1]
    data = _without_footer(chain(head[layout.start :], lines), separator, needed, where, record)
    for number, line, count in data:
        if line == header_line:
            record.add("Repeated headers, left out", f"{where} {number}")
            continue
        if count != layout.width:
            line = _fitted(
                _cells(line, separator), needed, layout.width, f"{where} {number}", separator
            )
        body.write(line.encode())
        numbers.append(number)
        if not len(numbers) % 4096:
            limits.check(path, len(numbers) * layout.width, limits.CELLS, "cells")
    if not numbers:
        raise InputError(f"{path}: the file has a header, but no rows below it.")

    seen = decimal_mark(islice(chain.from_iterable(sample), 2000))
    decimal = seen or decimal
    columns = _parse(body, separator, layout.width, sample, decimal)
    named = _named(columns, header, needed, path)
    return Table(path, named, np.array(numbers), header is not None, decimal, unit)


def _split(text: Iterator[str], path: Path) -> tuple[str, Iterator[Line]]:
    first = list(islice(text, _SAMPLE_ROWS))
    separator = find_separator([line for line in first if line.strip()] or [""])
    text = chain(first, text)
    if separator == " ":
        text = (" ".join(line.split()) + "\n" for line in text)
    return separator, _rows(text, separator, path)


def _rows(text: Iterator[str], separator: str, path: Path) -> Iterator[Line]:
    """The rows that are not blank. One with a line break in quotes takes several lines."""
    blank, number = f'{separator} \t\n"\xa0\x1a\0', 0
    dialect = csv.reader((), delimiter=separator, skipinitialspace=True).dialect
    for line in text:
        number += 1
        if "\0" in line:
            line = line.replace("\0", "")
        if line[:1] in blank and not line.strip(blank):
            continue
        if '"' not in line:
            yield number, line, line.count(separator) + 1
            continue
        taken = [line]
        try:
            count = len(next(csv.reader(_taking(text, taken), dialect)))
            if len(taken) > 1:  # else a lost quote would swallow rows, up to the next one
                next(csv.reader(taken, dialect, strict=True))
        except csv.Error:
            raise InputError(
                f'{path}, line {number}: a quote (") opens here and is not closed, or its cell is '
                "too long. Close or remove it."
            ) from None
        yield number, "".join(taken).replace("\0", ""), count
        number += len(taken) - 1


def _taking(text: Iterator[str], taken: list[str]) -> Iterator[str]:
    yield taken[0]
    for line in text:
        taken.append(line)
        yield line
    raise csv.Error


def _without_footer(
    lines: Iterator[Line], separator: str, width: int, where: str, record: Record
) -> Iterator[Line]:
    last: list[Line] = []
    while more := list(islice(lines, 4096)):
        last += more
        yield from last[:-_FOOTER_ROWS]
        del last[:-_FOOTER_ROWS]
    footer = []
    while len(last) > 1:
        row = _cells(last[-1][1], separator)
        if not (is_note(row, width) or is_total(row)):
            break
        footer.append(last.pop())
    for number, line, _ in reversed(footer):
        if not line.startswith("```"):
            record.add("Totals and notes below the data, left out", f"{where} {number}")
    yield from last


def _fitted(row: Row, needed: int, width: int, place: str, separator: str) -> str:
    if len(row) < needed or _length(row) > width:
        cure = "Add those that are missing" if len(row) < needed else "Quote any that hold one"
        raise InputError(
            f"{place}: the row has {counted(len(row), 'cell')}, but the table has {width:,} "
            f"columns, separated by {separator!r}. {cure}, or remove the row."
        )
    line = io.StringIO()
    csv.writer(line, delimiter=separator, lineterminator="\n").writerow(
        (row + [""] * width)[:width]
    )
    return line.getvalue()


def _parse(
    body: io.BytesIO, separator: str, width: int, sample: Iterable[Row], decimal: str | None
) -> list[Cells]:
    # Codes such as 007 stay text, and so do whole numbers too long for a float.
    words = {
        at
        for at, cells in enumerate(zip(*sample, strict=False))
        if any(cell not in NO_NUMBER and not _ORDINARY_NUMBER.fullmatch(cell) for cell in cells)
    }
    body.seek(0)
    with body, warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # a word far down among numbers
        frame = pd.read_csv(
            body,
            sep=separator,
            names=range(width),
            index_col=False,
            dtype={at: object for at in words if at < width},
            decimal="," if decimal == "," != separator else ".",
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            na_values={at: [""] if at in words else MISSING for at in range(width)},
        )
    columns = (frame.pop(at) for at in range(width))
    return [c.to_numpy(np.float64) if c.dtype.kind in "iuf" else Text.of(c) for c in columns]


def _named(columns: list[Cells], header: Row | None, needed: int, path: Path) -> dict[str, Cells]:
    named: dict[str, Cells] = {}
    for at, cells in enumerate(columns):
        name = tidy(header[at]).removeprefix("# ") if header else ""
        is_empty = not cells.values if isinstance(cells, Text) else np.isnan(cells).all()
        if is_empty and not name and (header or at >= needed):
            continue
        name = name or f"{'unnamed' if header else 'column'} {at}"
        if name in named:
            raise InputError(f"{path}: two columns are called {quoted(name)}. Rename one of them.")
        named[name] = cells
    return named


def _cells(line: str, separator: str) -> Row:
    if '"' not in line:
        return [cell.strip() for cell in line.split(separator)]
    reader = csv.reader(io.StringIO(line), delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def _length(row: Row) -> int:
    """Without the empty cells at its end."""
    return next((at + 1 for at in reversed(range(len(row))) if row[at]), 0)
