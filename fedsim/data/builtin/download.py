"""Downloading a published data set, once, into the user's cache."""

import gzip
import io
import zlib
from collections.abc import Callable, Mapping
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from filelock import FileLock
from platformdirs import user_cache_path
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from fedsim.errors import InputError, describe
from fedsim.files import write_atomically
from fedsim.terminal import console

TIMEOUT_SECONDS = 30.0  # of silence, not for the whole download
GZIP_MAGIC = b"\x1f\x8b"
CHUNK_BYTES = 2**16
# What to do about a damaged file: one in the cache, and one of the user's own.
DELETE = "Delete it, and the next run will download it again."
REPLACE = "Replace it with an intact copy."

Check = Callable[[bytes], None]  # raises a ValueError that goes on from "The download ..."


def cache_of(name: str) -> Path:
    return user_cache_path("fedsim") / name


def fill_cache(cache: Path, checks: Mapping[str, Check]) -> None:
    """Save each URL's file under its own name, once it has passed its check."""
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # Of several runs that start together, one downloads and the others find the files.
        with FileLock(cache.with_suffix(".lock")):
            for url, check in checks.items():
                if not (path := cache / url.rpartition("/")[2]).is_file():
                    write_atomically(path, _download(url, check))
    except OSError as error:
        raise InputError(
            f"Cannot save {cache.name} in {cache} ({describe(error)}). "
            "Make room or grant access there, or name a copy in data.folder."
        ) from error


def _download(url: str, check: Check) -> bytes:
    cure = "Try again, or fetch the data set yourself and name its folder in data.folder."
    try:
        content = _receive(url)
    except (OSError, HTTPException) as error:
        raise InputError(f"Cannot download {url} ({describe(error)}). {cure}") from error
    try:
        check(content)
    except ValueError as error:
        raise InputError(f"The download of {url} {error}. {cure}") from error
    return content


def _receive(url: str) -> bytes:
    columns = "{task.description}", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    content = io.BytesIO()
    with (
        urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        Progress(*columns, console=console) as progress,
    ):
        task = progress.add_task(f"Downloading {url.rpartition('/')[2]}", total=response.length)
        while chunk := response.read(CHUNK_BYTES):
            progress.advance(task, content.write(chunk))
    return content.getvalue()


def find(folder: Path, name: str) -> Path | None:
    """The file, unpacked if both forms are there, since that is quicker to read."""
    return next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)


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
