"""A CSV file that grows by a row each round."""

import csv
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedsim.csv_text import csv_bytes
from fedsim.errors import InputError
from fedsim.files import AppendLog
from fedsim.learning.reported import MOST_NAMES, warn_of_unrecorded

REPORTED = ("client_", "server_")  # how the columns of users' own numbers begin


class GrowingTable:
    """A checkpoint keeps its `mark`, so that a resumed run can cut off the rows that came later.

    A number that is first reported in a later round adds a column, which a cut takes off again.
    """

    def __init__(self, path: Path, mark: Sequence[int] = (0, 0)) -> None:
        self._log = AppendLog(path)
        self._checksum = mark[1]
        content = self._log.read()[0]
        self._columns = next(_rows(content), []) if mark[0] else []
        self._is_wider = len(mark) > 2 and 0 < mark[2] < len(self._columns)
        kept = (_with_width(content, mark[2]) if self._is_wider else content)[: mark[0]]
        if [len(kept), zlib.crc32(kept)] != list(mark[:2]):
            raise InputError(f"{path} is not as the run left it. Restore it to resume.")
        self._log.length, self._columns = mark[0], next(_rows(kept), [])

    @property
    def mark(self) -> list[int]:
        return [self._log.length, self._checksum, len(self._columns)]

    def cut_to(self, mark: Sequence[int]) -> None:
        length, self._checksum, width = mark
        if self._is_wider or width < len(self._columns):
            self._log.replace(_with_width(self._log.read()[0], width)[:length])
            self._columns, self._is_wider = self._columns[:width], False
        self._log.cut(length)

    def append(self, row: Mapping[str, Any]) -> None:
        """A run that an earlier version began gets none of the columns that are fedsim's own."""
        if not self._log.length:
            self._columns = list(row)
            self._add([self._columns])
        elif list(row) != self._columns:
            self._widen([n for n in row if n.startswith(REPORTED) and n not in self._columns])
        self._add([[row.get(column) for column in self._columns]])

    def _add(self, rows: list[list[Any]]) -> None:
        self._log.append(content := csv_bytes(rows))
        self._checksum = zlib.crc32(content, self._checksum)

    def _widen(self, names: list[str]) -> None:
        room = max(0, 2 * MOST_NAMES - sum(name.startswith(REPORTED) for name in self._columns))
        if len(names) > room:
            warn_of_unrecorded()
        if names := names[:room]:
            self._columns, length = self._columns + names, self._log.length
            _, *rows = _rows(self._log.read()[0][:length])
            content = csv_bytes([self._columns, *(row + [""] * len(names) for row in rows)])
            self._log.replace(content)
            self._checksum = zlib.crc32(content)

    def sync(self) -> None:
        self._log.sync()


def _rows(content: bytes) -> Iterator[list[str]]:
    return csv.reader(line.decode(errors="replace") for line in content.splitlines(keepends=True))


def _with_width(content: bytes, width: int) -> bytes:
    return csv_bytes(row[:width] for row in _rows(content))
