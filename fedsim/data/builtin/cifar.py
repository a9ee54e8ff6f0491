"""CIFAR-10 and CIFAR-100 in their binary form: records of label bytes, then 3x32x32 pixels."""

import io
import logging
import tarfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import torch

from fedsim.data.builtin.download import (
    DELETE,
    GZIP_MAGIC,
    REPLACE,
    cache_of,
    checksum,
    download,
    find,
    naming_file,
    unpack,
)
from fedsim.data.examples import Resident
from fedsim.data.federation import Target
from fedsim.data.source import Source
from fedsim.errors import InputError, describe

logger = logging.getLogger(__name__)

_IMAGE = (3, 32, 32)


@dataclass(frozen=True)
class Cifar:
    name: str
    url: str
    checksum: str  # the archive's published MD5 sum
    folder: str  # that the archive unpacks to
    batches: tuple[str, ...]  # the last is the test set
    names_file: str
    classes: int
    label_bytes: int  # the last is the class
    rows: int = 60_000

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


def load_cifar(cifar: Cifar, folder: Path | None) -> Source:
    if folder is not None:
        return _source(cifar, *_own_files(cifar, folder), REPLACE)
    path = cache_of(cifar.name) / cifar.archive
    if not path.is_file():
        download(path.parent, cifar.url.rpartition("/")[0], {cifar.archive: cifar.checksum})
    with naming_file(path, DELETE):
        if checksum(content := path.read_bytes()) != cifar.checksum:
            raise ValueError(f"does not have the checksum of {cifar.name}")
        files = _members(cifar, content)
    return _source(cifar, path, files, DELETE)


def _own_files(cifar: Cifar, folder: Path) -> tuple[Path, dict[str, bytes]]:
    """Where the files are, and their contents by name."""
    for home in folder, folder / cifar.folder:
        if (home / cifar.batches[-1]).is_file():
            files = {}
            for name in (*cifar.batches, cifar.names_file):
                with naming_file(home / name, REPLACE), suppress(FileNotFoundError):
                    files[name] = (home / name).read_bytes()
            return home, files
    path = folder if folder.is_file() else find(folder, cifar.archive.removesuffix(".gz"))
    if path is None:
        raise InputError(
            f"data.folder: {folder} holds neither {cifar.archive} nor its files, such as "
            f"{cifar.batches[-1]}. The Python version will not do, as it is pickled."
        )
    with naming_file(path, REPLACE):
        files = _members(cifar, content := path.read_bytes())
    if content.startswith(GZIP_MAGIC) and checksum(content) != cifar.checksum:
        logger.warning("%s is not the published %s. It is used as it is.", path, cifar.name)
    return path, files


def _members(cifar: Cifar, content: bytes) -> dict[str, bytes]:
    """Read into memory, so no path in the archive reaches the disk."""
    files = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(unpack(content)), mode="r:") as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                is_wanted = member.isfile() and name in (*cifar.batches, cifar.names_file)
                if is_wanted and (file := archive.extractfile(member)):
                    files[name] = file.read()
    except tarfile.TarError as error:
        raise ValueError(f"is not a valid archive ({describe(error)})") from error
    return files


def _source(cifar: Cifar, home: Path, files: dict[str, bytes], cure: str) -> Source:
    batches = [_records(cifar, home, name, files, cure) for name in cifar.batches]
    pixels = np.concatenate([batch[:, cifar.label_bytes :] for batch in batches], dtype=np.float32)
    y = np.concatenate([batch[:, cifar.label_bytes - 1] for batch in batches], dtype=np.int64)
    if len(y) != cifar.rows:
        logger.warning("%s has %d images, but %s has %d.", home, len(y), cifar.name, cifar.rows)
    names = files.get(cifar.names_file, b"").decode(errors="replace").split()
    if not len(names) == len(set(names)) == cifar.classes:
        logger.info("The classes go by their numbers, as no %s names each.", cifar.names_file)
        names = list(map(str, range(cifar.classes)))
    x = torch.from_numpy(pixels).view(-1, *_IMAGE).div_(255)
    return Source(
        Resident(x, torch.from_numpy(y)), Target.of_classes(tuple(names)), len(batches[-1])
    )


def _records(cifar: Cifar, home: Path, name: str, files: dict[str, bytes], cure: str) -> np.ndarray:
    if name not in files:
        raise InputError(f"{home} lacks {name}, of the binary version of {cifar.name}. {cure}")
    size, width = len(files[name]), cifar.label_bytes + int(np.prod(_IMAGE))
    if not size or size % width:
        raise InputError(
            f"{home}: {name} is truncated, as {size:,} bytes are not whole records of {width:,}. "
            + cure
        )
    records = np.frombuffer(files[name], np.uint8).reshape(-1, width)
    if (label := records[:, cifar.label_bytes - 1].max()) >= cifar.classes:
        raise InputError(f"{home}: {name} is corrupt, as it has the label {label}. {cure}")
    return records
