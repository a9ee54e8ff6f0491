"""From checked rows to columns, by pandas' reader or Arrow's, a chunk to a thread."""

import io
import re
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.tables import limits
from fedsim.data.tables.categories import MISSING, NO_NUMBER
from fedsim.data.tables.table import Cells, Text, joined

CHUNK, CHUNK_PER_COLUMN = 2**22, 2**14  # characters
LARGE = 2**20  # a chunk of this size is worth loading Arrow for

# Codes such as 007 stay text, and so do whole numbers too long for a float.
_ORDINARY_NUMBER = re.compile(r"[+-]?(?!0[0-9])[0-9]{0,15}([.,][0-9]+)?([eE][+-]?[0-9]+)?")

Columns = dict[int, Cells]  # of one chunk, by position


def parse(
    rows: Iterable[str],
    separator: str,
    width: int,
    sample: Sequence[list[str]],
    decimal: str | None,
    texts: Collection[int] = (),
) -> list[Cells]:
    """`texts`, and columns with a word in `sample`, are text. Others are numbers if they can be."""
    words = set(texts) | {
        at
        for at, cells in zip(range(width), zip(*sample, strict=False), strict=False)
        if not all(_ORDINARY_NUMBER.fullmatch(cell) or cell in NO_NUMBER for cell in cells)
    }
    mark = "," if decimal == "," != separator else "."
    read = partial(_parse_chunk, separator=separator, width=width, words=words, decimal=mark)
    # Numbers go straight to their column's end, so that a large table is never in memory twice.
    numbers = [array("d") for _ in range(width)]
    turned: dict[int, list[Text]] = {}
    for chunk in _in_threads(read, _chunks(rows, max(CHUNK, width * CHUNK_PER_COLUMN))):
        for at, cells in chunk.items():
            if at not in turned and isinstance(cells, Text):
                turned[at] = [Text.of(np.frombuffer(numbers[at]), mark)]
            if at in turned:
                turned[at].append(Text.of(cells, mark))
            else:
                numbers[at].frombytes(np.ascontiguousarray(cells).view(np.uint8).data)
    return [
        joined(turned[at]) if at in turned else np.frombuffer(numbers[at]) for at in range(width)
    ]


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


def _in_threads(read: Callable[[bytes], Columns], chunks: Iterable[bytes]) -> Iterator[Columns]:
    """As `pool.map`, which would draw all the chunks into memory at once."""
    pending: deque[Future[Columns]] = deque()
    with ThreadPoolExecutor(limits.THREADS) as pool:
        for chunk in chunks:
            pending.append(pool.submit(read, chunk))
            if len(pending) > 2 * limits.THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _parse_chunk(
    chunk: bytes, separator: str, width: int, words: set[int], decimal: str
) -> Columns:
    is_plain = b'"' not in chunk and f"{separator} ".encode() not in chunk and b"\n " not in chunk
    if len(chunk) >= LARGE and is_plain and not chunk.startswith(b" "):
        with suppress(ValueError):  # a cell in a number column is not a number
            return _by_arrow(chunk, separator, width, words, decimal)
    return _by_pandas(chunk, separator, width, words, decimal)


def _by_arrow(chunk: bytes, separator: str, width: int, words: set[int], decimal: str) -> Columns:
    """About twice as quick as pandas, and it never holds the interpreter's lock."""
    import pyarrow as pa
    from pyarrow import csv

    text = pa.dictionary(pa.int32(), pa.string())
    types = {str(at): text if at in words else pa.float64() for at in range(width)}
    table = csv.read_csv(
        pa.py_buffer(chunk),
        csv.ReadOptions(column_names=list(types), use_threads=False, block_size=len(chunk) + 1),
        csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
        csv.ConvertOptions(column_types=types, null_values=MISSING, decimal_point=decimal),
    )

    def cells(at: int, column: Any) -> Cells:
        if at not in words:
            return column.to_numpy(zero_copy_only=False)
        every = Text(column.indices.to_numpy(), column.dictionary.to_pylist())
        kept = Text.of(np.array([value or None for value in every.values], dtype=object))
        return Text(every.spread(kept.codes, -1), kept.values)

    return {at: cells(at, column.chunk(0)) for at, column in enumerate(table.columns)}


def _by_pandas(chunk: bytes, separator: str, width: int, words: set[int], decimal: str) -> Columns:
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
