"""Decoding the text files that users write. Under privacy, no row may change how others read."""

import io
import re
from functools import partial
from pathlib import Path

import chardet

from fedsim.limits import check_memory

# Among several one-byte encodings, the choice would go by what the rows say.
_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
]
# chardet takes Ctrl-Z, a header such as `ARROW1`, or padding for the mark of a binary file.
_BLANKED = bytes.maketrans(bytes([*range(17, 32), *range(65, 123)]), b"x" * 73)
# Also the NUL that SQL Server writes for an empty cell. Both are whole characters in UTF-16.
_PADDING = re.compile(rb"\0(?:\0{7}|(?<=[,;|\t\r\n]\0)[,;|\t\r\n])")
_BLOCK = 2**16


def find_encoding(file: io.BufferedIOBase) -> str:
    """One in which the start of `file` decodes, and every part of it that is not ASCII."""
    blocks = enumerate(iter(partial(file.read, _BLOCK), b""))
    # The first block shows UTF-16. In the others, ASCII decides nothing.
    sample = b"".join(block for at, block in blocks if at == 0 or not block.isascii())
    encoding = chardet.detect(
        _PADDING.sub(b"", sample.translate(_BLANKED)),
        max_bytes=len(sample) + 1,
        include_encodings=_ENCODINGS,
        compat_names=False,
    )["encoding"]
    if encoding is None:
        raise UnicodeError(
            "the file is binary, or has too many control characters. Save it as UTF-8 without them"
        )
    try:
        sample.decode(encoding)
    except UnicodeDecodeError:
        raise UnicodeError(
            "the text is not in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8"
        ) from None
    return encoding


def read_text(path: Path) -> str:
    """Without a byte-order mark, and with `\\n` for every line end."""
    check_memory(path, 3 * path.stat().st_size, "reading it", "Split it into smaller files.")
    content = path.read_bytes()
    return io.TextIOWrapper(io.BytesIO(content), find_encoding(io.BytesIO(content))).read()
