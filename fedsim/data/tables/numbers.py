"""Numbers as people write them: decimal commas, grouped thousands, currency and per cent."""

import math
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from fedsim.data.tables.record import Record
from fedsim.data.tables.spelling import fold, tidy
from fedsim.data.tables.table import Numbers, Table, Text
from fedsim.data.wording import quoted
from fedsim.errors import InputError


def _pattern(decimal: str, groups: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{groups}][0-9]{{2,3}})*[{groups}][0-9]{{3}}"
    digits = rf"(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+"
    return re.compile(rf"([+-]?)[$€£¥₹]? ?((?:{digits})(?:e[+-]?[0-9]+)?|inf|infinity) ?([$€£%]?)")


_PATTERNS = {".": _pattern(".", ", '\u2019"), ",": _pattern(",", ". '\u2019")}


_ACCOUNTANTS_MINUS = re.compile(r"^(?:\((.+)\)|(.+)-)$")
_WITH_UNIT = re.compile(r"(.*[0-9]) ((?:[^\W\d]|°)[^ ]{0,9})")


def read_number(text: str, decimal: str) -> float:
    """NaN if it is none."""
    text = _ACCOUNTANTS_MINUS.sub(r"-\1\2", fold(text).replace("\N{MINUS SIGN}", "-"))
    match = _PATTERNS[decimal].fullmatch(text)
    if not match:
        return math.nan
    sign, digits, unit = match.groups()
    number = float(sign + re.sub(rf"[^0-9a-z+{decimal}-]", "", digits).replace(",", "."))
    return number / 100 if unit == "%" else number


def is_number(text: str) -> bool:
    if text.isascii() and text.removeprefix("-").replace(".", "", 1).isdecimal():
        return True
    return any(not math.isnan(read_number(text, decimal)) for decimal in ".,")


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The mark that more of them can only be read with."""
    lead = sum(
        math.isnan(read_number(text, ",")) - math.isnan(read_number(text, "."))
        for text in texts
        if "." in text or "," in text
    )
    return None if not lead else "." if lead > 0 else ","


def without_unit(texts: list[str]) -> tuple[list[str], str | None]:
    """If most are numbers with one and the same unit, as in "12 kg"."""
    sample = map(_WITH_UNIT.fullmatch, map(tidy, texts[:200]))
    units = [match[2] for match in sample if match and is_number(match[1])]
    if len(set(units)) != 1 or 2 * len(units) < len(texts[:200]):
        return texts, None
    return [tidy(text).removesuffix(f" {units[0]}") for text in texts], units[0]


def read_numbers(
    cells: Text, name: str, table: Table, given: str | None, record: Record
) -> Numbers:
    seen = decimal_mark(cells.values[:: len(cells.values) // 2000 + 1])
    decimal = (given if table.by_cell else None) or seen or given or table.decimal
    if decimal == "," != given:
        record.infer_decimal(table.path)
    if seen and seen != decimal and table.sheet is None:
        what = f"Files with {quoted(name)} partly written with {seen!r}, though data.decimal is not"
        record.add(what, str(table.path), cure="Where either could be meant, the key decides.")
    values = pd.Series(cells.values, dtype=object)
    numbers = np.full(len(values), np.nan)
    if decimal != ",":
        numbers[:] = pd.to_numeric(values, errors="coerce")
    for code in np.flatnonzero(np.isnan(numbers)):
        text = cells.values[code]
        numbers[code] = read_number(text, decimal or ".")
        if math.isnan(numbers[code]):  # a cell with the other mark, which can mean only one thing
            numbers[code] = read_number(text, "." if decimal == "," else ",")
        elif decimal is None and "," in text and not math.isnan(read_number(text, ",")):
            raise InputError(
                f"{table.place(int(np.argmax(cells.codes == code)))}: the comma of {quoted(text)} "
                f"in {quoted(name)} could mark decimals or thousands. Set data.decimal to "
                '"," or ".".'
            )
    return cells.spread(numbers, math.nan)
