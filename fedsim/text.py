"""Decoding the text files that users write. Under privacy, no row may change how others read."""

import io
import math
from pathlib import Path

from charset_normalizer import from_bytes

from fedsim.limits import check_memory

_WITH_BOM = ["utf_16", "utf_32"]
_WIDE = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_NARROW = ["utf_8", "cp1252"]


def find_encoding(content: bytes) -> str:
    # Left to itself the library takes the reading that looks most like prose, and one odd row turns
    # UTF-8 into something else. So all that decodes counts, UTF-8 first, and UTF-16 needs its NULs.
    start = content[:4096]
    allowed = _WITH_BOM + (_WIDE if start.count(0) > 0.4 * len(start) else _NARROW)
    matches = from_bytes(
        content, threshold=math.inf, cp_isolation=allowed, preemptive_behaviour=False
    )
    if (best := matches.best()) is None:
        raise UnicodeError("the text is not in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8")
    is_utf_8 = any("utf_8" in match.could_be_from_charset for match in matches)
    return "utf_8_sig" if is_utf_8 else best.encoding


def read_text(path: Path) -> str:
    """Without a byte-order mark, and with `\\n` for every line end."""
    check_memory(path, 3 * path.stat().st_size, "reading it", "Split it into smaller files.")
    content = path.read_bytes()
    return io.TextIOWrapper(io.BytesIO(content), find_encoding(content)).read()
