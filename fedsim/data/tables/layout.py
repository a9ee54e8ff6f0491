"""How a text file is laid out, judged by its first rows: separator, titles, header and units."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from fedsim.data.tables.categories import NO_NUMBER, fold, name_key
from fedsim.data.tables.values import is_date, is_number

Row = list[str]

_SEPARATORS = "\t;|,"  # on a tie the comma loses, since it may be a decimal mark
_HEADER_WITHIN = 40
_BLANKS = {fold(text) for text in NO_NUMBER}
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|totale|totaal)( ?[:(].*)?")


@dataclass(frozen=True)
class Layout:
    header: int | None  # among the rows
    start: int  # the first row of data
    width: int


def find_separator(lines: Sequence[str]) -> str:
    """The one that gives the most rows the same number of cells. A space stands for any run."""
    if declared := re.fullmatch(r'"?sep=([\t,;|:~^])"?\s*', lines[0], re.IGNORECASE):
        return declared[1]
    agreeing = {separator: _agreeing(lines, separator) for separator in _SEPARATORS}
    best = max(agreeing, key=agreeing.__getitem__)
    is_spaced = not agreeing[best] and _agreeing([" ".join(line.split()) for line in lines], " ")
    return " " if is_spaced else best


def _agreeing(lines: Sequence[str], separator: str) -> float:
    widths: Counter[int] = Counter()
    with suppress(csv.Error):
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            widths[len(row)] += 1
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    return widths[width] / widths.total() if width > 1 else 0


def find_layout(rows: list[Row], names: Sequence[str], has_header: bool | None) -> Layout:
    """`names` are columns that the file is expected to have."""
    widths = Counter(map(len, rows))
    width = max(widths, key=widths.__getitem__)
    full = [row for row in rows if len(row) == width]
    used = sum(any(row[at] for row in full) for at in range(width))
    body = full[len(full) > 1 :][-30:]
    numeric = [at for at in range(width) if _balance([row[at] for row in body]) > 0]

    def numbers_over_words(row: Row) -> int:
        return _balance([row[at] for at in numeric if at < len(row)])

    wide = [at for at, row in enumerate(rows[:_HEADER_WITHIN]) if 2 * len(filled(row)) > used]
    header = None
    if has_header is not False and wide:
        header = _named_row(rows, wide, names)
        if header is None:
            above = []
            for at in wide:
                if len(rows[at]) == width and numbers_over_words(rows[at]) >= 0:
                    break
                if numbers_over_words(rows[at]) < 0:
                    above.append(at)
            above = [at for at in above if not rows[at][0].startswith("# ")] or above
            header = max(above, key=lambda at: len(set(filled(rows[at]))), default=None)
        if header is None:
            first = next((at for at in wide if len(rows[at]) == width), wide[0])
            if has_header or _is_header(rows[first], rows[first + 1 :], bool(numeric)):
                header = first
    if header is None:
        start = next((at for at, row in enumerate(rows) if not is_note(row, width, rows)), 0)
        return Layout(None, start, width)
    start = header + 1
    if start < len(rows) - 1 and _is_units(rows[start], numeric):
        start += 1
    return Layout(header, start, len(rows[header]))


def is_note(row: Row, width: int, others: Sequence[Row]) -> bool:
    """A title or a footnote: words in one cell, which its column does not otherwise hold."""
    cells = filled(row)
    if len(row) != width and row[0].startswith("#"):
        return True
    if len(cells) != 1 or _kind(cells[0]) >= 0 or len(row) >= width <= 2:
        return False
    at = row.index(cells[0])
    return not any(other[at : at + 1] == cells and len(filled(other)) > 1 for other in others)


def is_total(row: Row) -> bool:
    first, *rest = filled(row) or [""]
    # In a full row, these words are as likely to be a grade.
    is_summary = fold(first) in ("average", "mean") and len(rest) < len(row) - 1
    is_named = is_summary or _TOTAL.fullmatch(fold(first))
    return bool(is_named) and all(_kind(cell) >= 0 for cell in rest)


def filled(row: Row) -> Row:
    return [cell for cell in row if cell]


def _named_row(rows: list[Row], candidates: list[int], names: Sequence[str]) -> int | None:
    keys = set(map(name_key, names))
    found = {at: len(keys.intersection(map(name_key, rows[at]))) for at in candidates if keys}
    best = max(found, key=found.__getitem__, default=None)
    # One of many names could be there by chance, as a category.
    return best if best is not None and found[best] >= min(2, len(keys)) else None


def _is_header(row: Row, below: list[Row], has_numbers: bool) -> bool:
    """For a first row that has no words above its numbers."""
    if has_numbers:  # pandas numbers the columns that have no names
        numbers = [cell for cell in row if _kind(cell) > 0]
        return len(numbers) > 3 and numbers == [str(at) for at in range(len(numbers))]
    others = [other for other in below if other != row]
    return not any(a and a == b for other in others for a, b in zip(row, other, strict=False))


def _is_units(row: Row, numeric: list[int]) -> bool:
    kinds = [_kind(row[at]) for at in numeric if at < len(row)]
    words = kinds.count(-1)
    if all(re.fullmatch(":?-{3,}:?", cell) for cell in filled(row)):  # a rule, as in Markdown
        return True
    return 1 not in kinds and (words > 1 or words == len(filled(row)))


def _balance(cells: Row) -> int:
    return sum(map(_kind, cells))


@lru_cache(maxsize=4096)
def _kind(cell: str) -> int:
    """1 for a number or a date, -1 for a word and 0 for neither."""
    return 1 if is_number(cell) or is_date(cell) else 0 if fold(cell) in _BLANKS else -1
