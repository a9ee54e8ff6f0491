"""Reading separated text: what lies around the data is left out, and each row must fit."""

import re
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np

from fedsim.data.tables import limits
from fedsim.data.tables.layout import Row, find_layout, find_separator, is_note, is_total
from fedsim.data.tables.lines import FOOTER_ROWS, Line, Splitter
from fedsim.data.tables.numbers import decimal_mark, is_number
from fedsim.data.tables.parsing import parse
from fedsim.data.tables.record import Record
from fedsim.data.tables.schema import Schema
from fedsim.data.tables.spelling import name_key, tidy, value_key
from fedsim.data.tables.table import Cells, Table, Text
from fedsim.data.wording import counted, quoted
from fedsim.errors import InputError

_SAMPLE_ROWS = 100


@dataclass(frozen=True)
class Expected:
    """What the settings and any schema say of a file."""

    names: Sequence[str]
    has_header: bool | None
    decimal: str | None
    schema: Schema | None  # if it is read by cell

    @property
    def by_cell(self) -> bool:
        return self.schema is not None


def read_delimited(
    path: Path, text: TextIO, expected: Expected, record: Record, unit: str = "line"
) -> Table:
    """`text` is the content of `path`."""
    where = f"{path}, {unit}"
    splitter, head = _read_head(path, text)
    rows = _with_whole_header([splitter.cells(line.text) for line in head])
    layout = find_layout(rows, expected.names, expected.has_header)
    header = None if layout.header is None else rows[layout.header]

    def leave_out(line: Line, what: str | None) -> None:
        if what:
            record.add(f"{what}, left out", f"{where} {line.number}")
        if _has_label(splitter.cells(line.text), header, expected):
            why = f"{where} {line.number} has a label, so other rows decide that it is no data"
            record.infer("data.source", why, "Remove it or, if it is data, move it to the middle.")

    for at, line in enumerate(head[: layout.start]):
        is_expected = at == layout.header or re.match('(?i)"?sep=|```', line.text)
        leave_out(line, None if is_expected else "Lines above the data")
    sample = [row for row in rows[layout.start :] if len(row) >= layout.width]
    # Columns past these have no name and no value, so a row may lack them.
    needed = max(map(_length, [header] if header else sample), default=layout.width)

    header_text = None if layout.header is None else head[layout.header].text
    after_head = head[-1].number + head[-1].text.count("\n")
    lines = chain(
        head[layout.start :], splitter.blocks(text, after_head, layout.width, header_text)
    )
    numbers = array("q")

    def checked() -> Iterator[str]:
        for line in _without_footer(lines, splitter, sample, needed, leave_out):
            if line.text == header_text:
                record.add("Repeated headers, left out", f"{where} {line.number}")
                continue
            if line.rows == 1 and _spans_rows(line, splitter.separator):
                place, cure = f"{where} {line.number}", "If it is a stray one, remove it."
                record.add("Quotes that join whole lines into one row", place, cure=cure)
                record.infer("data.source", f"a quote at {place} joins whole lines", cure)
            numbers.extend(range(line.number, line.number + line.rows))
            limits.check(path, len(numbers) * layout.width, limits.CELLS, "cells")
            is_even = line.width == layout.width
            yield line.text if is_even else _fitted(line, splitter, needed, layout.width, where)

    seen = decimal_mark(islice(chain.from_iterable(sample), 500))
    decimal = (expected.decimal or seen) if expected.by_cell else (seen or expected.decimal)
    if decimal == "," != expected.decimal:
        record.infer_decimal(path)
    texts = _text_columns(expected, header, layout.width, splitter.separator)
    columns = parse(checked(), splitter.separator, layout.width, sample, decimal, texts)
    if not numbers:
        raise InputError(f"{path}: the file has a header, but no rows below it.")
    named = _named(columns, header, needed, path)
    return Table(
        path, named, np.array(numbers), header is not None, decimal, unit, by_cell=expected.by_cell
    )


def _text_columns(expected: Expected, header: Row | None, width: int, separator: str) -> set[int]:
    """A column of numbers turns to text at its first word, so `007` would depend on the others."""
    if not (expected.by_cell and (schema := expected.schema)):
        return set()
    keys = {name_key(c.name) for c in (*schema.features, schema.label) if c.type == "number"}
    keys = set() if expected.decimal == separator else keys
    names = header or expected.names
    return set(range(width)) - {at for at, name in enumerate(names) if name_key(name) in keys}


def _has_label(row: Row, header: Row | None, expected: Expected) -> bool:
    """Only such a line would be trained on, had it another place."""
    if not (label := expected.schema and expected.schema.label):
        return False
    if row == header and name_key(label.name) in map(name_key, row):
        return False
    for names in header or (), expected.names:
        for name, cell in zip(names, row, strict=False):
            if name_key(name) == name_key(label.name):
                if label.type == "number":
                    return is_number(cell)
                return value_key(cell) in map(value_key, label.categories)
    return False


def _spans_rows(line: Line, separator: str) -> bool:
    """Whether two of its lines each have the separators of a whole row."""
    if line.text.count("\n", 0, -1) == 0:
        return False
    return sum(part.count(separator) >= line.width - 1 for part in line.text.splitlines()) > 1


def _read_head(path: Path, text: TextIO) -> tuple[Splitter, list[Line]]:
    first = list(islice(text, _SAMPLE_ROWS))
    splitter = Splitter(path, find_separator([line for line in first if line.strip()] or [""]))
    head = list(islice(splitter.rows(chain(first, text)), _SAMPLE_ROWS))
    if not head:
        raise InputError(f"{path}: the file is empty.")
    limits.check(path, max(line.width for line in head), limits.COLUMNS, "columns")
    return splitter, head


def _with_whole_header(rows: list[Row]) -> list[Row]:
    """numpy writes a # before the names, and R gives its row numbers no name."""
    first, *below = rows
    widths = set(map(len, below))
    if first[0] == "#" and widths == {len(first) - 1}:
        return [first[1:], *below]
    is_numbered = all(row[0] == str(at) for at, row in enumerate(below, 1))
    if is_numbered and widths == {len(first) + 1} and any(row[-1] for row in below):
        return [["", *first], *below]
    return rows


def _without_footer(
    lines: Iterator[Line],
    splitter: Splitter,
    sample: list[Row],
    width: int,
    leave_out: Callable[[Line, str | None], None],
) -> Iterator[Line]:
    last: deque[Line] = deque()
    for line in lines:
        last.append(line)
        if len(last) > FOOTER_ROWS:
            yield last.popleft()
    footer = []
    while len(last) > 1 and last[-1].rows == 1:
        row = splitter.cells(last[-1].text)
        if not (is_note(row, width, sample) or is_total(row)):
            break
        footer.append(last.pop())
    for line in reversed(footer):
        leave_out(line, None if line.text.startswith("```") else "Totals and notes below the data")
    yield from last


def _fitted(line: Line, splitter: Splitter, needed: int, width: int, where: str) -> str:
    row = splitter.cells(line.text)
    if len(row) < needed or _length(row) > width:
        cure = "Add the missing cells" if len(row) < needed else "Quote any cell that holds one"
        raise InputError(
            f"{where} {line.number}: the row has {counted(len(row), 'cell')}, but the table has "
            f"{width:,} columns, separated by {splitter.separator!r}. {cure}, or remove the row."
        )
    return splitter.joined((row + [""] * width)[:width])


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


def _length(row: Row) -> int:
    """Without the empty cells at its end."""
    return next((at + 1 for at in reversed(range(len(row))) if row[at]), 0)
