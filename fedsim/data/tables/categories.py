"""Normalising names and values, so that spellings of one thing match, and finding categories."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from fedsim.data.paths import natural_order
from fedsim.data.tables.table import Text

MISSING = ("", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "#N/A", "NaT", r"\N")
# These could name a category, but not a number or a date.
NO_NUMBER = (*MISSING, "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "None", "n.a.")
UNKNOWN = -2  # the position of a cell in no category. That of a missing one is -1.

_PLAIN_NUMBER = re.compile(r"[+-]?([0-9]{1,40}\.?[0-9]{0,40}|\.[0-9]{1,40})(e[+-]?[0-9]{1,2})?")
_INVISIBLE = dict.fromkeys([0, 0xAD, 0x200B, 0x200E, 0x200F, 0xFEFF])


def tidy(text: str) -> str:
    """As it is shown: with single spaces, and one way to store an accent."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def fold(text: str) -> str:
    if text.isascii() and "\0" not in text:
        return " ".join(text.lower().split())
    return tidy(unicodedata.normalize("NFKC", text)).casefold()


def name_key(name: str) -> str:
    return re.sub(r"[ _.#-]", "", fold(name)) or name


def words_of(name: str) -> list[str]:
    """Of a column's name, whether it is written `SalePrice`, `sale_price` or `Sale price 2`."""
    return re.findall(r"[^\W\d_]+", fold(re.sub("(?<=[a-z])(?=[A-Z])", " ", name)))


def value_key(value: object) -> str:
    """Ignores case, spaces, and the difference between 1 and 1.0."""
    text = re.sub(r"^(-?[0-9]+),00?$", r"\1", fold(str(value)))
    if not _PLAIN_NUMBER.fullmatch(text):
        return text
    digits = f"{Decimal(text):f}"
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def value_order(value: str) -> tuple:
    key = value_key(value)
    return (0, Decimal(key)) if _PLAIN_NUMBER.fullmatch(key) else (1, natural_order(key))


def find_name(name: str, names: Sequence[str]) -> str | None:
    if name in names:
        return name
    key = name_key(name)
    alike = [other for other in names if name_key(other) == key]
    return alike[0] if len(alike) == 1 else None


def spellings(cells: Text) -> list[list[str]]:
    """The spellings of each category. The most common come first, in both."""
    counts = cells.counts()
    groups: dict[str, list[int]] = {}
    for code in sorted(
        np.flatnonzero(counts).tolist(), key=lambda c: (-counts[c], cells.values[c])
    ):
        groups.setdefault(value_key(cells.values[code]), []).append(code)
    ranked = sorted(groups.values(), key=lambda codes: -sum(counts[code] for code in codes))
    return [[cells.values[code] for code in codes] for codes in ranked]


def learn_categories(cells: Text, most: int | None = None) -> list[str]:
    return sorted((group[0] for group in spellings(cells)[:most]), key=value_order)


def positions(cells: Text, categories: Sequence[str]) -> NDArray[np.int32]:
    """An exact match comes first, so a schema can keep "a" and "A" apart."""
    exact = {name: at for at, name in enumerate(categories)}
    is_exact = all(value in exact for value in cells.values)
    alike = {} if is_exact else {value_key(name): at for name, at in exact.items()}
    found = [exact[v] if v in exact else alike.get(value_key(v), UNKNOWN) for v in cells.values]
    return cells.spread(found, -1)
