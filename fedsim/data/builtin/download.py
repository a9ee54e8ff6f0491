"""A published data set's files: downloading them once into the user's cache, and reading them."""

import gzip
import hashlib
import io
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

from fedsim import limits
from fedsim.errors import InputError, describe
from fedsim.files import GZIP_MAGIC
from fedsim.terminal import console

TIMEOUT_SECONDS = 30.0  # of silence, not for the whole download
RETRIES = 2
_UNMEASURED_BYTES = 2**28  # a file that unpacks to more is measured before it is held
# What to do about a damaged file: one in the cache, and one of the user's own.
DELETE = "Delete it, and the next run will download it again."
REPLACE = "Replace it with an intact copy."


def cache_of(name: str) -> Path:
    return user_cache_path("fedsim") / name


def download(
    cache: Path, url: str, checksums: Mapping[str, str], checked: Callable[[bytes], bytes] = bytes
) -> None:
    """Save the files under `url` that `cache` lacks. Their sums are of what `checked` gives."""
    import pooch
    from requests import RequestException

    receive = pooch.HTTPDownloader(console.is_terminal, chunk_size=2**16, timeout=TIMEOUT_SECONDS)

    def receive_checked(address: str, file: str, files: Any) -> None:
        receive(address, file, files)
        if checksum(checked(Path(file).read_bytes())) != checksums[address.rpartition("/")[2]]:
            raise ValueError("does not have the published checksum")

    files = pooch.create(cache, url, registry=dict.fromkeys(checksums), retry_if_failed=RETRIES)
    cure = "Try again, or fetch the data set yourself and name its folder in data.folder."
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # Of several runs that start together, one downloads and the others find the files.
        with FileLock(cache.with_suffix(".lock")):
            for name in checksums:
                files.fetch(name, downloader=receive_checked)
    except RequestException as error:
        raise InputError(f"Cannot download {url}/{name} ({describe(error)}). {cure}") from error
    except ValueError as error:
        raise InputError(f"The download of {url}/{name} {error}. {cure}") from error
    except OSError as error:
        raise InputError(
            f"Cannot save {cache.name} in {cache} ({describe(error)}). "
            "Make room or grant access there, or name a copy in data.folder."
        ) from error


def find(folder: Path, name: str) -> Path | None:
    """The file, unpacked if both forms are there, since that is quicker to read."""
    return next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)


@contextmanager
def naming_file(path: Path | str, cure: str) -> Iterator[None]:
    """The message of a ValueError should go on from the file's name."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). {cure}") from error
    except ValueError as error:
        raise InputError(f"{path} {error}. {cure}") from error


def unpack(content: bytes) -> bytes:
    # Browsers unpack a download without renaming it, so the suffix proves nothing.
    if not content.startswith(GZIP_MAGIC):
        return content
    try:
        with gzip.open(io.BytesIO(content)) as file:
            if len(start := file.read(_UNMEASURED_BYTES)) < _UNMEASURED_BYTES:
                return start
            while file.read(2**22):  # each byte is a pixel, and will be a float32 as well
                if lack := limits.lack_of_memory(5 * file.tell()):
                    raise ValueError(f"is too large: unpacked, it {lack}")
        return gzip.decompress(content)
    except EOFError as error:
        raise ValueError("is truncated: its gzip stream ends early") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"is corrupt ({describe(error)})") from error


def checksum(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()
