"""Measuring a source's files before any is read into memory."""

import gzip
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median_low

from fedsim.data.tables import limits
from fedsim.files import GZIP_MAGIC
from fedsim.limits import check_memory

_BLOCK, _HEAD, _SAMPLE = 2**22, 2**18, 2**29  # bytes


def check_sizes(source: str, files: Sequence[Path]) -> None:
    limits.check(source, sum(file.stat().st_size for file in files), limits.FILE_BYTES, "bytes")
    cells = 0
    for file in files:
        with suppress(OSError, EOFError, zlib.error):  # reading it will name the damage
            cells += _packed_cells(file)
        check_memory(source, 8 * cells, "the cells", limits.CURE)


def _packed_cells(path: Path) -> int:
    """About how many a gzipped file has, or 0 for another. No more than a block is ever held."""
    with path.open("rb") as raw, gzip.open(raw) as file:
        if not raw.peek().startswith(GZIP_MAGIC):
            return 0
        block, lines = file.read(_BLOCK), 0
        limits.check(path, width := _width(block[:_HEAD]), limits.COLUMNS, "or more columns")
        while block:
            size, lines = file.tell(), lines + block.count(b"\n")
            if size > _SAMPLE:  # to save time, the rest is taken to unpack nearly as much
                size = max(size, int(0.8 * size * path.stat().st_size / raw.tell()))
            limits.check(path, size, limits.GZIP_BYTES, "or more unpacked bytes")
            limits.check(path, (lines - 1) * width, limits.CELLS, "or more cells")
            # It is decoded whole, to find its encoding.
            check_memory(path, 2 * size, "its unpacked text", limits.CURE)
            block = file.read(_BLOCK)
    return lines * width


def _width(head: bytes) -> int:
    """The columns of a usual line. It errs on the low side, where commas may be in the cells."""
    lines = re.sub(rb'"[^"]*"', b"x", head).splitlines()[:100] or [b""]
    for separator in b"\t", b";", b"|", b",":
        if count := median_low(line.count(separator) for line in lines):
            return count + 1
    return max(1, median_low(len(line.split()) for line in lines))
