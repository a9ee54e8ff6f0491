"""Rows as CSV that is safe to open in a spreadsheet."""

import csv
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

_FORMULA_STARTS = "=+-@"


def csv_bytes(rows: Iterable[Iterable[Any]]) -> bytes:
    """None becomes an empty cell, and floats keep every digit."""
    lines: list[str] = []
    # With its own line ending, the writer quotes a cell that holds either half of it.
    csv.writer(SimpleNamespace(write=lines.append)).writerows(rows)
    return "".join(f"{line[:-2]}\n" for line in lines).encode(errors="backslashreplace")


def as_text(name: str) -> str:
    """A cell that no spreadsheet runs as a formula. `from_text` gives the name back."""
    first = name[:1]
    return f"'{name}" if first in f"{_FORMULA_STARTS}'" or first.isspace() else name


def from_text(cell: str) -> str:
    return cell.removeprefix("'")
