"""A CSV file that grows by a row each round."""

import csv
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedsim.csv_text import csv_bytes
from fedsim.errors import InputError
from fedsim.files import AppendLog


class GrowingTable:
    """A checkpoint keeps its `mark`, so that a resumed run can cut off the rows that came later."""

    def __init__(self, path: Path, mark: Iterable[int] = (0, 0)) -> None:
        self._log = AppendLog(path)
        length, self._checksum = mark
        kept = self._log.read()[0][:length]
        if (len(kept), zlib.crc32(kept)) != (length, self._checksum):
            raise InputError(f"{path} is not as the run left it. Restore it to resume.")
        self._log.length = length
        self._columns = next(csv.reader(map(bytes.decode, kept.splitlines(keepends=True))), [])

    @property
    def mark(self) -> list[int]:
        return [self._log.length, self._checksum]

    def cut_to(self, mark: Iterable[int]) -> None:
        length, self._checksum = mark
        self._log.cut(length)

    def append(self, row: Mapping[str, Any]) -> None:
        """A run that an earlier version began keeps the columns that it began with."""
        if is_first := not self._log.length:
            self._columns = list(row)
        cells = [row.get(column) for column in self._columns]
        content = csv_bytes([self._columns, cells] if is_first else [cells])
        self._log.append(content)
        self._checksum = zlib.crc32(content, self._checksum)

    def sync(self) -> None:
        self._log.sync()
