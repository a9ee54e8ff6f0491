"""Decoding the text files that users write. Under privacy, no row may change how others read."""

import io
from pathlib import Path

import chardet

from fedsim.limits import check_memory

# Among several one-byte encodings, the choice would go by what the rows say.
_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
]


def find_encoding(content: bytes) -> str:
    """One in which all of `content` decodes."""
    encoding = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS, compat_names=False
    )["encoding"]
    if encoding is None:
        raise UnicodeError(
            "the file is binary, or has too many control characters. Save it as UTF-8 without them"
        )
    try:
        content.decode(encoding)
    except UnicodeDecodeError:
        raise UnicodeError(
            "the text is not in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8"
        ) from None
    return encoding


def read_text(path: Path) -> str:
    """Without a byte-order mark, and with `\\n` for every line end."""
    check_memory(path, 3 * path.stat().st_size, "reading it", "Split it into smaller files.")
    content = path.read_bytes()
    return io.TextIOWrapper(io.BytesIO(content), find_encoding(content)).read()
