"""IDX, the file format of MNIST and its relatives: a header, then an array of bytes."""

import gzip
import hashlib
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError, describe

FILE_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
GZIP_MAGIC = b"\x1f\x8b"
UNSIGNED_BYTE = 0x08


def find(folder: Path, name: str) -> Path | None:
    """The file, unpacked if both forms are there, since that is quicker to read."""
    return next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)


def read(path: Path, cure: str) -> tuple[NDArray[np.uint8], str]:
    """The array in one of the four files, and the checksum of its unpacked bytes."""
    try:
        content = unpack(path.read_bytes())
        return _parse(content, dimensions=3 if "idx3" in path.name else 1), checksum(content)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). {cure}") from error
    except ValueError as error:
        raise InputError(f"{path} {error}. {cure}") from error


def unpack(content: bytes) -> bytes:
    # Browsers unpack a download without renaming it, so the suffix proves nothing.
    if not content.startswith(GZIP_MAGIC):
        return content
    try:
        return gzip.decompress(content)
    except EOFError as error:
        raise ValueError("is truncated: its gzip stream ends early") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"is corrupt ({describe(error)})") from error


def checksum(unpacked: bytes) -> str:
    """Of the unpacked bytes, because distributions pack the same files differently."""
    return hashlib.md5(unpacked, usedforsecurity=False).hexdigest()


def _parse(content: bytes, dimensions: int) -> NDArray[np.uint8]:
    header = struct.Struct(f">4s{dimensions}I")
    if len(content) < header.size:
        raise ValueError(f"is truncated: its {len(content)} bytes do not hold an IDX header")
    magic, *shape = header.unpack_from(content)
    if magic != bytes([0, 0, UNSIGNED_BYTE, dimensions]):
        raise ValueError(f"is not a {dimensions}-dimensional IDX file of unsigned bytes")
    promised, found = math.prod(shape), len(content) - header.size
    if found != promised:
        fault = "truncated" if found < promised else "corrupt"
        raise ValueError(f"is {fault}: its header promises {promised:,} values, not {found:,}")
    if not promised:
        raise ValueError("holds no data")
    return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)
