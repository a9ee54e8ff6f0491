"""What a file or folder holds, and how several such parts become one source."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedsim import limits
from fedsim.data import checks
from fedsim.data.checks import naming_rows
from fedsim.data.examples import Block, Examples, Moment, OnDemand, Resident, concatenate
from fedsim.data.federation import Indices, Target
from fedsim.data.paths import SPLITS, natural_order
from fedsim.data.source import UNASSIGNED, Source
from fedsim.errors import InputError, counted, listed

logger = logging.getLogger(__name__)

LARGE_BYTES = 2**28  # inputs that take more, as they are stored, stay on disk
_SAMPLE_ROWS = 100
_CHANNELS = (1, 3, 4)
_NAMED_BY_ROWS = (
    "data.classes: without it, the classes are those that the private rows name, which epsilon "
    "does not cover. List them."
)


class Stored(Protocol):
    """An array, in memory or not."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def itemsize(self) -> int: ...

    def __getitem__(self, rows: Any, /) -> Any: ...


@dataclass(frozen=True)
class Part:
    split: str
    name: str
    x: Stored
    y: np.ndarray  # numbers, or the names of classes
    place: Callable[[int], str]  # where the user finds a row
    clients: Sequence[str] | None = None
    owners: Indices | None = None  # into `clients`
    weights: np.ndarray | None = None
    classes: tuple[str, ...] = ()  # if the format fixes them
    inferred: tuple[str, ...] = ()  # as a source has them
    pairs: Any = None  # the files that hold its labels, until `masks.with_labels` reads them
    target: Target | None = None  # of those, whose `y` is checked already, and in a small type


def assemble(
    parts: Sequence[Part], num_classes: int | None = None, names: Sequence[str] | None = None
) -> Source:
    parts = sorted(parts, key=lambda part: SPLITS.index(part.split))
    for part in parts:
        rows, shape = min(len(part.y), _SAMPLE_ROWS), part.x.shape[1:]
        size = rows * prod(shape) * max(4, part.x.itemsize)
        cure = "Use smaller inputs, or for images a smaller data.image_size."
        limits.check_memory(part.name, size, f"{counted(rows, 'input')} of shape {shape}", cure)
    _check_alike(parts)
    classes, inferred = parts[0].classes, [each for part in parts for each in part.inferred]
    if parts[0].y.dtype.kind == "U":
        parts, classes = _numbered(parts, names)
        inferred += [] if names else [_NAMED_BY_ROWS]
    elif names:
        raise InputError("data.classes: this source's labels are not names. Remove the key.")
    if classes and num_classes:
        raise InputError(
            "data.num_classes: this source names its classes. Remove the key, or use data.classes."
        )
    examples = concatenate([_examples(part) for part in parts])
    if (target := parts[0].target) is None:
        assert examples.labels is not None
        target = checks.infer_target(examples.labels, len(classes) or num_classes)
    count = len(target.classes if parts[0].target else classes) or num_classes
    held = {split: sum(len(p.y) for p in parts if p.split == split) for split in SPLITS}
    return Source(
        examples,
        Target.of_classes(classes) if classes and target.kind == "class" else target,
        held["test"],
        held["validation"],
        *_owners(parts),
        weights=_weights(parts),
        inferred=(*dict.fromkeys(inferred), *checks.counted_classes(target, count)),
    )


def as_inputs(array: np.ndarray) -> Tensor:
    """Images of bytes as [channels, height, width] in [0, 1]. Else int64, or else float32."""
    if _are_images(array.dtype, array.ndim):
        if array.ndim == 3:
            array = array[:, None]
        elif array.shape[1] not in _CHANNELS and array.shape[3] in _CHANNELS:
            array = array.transpose(0, 3, 1, 2)
        return torch.from_numpy(array.astype(np.float32, order="C")).div_(255)
    with np.errstate(over="ignore"):  # the result is infinite, which is refused
        return torch.from_numpy(np.require(array, input_type(array.dtype, array.ndim), ["C", "W"]))


def input_type(stored: np.dtype, axes: int) -> np.dtype:
    return np.dtype(
        np.int64 if stored.kind in "iu" and not _are_images(stored, axes) else np.float32
    )


def _are_images(stored: np.dtype, axes: int) -> bool:
    return stored == np.uint8 and axes in (3, 4)


def _check_alike(parts: Sequence[Part]) -> None:
    def form(part: Part) -> str:
        with naming_rows(part.place):
            x = as_inputs(part.x[np.arange(1)])
        kind = {"U": "text", "f": "floats"}.get(part.y.dtype.kind, "integers")
        labels = f"{counted(prod(part.y.shape[1:]), 'label')} a row, as {kind}"
        return f"inputs {tuple(x.shape[1:])} of {x.dtype} and {labels}"

    first, expected = parts[0], form(parts[0])
    for part in parts[1:]:
        if (found := form(part)) != expected:
            raise InputError(
                f"{part.name} has {found}, but {first.name} has {expected}. Store them alike."
            )
        for what in ("clients", "weights") if part.split == "train" else ():
            if (getattr(part, what) is None) != (getattr(first, what) is None):
                raise InputError(
                    f"Only one of {first.name} and {part.name} has {what}. Store them alike."
                )


def _numbered(
    parts: Sequence[Part], given: Sequence[str] | None
) -> tuple[list[Part], tuple[str, ...]]:
    """Number those classes, or else the training parts'. Rows of any other are left out."""
    in_training = (np.unique(part.y).tolist() for part in parts if part.split == "train")
    classes = tuple(given or sorted(set().union(*in_training), key=natural_order))
    if len(set(classes)) < len(classes):
        raise InputError("data.classes: a name is there twice. Remove one.")
    known_to = "data.classes" if given else "training"
    numbers = {name: number for number, name in enumerate(classes)}
    numbered = []
    for part in parts:
        names, places = np.unique(part.y.ravel(), return_inverse=True)
        own = np.array([numbers.get(name, -1) for name in names.tolist()])
        part = replace(part, y=own[places].reshape(part.y.shape))
        is_unknown = (part.y < 0).reshape(len(part.y), -1).any(axis=1)
        if count := int(is_unknown.sum()):
            place, unknown = part.place(int(is_unknown.argmax())), names[own < 0].tolist()
            checks.check_unknown_labels(place, count, len(part.y), unknown, classes, known_to)
            logger.warning(
                "Rows with a label that %s lacks, left out: %s, the first at %s (%s).",
                *(known_to, f"{count:,}", place, listed(unknown)),
            )
            part = _keeping(part, np.flatnonzero(~is_unknown))
        numbered.append(part)
    return numbered, classes


@dataclass(frozen=True)
class _Chosen:
    """Some rows of an array that may be on disk."""

    array: Stored
    rows: Indices

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.array.shape[1:])

    @property
    def itemsize(self) -> int:
        return self.array.itemsize

    def __getitem__(self, rows: Any) -> Any:
        return self.array[self.rows[rows]]


def _keeping(part: Part, rows: Indices) -> Part:
    return replace(
        part,
        x=part.x[rows] if type(part.x) is np.ndarray else _Chosen(part.x, rows),
        y=part.y[rows],
        place=lambda row: part.place(rows[row]),
        owners=None if part.owners is None else part.owners[rows],
        weights=None if part.weights is None else part.weights[rows],
    )


def _examples(part: Part) -> Examples:
    with naming_rows(part.place), np.errstate(over="ignore"):
        if part.target:
            y = torch.from_numpy(part.y)
        else:
            dtype = np.float32 if part.y.dtype.kind == "f" else np.int64
            y = checks.checked_labels(torch.from_numpy(part.y.astype(dtype)))

    def inputs(rows: Any, place: Callable[[int], str]) -> Tensor:
        with naming_rows(place):
            x = as_inputs(part.x[rows])
            checks.check_inputs(x)
        return x

    if type(part.x) is np.ndarray:
        return Resident(inputs(slice(None), part.place), y)

    def read(rows: Indices, moment: Moment | None = None) -> Block:
        labels = as_inputs(part.y[rows]) if part.target else y[torch.from_numpy(rows)]
        return inputs(rows, lambda index: part.place(rows[index])), labels

    if prod(part.x.shape) * part.x.itemsize + y.nbytes * bool(part.target) <= LARGE_BYTES:
        return Resident(*read(np.arange(len(y))))
    sample, _ = read(np.linspace(0, len(y) - 1, min(len(y), _SAMPLE_ROWS)).astype(np.int64))
    return OnDemand(read, len(y), None if part.target else y, Resident(sample, y).digest())


def _owners(parts: Sequence[Part]) -> tuple[tuple[str, ...] | None, Indices | None]:
    if parts[0].clients is None:
        return None, None
    names = dict.fromkeys(n for part in parts if part.split == "train" for n in part.clients or ())
    numbers = {name: number for number, name in enumerate(names)}
    owners = [
        np.full(len(part.y), UNASSIGNED)
        if part.clients is None
        else checks.owner_numbers(part.clients, numbers, part.name)[part.owners]
        for part in parts
    ]
    return tuple(names), np.concatenate(owners)


def _weights(parts: Sequence[Part]) -> Tensor | None:
    if parts[0].weights is None:
        return None
    vectors = [
        torch.ones(len(part.y))
        if part.weights is None
        else checks.checked_weights(as_inputs(part.weights).float(), len(part.y), part.name)
        for part in parts
    ]
    return torch.cat(vectors)
