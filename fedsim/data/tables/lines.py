"""Finding the rows of separated text, and counting their cells.

pandas alone would pad a short row in silence, and cannot say on which line a row was.
"""

import csv
import io
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from fedsim.errors import InputError

BLOCK = 2**21  # characters
FOOTER_ROWS = 10


class Line(NamedTuple):
    number: int
    text: str
    width: int
    rows: int = 1  # more for a block of sound rows, which is passed on whole


@dataclass(frozen=True)
class Splitter:
    path: Path
    separator: str

    def cells(self, line: str) -> list[str]:
        if '"' not in line:
            return [cell.strip() for cell in line.split(self.separator)]
        reader = csv.reader(io.StringIO(line), delimiter=self.separator, skipinitialspace=True)
        return [cell.strip() for cell in next(reader)]

    def joined(self, cells: list[str]) -> str:
        line = io.StringIO()
        csv.writer(line, delimiter=self.separator, lineterminator="\n").writerow(cells)
        return line.getvalue()

    def rows(
        self, lines: Iterator[str], number: int = 1, more: Iterable[str] = ()
    ) -> Generator[Line, None, int]:
        """Those that are not blank, and then the next number. The last may go on in `more`."""
        blank = f'{self.separator} \t\n"\xa0\x1a'
        dialect = csv.reader((), delimiter=self.separator, skipinitialspace=True).dialect
        for line in lines:
            line = line.replace("\0", "")
            if self.separator == " ":
                line = " ".join(line.split()) + "\n"
            taken = [line]
            if line[:1] in blank and not line.strip(blank):
                pass
            elif '"' not in line:
                yield Line(number, line, line.count(self.separator) + 1)
            else:
                try:
                    width = len(next(csv.reader(_taking(chain(lines, more), taken), dialect)))
                    if len(taken) > 1:  # else a lost quote would swallow rows, up to the next one
                        next(csv.reader(taken, dialect, strict=True))
                except csv.Error:
                    raise InputError(
                        f'{self.path}, line {number}: a quote (") opens here and is not closed, or '
                        "its cell is too long. Close or remove it."
                    ) from None
                yield Line(number, "".join(taken), width)
            number += len(taken)
        return number

    def blocks(self, text: TextIO, number: int, width: int, header: str | None) -> Iterator[Line]:
        """The rest of `text`. The last rows always come one by one."""
        while block := text.read(BLOCK) + text.readline():
            after = list(islice(text, FOOTER_ROWS))
            if len(after) == FOOTER_ROWS and (rows := self._sound_rows(block, width, header)):
                yield Line(number, block, width, rows)
                number, block = number + rows, ""
            number = yield from self.rows(chain(io.StringIO(block), after), number, text)

    def _sound_rows(self, block: str, width: int, header: str | None) -> int:
        """How many it has, if each line is plainly one row of `width` cells. Otherwise 0."""
        bare = self.separator * (width - 1) + "\n"
        if self.separator == " " or (header and header in block):
            return 0
        if block.startswith(bare) or f"\n{bare}" in block:
            return 0
        others = bytes(set(range(256)).difference(f'{self.separator}\n"\0'.encode()))
        skeleton = block.encode().translate(None, others).replace(b'""', b"")
        rows = len(skeleton) // width
        return rows if skeleton == bare.encode() * rows else 0


def _taking(lines: Iterator[str], taken: list[str]) -> Iterator[str]:
    yield taken[0]
    for line in lines:
        taken.append(line.replace("\0", ""))
        yield taken[-1]
    raise csv.Error
