"""Reading separated text: what lies around the data is left out, and each row must fit."""

import csv
import io
import re
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from fedsim.data.tables import limits
from fedsim.data.tables.categories import name_key, tidy, value_key
from fedsim.data.tables.layout import Row, find_layout, find_separator, is_note, is_total
from fedsim.data.tables.parser import parse
from fedsim.data.tables.schema import Schema
from fedsim.data.tables.table import Cells, Notes, Table, Text
from fedsim.data.tables.values import decimal_mark, is_number
from fedsim.errors import InputError, counted, quoted

_SAMPLE_ROWS = 100
BLOCK = 2**21  # characters
FOOTER_ROWS = 10


class Line(NamedTuple):
    number: int
    text: str
    width: int
    rows: int = 1  # more for a block of plain rows, which is passed on whole


@dataclass(frozen=True)
class Splitter:
    path: Path
    separator: str

    def cells(self, line: str) -> list[str]:
        if '"' not in line:
            return [cell.strip() for cell in line.split(self.separator)]
        reader = csv.reader(io.StringIO(line), delimiter=self.separator, skipinitialspace=True)
        return [cell.strip() for cell in next(reader)]

    def joined(self, cells: list[str]) -> str:
        line = io.StringIO()
        csv.writer(line, delimiter=self.separator, lineterminator="\n").writerow(cells)
        return line.getvalue()

    def rows(
        self, lines: Iterator[str], number: int = 1, more: Iterable[str] = ()
    ) -> Generator[Line, None, int]:
        """Those that are not blank, and then the next number. The last may go on in `more`."""
        blank = f'{self.separator} \t\n"\xa0\x1a'
        dialect = csv.reader((), delimiter=self.separator, skipinitialspace=True).dialect
        for line in lines:
            line = line.replace("\0", "")
            if self.separator == " ":
                line = " ".join(line.split()) + "\n"
            taken = [line]
            if line[:1] in blank and not line.strip(blank):
                pass
            elif '"' not in line:
                yield Line(number, line, line.count(self.separator) + 1)
            else:
                try:
                    width = len(next(csv.reader(_taking(chain(lines, more), taken), dialect)))
                    if len(taken) > 1:  # else a lost quote would swallow rows, up to the next one
                        next(csv.reader(taken, dialect, strict=True))
                except csv.Error:
                    raise InputError(
                        f'{self.path}, line {number}: a quote (") opens here and is not closed, or '
                        "its cell is too long. Close or remove it."
                    ) from None
                yield Line(number, "".join(taken), width)
            number += len(taken)
        return number

    def blocks(self, text: TextIO, number: int, width: int, header: str | None) -> Iterator[Line]:
        """The rest of `text`. The last rows always come one by one."""
        while block := text.read(BLOCK) + text.readline():
            after = list(islice(text, FOOTER_ROWS))
            if len(after) == FOOTER_ROWS and (rows := self._plain_rows(block, width, header)):
                yield Line(number, block, width, rows)
                number, block = number + rows, ""
            number = yield from self.rows(chain(io.StringIO(block), after), number, text)

    def _plain_rows(self, block: str, width: int, header: str | None) -> int:
        """How many it has, if each line is plainly one row of `width` cells. Otherwise 0."""
        bare = self.separator * (width - 1) + "\n"
        if self.separator == " " or (header and header in block):
            return 0
        if block.startswith(bare) or f"\n{bare}" in block:
            return 0
        others = bytes(set(range(256)).difference(f'{self.separator}\n"\0'.encode()))
        skeleton = block.encode().translate(None, others).replace(b'""', b"")
        rows = len(skeleton) // width
        return rows if skeleton == bare.encode() * rows else 0


def _taking(lines: Iterator[str], taken: list[str]) -> Iterator[str]:
    yield taken[0]
    for line in lines:
        taken.append(line.replace("\0", ""))
        yield taken[-1]
    raise csv.Error


@dataclass(frozen=True)
class Expected:
    """What the settings and any schema say of a file."""

    names: Sequence[str]
    has_header: bool | None
    decimal: str | None
    schema: Schema | None  # if it is read by cell
    is_all_text: bool = False

    @property
    def by_cell(self) -> bool:
        return self.schema is not None


def read_delimited(
    path: Path, text: TextIO, expected: Expected, notes: Notes, unit: str = "line"
) -> Table:
    """`text` is the content of `path`."""
    where = f"{path}, {unit}"
    splitter, head = _read_head(path, text)
    rows = _with_whole_header([splitter.cells(line.text) for line in head])
    layout = find_layout(rows, expected.names, expected.has_header)
    header = None if layout.header is None else rows[layout.header]

    def leave_out(line: Line, what: str | None) -> None:
        if what:
            notes.add(f"{what}, left out", f"{where} {line.number}")
        if _has_label(splitter.cells(line.text), header, expected):
            why = f"{where} {line.number} has a label, so other rows decide that it is no data"
            notes.infer("data.source", why, "Remove it or, if it is data, move it to the middle.")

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
                notes.add("Repeated headers, left out", f"{where} {line.number}")
                continue
            if line.rows == 1 and _spans_rows(line, splitter.separator):
                place, cure = f"{where} {line.number}", "If it is a stray one, remove it."
                notes.add("Quotes that join whole lines into one row", place, cure=cure)
                notes.infer("data.source", f"a quote at {place} joins whole lines", cure)
            numbers.extend(range(line.number, line.number + line.rows))
            limits.check(path, len(numbers) * layout.width, limits.CELLS, "cells")
            is_even = line.width == layout.width
            yield line.text if is_even else _fitted(line, splitter, needed, layout.width, where)

    seen = decimal_mark(islice(chain.from_iterable(sample), 500))
    decimal = (expected.decimal or seen) if expected.by_cell else (seen or expected.decimal)
    if decimal == "," != expected.decimal:
        notes.infer_decimal(path)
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
    if expected.is_all_text:
        return set(range(width))
    if not (expected.by_cell and (schema := expected.schema)):
        return set()
    keys = {name_key(c.name) for c in (*schema.features, *schema.labels) if c.type == "number"}
    keys = set() if expected.decimal == separator else keys
    names = header or expected.names
    return set(range(width)) - {at for at, name in enumerate(names) if name_key(name) in keys}


def _has_label(row: Row, header: Row | None, expected: Expected) -> bool:
    """Only such a line would be trained on, had it another place."""
    if not expected.schema:
        return False
    label = expected.schema.labels[0]  # a row that lacks any one of several is left out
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
