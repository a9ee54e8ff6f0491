"""The published IDX data sets, and getting hold of their files."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedsim.data import idx
from fedsim.data.download import cache_of, fill_cache

SYSTEM_FOLDER = Path("/usr/share/datasets")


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
    cache = cache_of(published.name)
    if missing := _missing(published, cache):
        checks = {f"{published.url}/{name}.gz": partial(_verify, missing[name]) for name in missing}
        fill_cache(cache, checks)
    return cache, "Delete it, and the next run will download it again."


def _missing(published: Published, folder: Path) -> dict[str, str]:
    files = zip(idx.FILE_NAMES, published.checksums, strict=True)
    return {name: checksum for name, checksum in files if not idx.find(folder, name)}


def _verify(checksum: str, content: bytes) -> None:
    if idx.checksum(idx.unpack(content)) != checksum:
        raise ValueError("does not have the published checksum")
