"""How large a table may be, since it is read whole into memory, and how many threads read it."""

import os

from fedsim.errors import InputError

FILE_BYTES = 2 * 10**9  # of a source's files together
GZIP_BYTES = 8 * 10**9  # unpacked
EXCEL_BYTES = 400 * 10**6  # unpacked
COLUMNS = 20_000
CELLS = 250 * 10**6  # of one file
INPUTS = 500 * 10**6  # rows times the model's inputs
CLASSES = 1_000
CATEGORIES = 100  # of one column
CURE = "Use fewer rows or columns, or save the numbers as arrays in an NPZ file."
THREADS = min(os.cpu_count() or 1, 8)


def check(place: object, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(
            f"{place}: {count:,} {unit} are more than the {limit:,} that a table may have. {CURE}"
        )
