"""From checked rows to columns, by pandas' C reader, a chunk to a thread."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

from fedsim.data.tables.spelling import MISSING, NO_NUMBER
from fedsim.data.tables.table import Cells, Text, joined
from fedsim.data.tables.threads import in_threads

CHUNK, CHUNK_PER_COLUMN = 2**22, 2**14  # characters

# Codes such as 007 stay text, and so do whole numbers too long for a float.
_ORDINARY_NUMBER = re.compile(r"[+-]?(?!0[0-9])[0-9]{0,15}([.,][0-9]+)?([eE][+-]?[0-9]+)?")


def parse(
    rows: Iterable[str],
    separator: str,
    width: int,
    sample: Sequence[list[str]],
    decimal: str | None,
) -> list[Cells]:
    """Columns with a word in `sample` are read as text. The others are numbers, if they can be."""
    words = {
        at
        for at, cells in zip(range(width), zip(*sample, strict=False), strict=False)
        if not all(_ORDINARY_NUMBER.fullmatch(cell) or cell in NO_NUMBER for cell in cells)
    }
    mark = "," if decimal == "," != separator else "."
    read = partial(_parse_chunk, separator=separator, width=width, words=words, decimal=mark)
    chunks = in_threads(read, _chunks(rows, max(CHUNK, width * CHUNK_PER_COLUMN)))

    def join(at: int) -> Cells:
        parts = [chunk.pop(at) for chunk in chunks]
        is_text = any(isinstance(part, Text) for part in parts)
        return joined([Text.of(part, mark) for part in parts] if is_text else parts)

    return in_threads(join, range(width)) if chunks else []


def _chunks(rows: Iterable[str], size: int) -> Iterator[bytes]:
    chunk: list[bytes] = []
    length = 0
    for text in rows:
        chunk.append(text.encode())
        length += len(text)
        if length >= size:
            yield b"".join(chunk)
            chunk, length = [], 0
    if chunk:
        yield b"".join(chunk)


def _parse_chunk(
    chunk: bytes, separator: str, width: int, words: set[int], decimal: str
) -> dict[int, Cells]:
    frame = pd.read_csv(
        io.BytesIO(chunk),
        sep=separator,
        names=range(width),
        index_col=False,
        dtype=dict.fromkeys(words, object),
        decimal=decimal,
        skipinitialspace=True,
        skip_blank_lines=False,
        low_memory=False,
        keep_default_na=False,
        na_values={at: [""] if at in words else MISSING for at in range(width)},
    )
    return {
        at: cells.to_numpy(np.float64) if cells.dtype.kind in "iuf" else Text.of(cells, decimal)
        for at, cells in frame.items()
    }
