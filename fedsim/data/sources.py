"""Data sets by name, whole, before they are divided among clients."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from fedsim.data import idx, synthetic
from fedsim.data.cifar import CIFAR10, CIFAR100, load_cifar
from fedsim.data.examples import Resident
from fedsim.data.federation import Target
from fedsim.data.published import FASHION_MNIST, MNIST, Published, obtain
from fedsim.data.source import Source, numbered_classes
from fedsim.errors import InputError, suggestion

logger = logging.getLogger(__name__)


def load_source(source: str, folder: Path | None = None) -> Source:
    """Load a built-in source, from `folder` if one is named, or a folder of IDX files."""
    if source in SOURCES:
        return SOURCES[source](folder)
    path = Path(source)
    if not path.is_absolute() or not path.is_dir():
        raise InputError(
            f"data.source {source!r} is neither a built-in name nor a file or folder. "
            + suggestion(path.name, BUILT_IN)
        )
    if folder is not None:
        raise InputError("data.source is a folder already. Remove data.folder.")
    return _load_own_folder(path, expected=None)


def is_idx_folder(path: Path) -> bool:
    return any(idx.find(path, name) for name in idx.FILE_NAMES)


def _load_digits(folder: Path | None) -> Source:
    from sklearn.datasets import load_digits

    if folder is not None:
        raise InputError("digits comes with scikit-learn, not from a folder. Remove data.folder.")
    pixels, labels = load_digits(return_X_y=True)
    x = torch.tensor(pixels, dtype=torch.float32).reshape(-1, 1, 8, 8) / 16
    y = torch.tensor(labels, dtype=torch.int64)
    return Source(Resident(x, y), numbered_classes(y))


def _load_published(published: Published, folder: Path | None) -> Source:
    if folder is not None:
        return _load_own_folder(folder, expected=published)
    folder, cure = obtain(published)
    files = _read_files(folder, cure)
    if altered := _altered(files, published):
        raise InputError(f"{altered[0]} does not have the checksum of {published.name}. {cure}")
    return _join(files, published.classes, cure)


def _load_own_folder(folder: Path, expected: Published | None) -> Source:
    cure = "Replace it with an intact copy."
    files = _read_files(folder, cure)
    known = next((known for known in (FASHION_MNIST, MNIST) if not _altered(files, known)), None)
    source = _join(files, known.classes if known else None, cure)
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
    for name in idx.FILE_NAMES:
        if not (path := idx.find(folder, name)):
            raise InputError(
                f"{folder} lacks {name}. It needs these files, gzipped or not: "
                f"{', '.join(idx.FILE_NAMES)}."
            )
        files.append(_File(path, *idx.read(path, cure)))
    return files


def _altered(files: list[_File], published: Published) -> list[Path]:
    pairs = zip(files, published.checksums, strict=True)
    return [file.path for file, checksum in pairs if file.checksum != checksum]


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
    target = Target.of_classes(classes) if classes else numbered_classes(y)
    return Source(Resident(x, y), target, test_rows=len(test_labels.values))


SOURCES: dict[str, Callable[[Path | None], Source]] = {
    "cifar10": partial(load_cifar, CIFAR10),
    "cifar100": partial(load_cifar, CIFAR100),
    "digits": _load_digits,
    "fashion-mnist": partial(_load_published, FASHION_MNIST),
    "mnist": partial(_load_published, MNIST),
}
BUILT_IN = (*SOURCES, synthetic.NAME)
