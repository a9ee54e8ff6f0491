"""Finding columns of whole numbers that name things, as postcodes do, and measure nothing."""

import re
from collections.abc import Sequence

import numpy as np

from fedsim.data.tables.categories import MISSING, words_of
from fedsim.data.tables.column_types import is_named_as_identifier
from fedsim.data.tables.table import Cells, Numbers, Text

_CODES = {
    *("code", "zip", "postcode", "postal", "plz", "pin", "fips", "icd", "cpt", "naics", "sku"),
    *("isbn", "ean", "phone", "telephone", "ssn", "mrn", "key", "serial", "ticket", "invoice"),
    *("type", "category", "country", "state", "region", "county", "district", "city", "ward"),
    *("department", "store", "shop", "site", "hospital", "school", "account", "product", "item"),
    *("customer", "client", "user", "patient", "subject", "participant", "person", "employee"),
}
_COUNTS = {"of", "per", "by", "in", "at", "n", "num", "count", "total"}  # as in "lines of code"
_TIMES = {"x", "t", "time", "timestamp", "date", "year", "month", "week", "day", "hour", "age"}
_LEADING_ZERO = re.compile("0[0-9]{2,}")
_ROWS = 10_000  # of each file
_FEW = 20  # rows, which may all differ by chance
_LONG = 10**8  # as account and telephone numbers are


def is_code(name: str, parts: Sequence[Cells]) -> bool:
    """For a column that is read as numbers. With two values, it is the same read either way."""
    samples = [each for part in parts if len(each := _numbers(part[:_ROWS]))]
    words = words_of(name)
    last = re.sub("(?<=.)(id|code|no)$", "", words[-1]) if words else ""
    is_named = is_named_as_identifier(name) or not _CODES.isdisjoint([last, *words[-1:]])
    texts = (value for part in parts if isinstance(part, Text) for value in part.values[:_ROWS])
    looks_so = (is_named and _COUNTS.isdisjoint(words)) or (
        _TIMES.isdisjoint(words)
        and (any(map(_LEADING_ZERO.fullmatch, texts)) or all(map(_names_rows, samples)))
    )
    if not (samples and looks_so):
        return False
    distinct = np.unique(np.concatenate(samples))
    return len(distinct) > 2 and bool(np.isfinite(distinct).all()) and not (distinct % 1).any()


def _names_rows(numbers: Numbers) -> bool:
    """They all differ, and either count the rows or are long and of one length."""
    least, most, rows = float(numbers.min()), float(numbers.max()), len(numbers)
    is_long = least >= _LONG and len(f"{least:.0f}") == len(f"{most:.0f}")
    is_count = rows - 1 <= most - least < 1.1 * rows
    return rows > _FEW and (is_long or is_count) and len(np.unique(numbers)) == rows


def _numbers(cells: Cells) -> Numbers:
    """Those that are there. Text that is not plain digits, such as a price, is infinite."""
    if isinstance(cells, Text):
        used, codes = np.unique(cells.codes[cells.codes >= 0], return_inverse=True)
        texts = (cells.values[code].strip() for code in used)
        cells = np.array([_number(text) for text in texts])[codes]
    return cells[~np.isnan(cells)]


def _number(text: str) -> float:
    if re.fullmatch(r"[0-9]{1,40}(\.0)?", text):
        return float(text)
    return np.nan if text in MISSING or text.isalpha() else np.inf
