"""The published IDX data sets, and getting hold of their files."""

import io
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from filelock import FileLock
from platformdirs import user_cache_path
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from fedsim.data import idx
from fedsim.errors import InputError, describe
from fedsim.files import write_atomically
from fedsim.terminal import console

SYSTEM_FOLDER = Path("/usr/share/datasets")
TIMEOUT_SECONDS = 30.0  # of silence, not for the whole download
CHUNK_BYTES = 2**16


@dataclass(frozen=True)
class Published:
    name: str
    url: str  # of the folder that holds the gzipped files
    checksums: tuple[str, ...]  # of the unpacked files, in the order of idx.FILE_NAMES
    classes: tuple[str, ...]


FASHION_MNIST = Published(
    name="fashion-mnist",
    url="https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
    checksums=(
        "f4a8712d7a061bf5bd6d2ca38dc4d50a",
        "9018921c3c673c538a1fc5bad174d6f9",
        "8181f5470baa50b63fa0f6fddb340f0a",
        "15d484375f8d13e6eb1aabb0c3f46965",
    ),
    classes=(
        "T-shirt/top",
        "Trouser",
        "Pullover",
        "Dress",
        "Coat",
        "Sandal",
        "Shirt",
        "Sneaker",
        "Bag",
        "Ankle boot",
    ),
)

MNIST = Published(
    name="mnist",
    url="https://ossci-datasets.s3.amazonaws.com/mnist",
    checksums=(
        "6bbc9ace898e44ae57da46a324031adb",
        "a25bea736e30d166cdddb491f175f624",
        "2646ac647ad5339dbf082846283269ea",
        "27ae3e4e09519cfbb04c329615203637",
    ),
    classes=tuple("0123456789"),
)


def obtain(published: Published) -> tuple[Path, str]:
    """A folder that holds the four files, and what to do should one of them prove damaged."""
    system = SYSTEM_FOLDER / published.name
    if not _missing(published, system):
        return system, "Reinstall its system package, or name another copy in data.folder."
    cache = user_cache_path("fedsim") / published.name
    if _missing(published, cache):
        _fill(cache, published)
    return cache, "Delete it, and the next run will download it again."


def _missing(published: Published, folder: Path) -> dict[str, str]:
    files = zip(idx.FILE_NAMES, published.checksums, strict=True)
    return {name: checksum for name, checksum in files if not idx.find(folder, name)}


def _fill(cache: Path, published: Published) -> None:
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # Of several runs that start together, one downloads and the others find the files.
        with FileLock(cache.with_suffix(".lock")):
            for name, checksum in _missing(published, cache).items():
                content = _download(f"{published.url}/{name}.gz", checksum)
                write_atomically(cache / f"{name}.gz", content)
    except OSError as error:
        raise InputError(
            f"Cannot save {published.name} in {cache} ({describe(error)}). "
            "Make room or grant access there, or name a copy in data.folder."
        ) from error


def _download(url: str, checksum: str) -> bytes:
    cure = "Try again, or fetch the four IDX files yourself and name their folder in data.folder."
    try:
        content = _receive(url)
    except (OSError, HTTPException) as error:
        raise InputError(f"Cannot download {url} ({describe(error)}). {cure}") from error
    try:
        unpacked = idx.unpack(content)
    except ValueError as error:
        raise InputError(f"The download of {url} {error}. {cure}") from error
    if idx.checksum(unpacked) != checksum:
        raise InputError(f"The download of {url} does not have the published checksum. {cure}")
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
