"""Inferring a column's type from its cells, and reading the cells as that type."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedsim.data.tables import limits
from fedsim.data.tables.categories import MISSING, NO_NUMBER, fold, tidy, value_key
from fedsim.data.tables.schema import Kind
from fedsim.data.tables.settings import TableSettings
from fedsim.data.tables.table import Cells, Notes, Numbers, Table, Text, is_missing, joined
from fedsim.data.tables.values import (
    is_date,
    is_number,
    read_dates,
    read_number,
    read_numbers,
    without_unit,
)
from fedsim.errors import InputError, quoted

_SAMPLE = 1_000
_FEW = 20  # distinct values
_IDENTIFIER = re.compile(
    r"(?i:(.*[ _.-])?(id|uuid|no\.?|nr\.?|number)|index|row|#|unnamed:? \d+|__index_level_\d+__)"
    r"|.*[a-z](ID|Id)|(?i:id[ _.-].*)"
)


def infer_kind(parts: Sequence[Cells], settings: TableSettings) -> Kind:
    """From one column of several files. A few words among numbers do not make it a category."""
    if not any(isinstance(part, Text) for part in parts):
        return "number"
    step = sum(np.count_nonzero(~is_missing(part)) for part in parts) // _SAMPLE + 1
    sample: Counter[str] = Counter()
    for part in parts:
        cells = Text.of(part[np.flatnonzero(~is_missing(part))[::step]])
        sample.update(cells.values[code] for code in cells.codes.tolist())
    blanks = _markers(NO_NUMBER, settings)
    texts = [text for text in sample if value_key(text) not in blanks]
    total = sum(sample[text] for text in texts)
    dates = sum(sample[text] for text in texts if is_date(text))
    bare, _ = without_unit(texts)
    numbers = [text for text, number in zip(texts, bare, strict=True) if is_number(number)]
    readable = dates + sum(sample[text] for text in numbers)
    if dates > total / 10 and readable > total / 2:  # the numbers may be a spreadsheet's dates
        return "date"
    if len(numbers) <= limits.CATEGORIES and any(re.fullmatch("0[0-9]{2,}", n) for n in numbers):
        return "category"  # codes, such as 007
    words = total - readable
    has_only_strays = words <= max(1, total / 20) or len(numbers) > 10
    return "number" if readable > words and has_only_strays else "category"


def is_named_as_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(name))


def is_identifier(name: str, kind: Kind, parts: Sequence[Cells]) -> bool:
    """Whether its values name rows or are free text, so that nothing can be learnt from them."""
    if kind == "date" or (kind == "number" and not is_named_as_identifier(name)):
        return False
    if kind == "number" and not any(isinstance(part, Text) for part in parts):
        numbers = joined(parts)
        numbers = numbers[~np.isnan(numbers)]
        distinct = len(pd.unique(numbers))
        return not (numbers % 1).any() and (distinct > _FEW or distinct == len(numbers) > 5)
    cells = joined([Text.of(part) for part in parts])
    counts = np.sort(cells.counts()[~pd.Index(cells.values, dtype=object).isin(MISSING)])[::-1]
    distinct, total = int(np.count_nonzero(counts)), counts.sum()
    if total < len(cells) / 2 and distinct > 5:  # a column of remarks
        words = [len(value.split()) for value in cells.values[:_SAMPLE]]
        if np.median(words) >= 4:
            return True
    if distinct <= _FEW:
        return distinct == total > 5
    is_scattered = distinct > total / 2 or counts[: limits.CATEGORIES].sum() < total / 4
    return kind == "number" or bool(is_scattered)


def read_column(
    table: Table, name: str, kind: Kind, settings: TableSettings, notes: Notes
) -> Cells:
    cells = table.columns[name]
    if kind == "category":
        return read_words(cells, _markers(MISSING, settings))
    if isinstance(cells, Text) or kind == "date":
        numbers = _read_text(table, name, kind, settings, notes)
    else:
        numbers = cells
    if codes := [code for code in settings.missing or () if is_number(str(code))]:
        decimal = settings.decimal or table.decimal or "."
        written = [read_number(code, decimal) for code in codes if isinstance(code, str)]
        codes = [*pd.to_numeric(pd.Series(codes, dtype=object), errors="coerce"), *written]
        numbers = np.where(np.isin(numbers, codes), np.nan, numbers)
    if (is_huge := np.abs(numbers) > np.finfo(np.float32).max).any():
        row = int(is_huge.argmax())
        size = "infinite" if np.isinf(numbers[row]) else f"{numbers[row]:g}, which is too large"
        raise InputError(
            f"{table.place(row)}: {quoted(name)} is {size}. Correct it, or leave the cell empty."
        )
    return numbers


def read_words(cells: Cells, blanks: set[str]) -> Text:
    text = Text.of(cells)
    values = [re.sub(r"^(-?[0-9]+)\.0$", r"\1", tidy(value)) for value in text.values]
    kept = [-1 if value_key(value) in blanks else code for code, value in enumerate(values)]
    return Text(text.spread(kept, -1), values)


def _read_text(
    table: Table, name: str, kind: Kind, settings: TableSettings, notes: Notes
) -> Numbers:
    cells = table.columns[name]
    if settings.missing:  # which may list a date
        cells = read_words(cells, _markers((), settings))
    if kind == "date":
        numbers = read_dates(cells, name, table, settings.day_first, notes)
    else:
        cells = Text.of(cells)
        bare, unit = without_unit(cells.values)
        if unit:
            notes.add(
                f"Files with {quoted(name)} in {quoted(unit)}, read as numbers", str(table.path)
            )
            if any(map(is_number, cells.values)):
                what = f"the unit of {quoted(name)} is learnt from some of its cells"
                notes.infer("data.source", what, "Write it in all of them, or in none.")
        numbers = read_numbers(Text(cells.codes, bare), name, table, settings.decimal, notes)
    text, blanks = Text.of(cells), _markers(NO_NUMBER, settings)
    is_word = np.zeros(len(text.values), dtype=bool)
    for code in np.unique(text.codes[np.isnan(numbers) & (text.codes >= 0)]):
        is_word[code] = value_key(text.values[code]) not in blanks
    strays = text.spread(is_word, False)
    if strays.sum() > max(1, np.count_nonzero(~np.isnan(numbers))):
        row = int(strays.argmax())
        raise InputError(
            f"{table.place(row)}: {quoted(name)} should hold {kind}s, but most of its cells here "
            f"are like {quoted(text.cell(row))}. Write them as {kind}s, list the words in "
            "data.missing, or give its type in data.types."
        )
    cure = "Correct them, list them in data.missing, or give the column's type in data.types."
    notes.add_rows(
        f"Cells of {quoted(name)} that are no {kind}, taken as missing", table, strays, text, cure
    )
    return numbers


def _markers(usual: Sequence[str], settings: TableSettings) -> set[str]:
    return {*map(fold, usual), *map(value_key, settings.missing or ())}
