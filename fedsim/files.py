"""Files that a crash or a full disk does not harm, whether written whole or a line at a time."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from fedsim import limits
from fedsim.errors import InputError, describe

GZIP_MAGIC = b"\x1f\x8b"
PARTIAL_SUFFIX = ".partial"


@contextmanager
def reading(path: Path, *signs_of_damage: type[Exception]) -> Iterator[None]:
    """Name a stored file that cannot be read or parsed."""
    damage: tuple[type[Exception], ...] = (ValueError, LookupError, TypeError, *signs_of_damage)
    try:
        with limits.nesting():
            yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error
    except damage as error:
        raise InputError(f"{path} is damaged: {describe(error)}.") from error


def parse_json(content: bytes | str) -> Any:
    with limits.nesting():
        return json.loads(content)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file in an error that comes without one, as a full disk's does."""
    try:
        yield
    except (OSError, RuntimeError) as raised:
        error = raised if isinstance(raised, OSError) else raised.__context__  # torch.save hides it
        if not isinstance(error, OSError):
            raise
        if error.errno and error.filename in (None, f"{path}{PARTIAL_SUFFIX}"):
            error.filename = str(path)
        raise error from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with writing(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def create(path: Path, content: bytes | str) -> None:
    """Never over another file. If it cannot be written whole, none is left."""
    file = path.open("xb")
    try:
        with writing(path), file:
            file.write(content.encode() if isinstance(content, str) else content)
    except OSError:
        path.unlink()
        raise


def create_durably(path: Path, content: bytes | str) -> None:
    """Its name, too, survives a power cut. Windows has no way to ask for that."""
    write_atomically(path, content)
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            with writing(path):
                os.fsync(folder)
        finally:
            os.close(folder)


def json_line(entry: object) -> bytes:
    return json.dumps(entry).encode() + b"\n"


class AppendLog:
    """A file that grows by lines. A crash can tear the last, so only `length` bytes of it stand."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.length = 0

    def read(self) -> tuple[bytes, bytes]:
        """The whole lines, which then stand, and what follows them. A missing file is empty."""
        content = self.path.read_bytes() if self.path.exists() else b""
        self.length = content.rfind(b"\n") + 1
        return content[: self.length], content[self.length :]

    def replace(self, content: bytes, durably: bool = False) -> None:
        (create_durably if durably else write_atomically)(self.path, content)
        self.length = len(content)

    def append(self, content: bytes, durably: bool = False) -> None:
        """It goes in the place of whatever does not stand."""
        with writing(self.path), self.path.open("ab") as file:
            if file.tell() > self.length:
                file.truncate(self.length)
            file.write(content)
            if durably:
                file.flush()
                os.fsync(file.fileno())
        self.length += len(content)

    def cut(self, length: int) -> None:
        self.length = length
        self.append(b"")

    def sync(self) -> None:
        with writing(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())
