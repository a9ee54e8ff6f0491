"""The built-in sources, by name."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch

from fedsim.data.builtin import synthetic
from fedsim.data.builtin.cifar import CIFAR10, CIFAR100, load_cifar
from fedsim.data.builtin.download import find
from fedsim.data.builtin.mnist import FASHION_MNIST, FILE_NAMES, MNIST, load_folder, load_published
from fedsim.data.examples import Resident
from fedsim.data.federation import Target
from fedsim.data.source import Source
from fedsim.errors import InputError, suggestion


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
    return load_folder(path)


def is_idx_folder(path: Path) -> bool:
    return any(find(path, name) for name in FILE_NAMES)


def _load_digits(folder: Path | None) -> Source:
    if folder is not None:
        raise InputError("digits comes with scikit-learn, not from a folder. Remove data.folder.")
    # Straight from its file, since importing scikit-learn takes as long as importing torch.
    package = Path(str(distribution("scikit-learn").locate_file("sklearn")))
    table = np.loadtxt(package / "datasets/data/digits.csv.gz", delimiter=",")
    pixels, labels = table[:, :-1], table[:, -1]
    x = torch.tensor(pixels, dtype=torch.float32).reshape(-1, 1, 8, 8) / 16
    y = torch.tensor(labels, dtype=torch.int64)
    return Source(Resident(x, y), Target.numbered(int(y.max()) + 1))


SOURCES: dict[str, Callable[[Path | None], Source]] = {
    "cifar10": partial(load_cifar, CIFAR10),
    "cifar100": partial(load_cifar, CIFAR100),
    "digits": _load_digits,
    "fashion-mnist": partial(load_published, FASHION_MNIST),
    "mnist": partial(load_published, MNIST),
}
BUILT_IN = (*SOURCES, synthetic.NAME)
