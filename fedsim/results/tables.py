"""A CSV file that grows by a row each round."""

import csv
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedsim.errors import InputError
from fedsim.learning.csv_text import csv_bytes


class GrowingTable:
    """A checkpoint keeps its `mark`, so that a resumed run can cut off the rows that came later."""

    def __init__(self, path: Path, mark: Iterable[int] = (0, 0)) -> None:
        self._path = path
        self._length, self._checksum = mark
        kept = path.read_bytes()[: self._length] if path.exists() else b""
        if (len(kept), zlib.crc32(kept)) != (self._length, self._checksum):
            raise InputError(f"{path} is not as the run left it. Restore it to resume.")
        self._columns = next(csv.reader(map(bytes.decode, kept.splitlines(keepends=True))), [])

    @property
    def mark(self) -> list[int]:
        return [self._length, self._checksum]

    def cut_to(self, mark: Iterable[int]) -> None:
        self._length, self._checksum = mark
        with self._path.open("ab") as file:
            file.truncate(self._length)

    def append(self, row: Mapping[str, Any]) -> None:
        """A run that an earlier version began keeps the columns that it began with."""
        if not self._length:
            self._columns = list(row)
        cells = [row.get(column) for column in self._columns]
        content = csv_bytes([cells] if self._length else [self._columns, cells])
        with self._path.open("ab") as file:
            file.write(content)
        self._length += len(content)
        self._checksum = zlib.crc32(content, self._checksum)

    def sync(self) -> None:
        with self._path.open("ab") as file:
            os.fsync(file.fileno())
