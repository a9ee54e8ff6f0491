"""Tables: CSV, TSV, Excel and Parquet files."""

from typing import Any

from fedsim.data.source import Source
from fedsim.errors import InputError


def is_table(source: str) -> bool:
    return source.endswith(".csv")


def load_table(source: str, settings: Any) -> Source:
    raise InputError(f"data.source: {source} is a table, which cannot be read yet.")
