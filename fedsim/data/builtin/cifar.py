"""CIFAR-10 and CIFAR-100: the binary version, or the pickled one that torchvision downloads."""

import io
import logging
import tarfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np
import torch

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
from fedsim.data.builtin.pickled import as_text, read_pickled
from fedsim.data.examples import Resident
from fedsim.data.federation import Target
from fedsim.data.source import Source
from fedsim.errors import InputError, describe
from fedsim.files import GZIP_MAGIC

logger = logging.getLogger(__name__)

_IMAGE, _PIXELS = (3, 32, 32), 3072


@dataclass(frozen=True)
class Cifar:
    name: str
    url: str
    checksum: str  # the archive's published MD5 sum
    folder: str  # that the archive unpacks to
    batches: tuple[str, ...]  # the last is the test set
    names_file: str
    classes: int
    label_bytes: int  # before each image in the binary version. The last is the class.
    rows: int = 60_000
    label_key: str | None = None  # only in the Python version

    @property
    def archive(self) -> str:
        return self.url.rpartition("/")[2]


CIFAR10 = Cifar(
    name="cifar10",
    url="https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    checksum="c32a1d4ab5d03f1284b67883e8d87530",
    folder="cifar-10-batches-bin",
    batches=(*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"),
    names_file="batches.meta.txt",
    classes=10,
    label_bytes=1,
)
CIFAR100 = Cifar(
    name="cifar100",
    url="https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
    checksum="03b5dce01913d631647c71ecec9e9cb8",
    folder="cifar-100-binary",
    batches=("train.bin", "test.bin"),
    names_file="fine_label_names.txt",
    classes=100,
    label_bytes=2,
)
PYTHON_VERSIONS = {
    "cifar10": replace(
        CIFAR10,
        url="https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
        checksum="c58f30108f718f92721af3b95e74349a",
        folder="cifar-10-batches-py",
        batches=tuple(name.removesuffix(".bin") for name in CIFAR10.batches),
        names_file="batches.meta",
        label_key="label",
    ),
    "cifar100": replace(
        CIFAR100,
        url="https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
        checksum="eb9058c3a382ffc7106e4002c42a8d85",
        folder="cifar-100-python",
        batches=("train", "test"),
        names_file="meta",
        label_key="fine_label",
    ),
}


def load_cifar(cifar: Cifar, folder: Path | None) -> Source:
    if folder is not None:
        return _source(*_own_files((cifar, PYTHON_VERSIONS[cifar.name]), folder), REPLACE)
    path = cache_of(cifar.name) / cifar.archive
    if not path.is_file():
        download(path.parent, cifar.url.rpartition("/")[0], {cifar.archive: cifar.checksum})
    with naming_file(path, DELETE):
        if checksum(content := path.read_bytes()) != cifar.checksum:
            raise ValueError(f"does not have the checksum of {cifar.name}")
        files = _members([cifar], content)
    return _source(cifar, path, files, DELETE)


def _own_files(versions: Sequence[Cifar], folder: Path) -> tuple[Cifar, Path, dict[str, bytes]]:
    """The first version that is there, where its files are, and their contents by name."""
    for cifar in versions:
        for home in folder, folder / cifar.folder:
            if (home / cifar.batches[-1]).is_file():
                files = {}
                for name in (*cifar.batches, cifar.names_file):
                    with naming_file(home / name, REPLACE), suppress(FileNotFoundError):
                        files[name] = (home / name).read_bytes()
                return cifar, home, files
        if path := folder if folder.is_file() else find(folder, cifar.archive.removesuffix(".gz")):
            return _own_archive(versions, path)
    archives, tests = zip(*((each.archive, each.batches[-1]) for each in versions), strict=True)
    raise InputError(
        f"data.folder: {folder} holds neither {' nor '.join(archives)}, nor their files, such as "
        f"{' or '.join(tests)}."
    )


def _own_archive(versions: Sequence[Cifar], path: Path) -> tuple[Cifar, Path, dict[str, bytes]]:
    with naming_file(path, REPLACE):
        files = _members(versions, content := path.read_bytes())
    cifar = max(versions, key=lambda each: len(files.keys() & each.batches))
    if content.startswith(GZIP_MAGIC) and checksum(content) != cifar.checksum:
        logger.warning("%s is not the published %s. It is used as it is.", path, cifar.name)
    return cifar, path, files


def _members(versions: Sequence[Cifar], content: bytes) -> dict[str, bytes]:
    """Read into memory, so no path in the archive reaches the disk."""
    files, wanted = {}, {name for each in versions for name in (*each.batches, each.names_file)}
    try:
        with tarfile.open(fileobj=io.BytesIO(unpack(content)), mode="r:") as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                is_wanted = member.isfile() and not member.issparse() and name in wanted
                if is_wanted and (file := archive.extractfile(member)):
                    files[name] = file.read()
    except tarfile.TarError as error:
        raise ValueError(f"is not a valid archive ({describe(error)})") from error
    return files


def _source(cifar: Cifar, home: Path, files: dict[str, bytes], cure: str) -> Source:
    batches = []
    for name in cifar.batches:
        if name not in files:
            raise InputError(f"{home} lacks {name}, of {cifar.name}. {cure}")
        with naming_file(f"{home}: {name}", cure):
            images, labels = (_unpickled if cifar.label_key else _records)(cifar, files[name])
            if odd := [label for label in labels if not 0 <= label < cifar.classes]:
                raise ValueError(f"is corrupt, as it has the label {odd[0]}")
        batches.append((images, labels))
    y = torch.tensor([label for _, labels in batches for label in labels])
    pixels = np.empty((len(y), _PIXELS), np.float32)  # in rows, however the batches lie
    np.concatenate([images for images, _ in batches], out=pixels)
    if len(y) != cifar.rows:
        logger.warning("%s has %d images, but %s has %d.", home, len(y), cifar.name, cifar.rows)
    with naming_file(f"{home}: {cifar.names_file}", cure):
        names = _names(cifar, files.get(cifar.names_file, b""))
    if not len(names) == len(set(names)) == cifar.classes:
        logger.info("The classes go by their numbers, as no %s names each.", cifar.names_file)
        names = list(map(str, range(cifar.classes)))
    x = torch.from_numpy(pixels).view(-1, *_IMAGE).div_(255)
    return Source(Resident(x, y), Target.of_classes(tuple(names)), len(batches[-1][1]))


def _records(cifar: Cifar, content: bytes) -> tuple[np.ndarray, list[int]]:
    size, width = len(content), cifar.label_bytes + _PIXELS
    if not size or size % width:
        raise ValueError(f"is truncated, as {size:,} bytes are not whole records of {width:,}")
    records = np.frombuffer(content, np.uint8).reshape(-1, width)
    return records[:, cifar.label_bytes :], records[:, cifar.label_bytes - 1].tolist()


def _unpickled(cifar: Cifar, content: bytes) -> tuple[np.ndarray, list[int]]:
    batch, key = read_pickled(content), f"{cifar.label_key}s"
    images, labels = batch.get("data"), batch.get(key)
    if not (type(labels) is list and labels and all(type(label) is int for label in labels)):
        raise ValueError(f"has no list of whole numbers called {key}")
    if not (isinstance(images, np.ndarray) and images.shape == (len(labels), _PIXELS)):
        raise ValueError(f"has no data of {_PIXELS:,} bytes for each of its {len(labels):,} labels")
    return images, labels


def _names(cifar: Cifar, content: bytes) -> list[str]:
    if not (cifar.label_key and content):
        return as_text(content).split()
    names = read_pickled(content).get(f"{cifar.label_key}_names")
    return list(map(as_text, names)) if type(names) is list else []
