"""How large a table may be. It is read whole, into memory."""

from fedsim.errors import InputError

FILE_BYTES = 2 * 10**9  # of a source's files together
GZIP_BYTES = 8 * 10**9  # unpacked
EXCEL_BYTES = 400 * 10**6  # unpacked
COLUMNS = 20_000
CELLS = 250 * 10**6  # of one file
INPUTS = 500 * 10**6  # rows times the model's inputs
CLASSES = 1_000
CATEGORIES = 100  # of one column


def check(place: object, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(
            f"{place}: {count:,} {unit} are more than the {limit:,} that a table may have. Use "
            "fewer rows or columns, or save the numbers as arrays in an NPZ file."
        )
