"""MNIST, Fashion-MNIST, and any other data set of the same four IDX files."""

import logging
import math
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from fedsim.data.builtin.download import (
    DELETE,
    REPLACE,
    cache_of,
    checksum,
    download,
    find,
    naming_file,
    unpack,
)
from fedsim.data.checks import counted_classes
from fedsim.data.examples import Resident
from fedsim.data.federation import Target
from fedsim.data.source import Source
from fedsim.errors import InputError

logger = logging.getLogger(__name__)

FILE_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
UNSIGNED_BYTE = 0x08
SYSTEM_FOLDER = Path("/usr/share/datasets")


@dataclass(frozen=True)
class Published:
    name: str
    url: str  # of the folder that holds the gzipped files
    # In the order of FILE_NAMES, and unpacked, since distributions pack the same files differently.
    checksums: tuple[str, ...]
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


def load_published(published: Published, folder: Path | None) -> Source:
    if folder is not None:
        return load_folder(folder, expected=published)
    folder, cure = _obtain(published)
    files = _read_files(folder, cure)
    if altered := _altered(files, published):
        raise InputError(f"{altered[0]} does not have the checksum of {published.name}. {cure}")
    return _join(files, published.classes, cure)


def load_folder(folder: Path, expected: Published | None = None) -> Source:
    files = _read_files(folder, REPLACE)
    known = next((known for known in (FASHION_MNIST, MNIST) if not _altered(files, known)), None)
    source = _join(files, known.classes if known else None, REPLACE)
    if expected and (altered := _altered(files, expected)):
        logger.warning(
            "%s is not the published %s: %s did not match. The files are used as they are.",
            folder,
            expected.name,
            ", ".join(path.name for path in altered),
        )
    return source


@dataclass(frozen=True)
class _File:
    path: Path
    values: NDArray[np.uint8]
    checksum: str


def _read_files(folder: Path, cure: str) -> list[_File]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Point data.folder at the four IDX files.")
    files = []
    for name in FILE_NAMES:
        if not (path := find(folder, name)):
            raise InputError(
                f"{folder} lacks {name}. It needs these files, gzipped or not: "
                f"{', '.join(FILE_NAMES)}."
            )
        with naming_file(path, cure):
            content = unpack(path.read_bytes())
            files.append(
                _File(path, _parse_idx(content, 3 if "idx3" in name else 1), checksum(content))
            )
    return files


def _altered(files: list[_File], published: Published) -> list[Path]:
    pairs = zip(files, published.checksums, strict=True)
    return [file.path for file, md5 in pairs if file.checksum != md5]


def _join(files: list[_File], classes: tuple[str, ...] | None, cure: str) -> Source:
    train_images, train_labels, test_images, test_labels = files
    for images, labels in (train_images, train_labels), (test_images, test_labels):
        if len(images.values) != len(labels.values):
            raise InputError(
                f"{labels.path} has {len(labels.values):,} labels for the "
                f"{len(images.values):,} images in {images.path.name}. {cure}"
            )
    if test_images.values.shape[1:] != train_images.values.shape[1:]:
        raise InputError(
            f"{test_images.path} has images of size {test_images.values.shape[1:]}, but the "
            f"training images are {train_images.values.shape[1:]}. {cure}"
        )
    pixels = np.concatenate([train_images.values, test_images.values], dtype=np.float32)
    x = torch.from_numpy(pixels).unsqueeze(1).div_(255)
    y = torch.from_numpy(np.concatenate([train_labels.values, test_labels.values], dtype=np.int64))
    target = Target.of_classes(classes) if classes else Target.numbered(int(y.max()) + 1)
    inferred = counted_classes(target, len(classes or ()))
    return Source(Resident(x, y), target, test_rows=len(test_labels.values), inferred=inferred)


def _obtain(published: Published) -> tuple[Path, str]:
    """A folder that holds the four files, and what to do should one of them prove damaged."""
    system = SYSTEM_FOLDER / published.name
    if all(find(system, name) for name in FILE_NAMES):
        return system, "Reinstall its system package, or name another copy in data.folder."
    cache, files = cache_of(published.name), zip(FILE_NAMES, published.checksums, strict=True)
    if missing := {f"{name}.gz": md5 for name, md5 in files if not find(cache, name)}:
        download(cache, published.url, missing, unpack)
    return cache, DELETE


def _parse_idx(content: bytes, dimensions: int) -> NDArray[np.uint8]:
    """A header, then an array of bytes."""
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
