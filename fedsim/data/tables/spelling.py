"""When two spellings are the same name or value."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

from fedsim.data.paths import natural_order

MISSING = ("", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "#N/A", "NaT", r"\N")
# These could name a category, but not a number or a date.
NO_NUMBER = (*MISSING, "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "None", "n.a.")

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
