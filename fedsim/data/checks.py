"""What every source's inputs, labels and weights must be, and what the labels ask a model for."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from fedsim.data.examples import IGNORED
from fedsim.data.federation import Indices, Target
from fedsim.errors import InputError, counted, listed
from fedsim.inputs import Inputs, input_tensors

logger = logging.getLogger(__name__)

# A larger label is an identifier or a measurement, and would ask for an enormous output layer.
MAX_CLASSES = 1_000_000
VOID = 255  # the label of a pixel that is not scored, if no class has this number
OF_STRANGERS = "Held-out rows of clients that do not train, scored only overall"
_UNKNOWN_SHARE = 0.05
COUNTED_CLASSES = (
    "data.num_classes: without it, the classes are counted from private labels, which epsilon "
    "does not cover. Give their number."
)


class BadRow(Exception):
    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row  # within its block


@contextmanager
def naming_rows(place: Callable[[int], str]) -> Iterator[None]:
    """Turn a BadRow into an error that says where the user will find the row."""
    try:
        yield
    except BadRow as error:
        raise InputError(f"{place(error.row)}: {error}") from error


def refuse(faults: Tensor, message: str) -> None:
    if faults.any():
        rows = faults.reshape(len(faults), -1).any(dim=1)
        raise BadRow(message, row=int(rows.nonzero()[0]))


def check_inputs(x: Inputs) -> None:
    for tensor in input_tensors(x):
        if tensor.is_floating_point():
            cure = "Fill in or remove such values."
            refuse(~tensor.isfinite(), f"the input holds NaN or infinity. {cure}")


def float_type(x: Inputs) -> torch.dtype:
    """For targets and weights: float64 only beside inputs that are."""
    is_double = any(tensor.dtype == torch.float64 for tensor in input_tensors(x))
    return torch.float64 if is_double else torch.float32


def checked_labels(y: Tensor, floats: torch.dtype = torch.float32) -> Tensor:
    """Classes as int64 [rows], tokens as int64 [rows, T], masks as int64 [rows, H, W] or with more
    axes, numbers as floats [rows, outputs], and images as floats in their own shape.
    """
    shape = tuple(y.shape[1:])
    if y.is_complex() or not y.numel():
        raise BadRow(
            f"the label is {y.dtype} of shape {shape}. Give a class, a number, or an array of "
            "either."
        )
    if sum(size > 1 for size in shape) <= 1:
        y = y.reshape(len(y), -1)
    if y.is_floating_point():
        y = y.to(floats)
        refuse(~y.isfinite(), "the label is NaN or infinite. Remove such rows.")
        return y
    y = y.long().squeeze(1)
    negative = y < 0 if y.ndim == 1 else (y < 0) & (y != IGNORED)
    refuse(negative, "the label is negative. Number the classes from 0.")
    refuse(y >= MAX_CLASSES, f"the label is {MAX_CLASSES:,} or more. Number the classes from 0.")
    return y


def mask_labels(y: Tensor, classes: int) -> Tensor:
    """As cross-entropy takes them. A mask of two classes may be floats, and have a channel."""
    y = (y.squeeze(1) >= 0.5).long() if y.is_floating_point() else y
    return y.masked_fill(y == VOID, IGNORED) if classes <= VOID else y


def is_binary(y: Tensor) -> bool:
    """Whether a row has several labels, all 0 or 1, and does not look one-hot."""
    if y[0].numel() == 1 or not ((y == 0) | (y == 1)).all():
        return False
    return not (y.flatten(1).sum(dim=1) == 1).all()


def checked_weights(weights: Tensor, rows: int, name: str) -> Tensor:
    if weights.shape != (rows,):
        raise InputError(
            f"{name}: there are {rows:,} rows, but the weights have shape {tuple(weights.shape)}. "
            "Give one weight for each row."
        )
    with naming_rows(lambda row: f"{name}, row {row}"):
        is_valid = weights.isfinite() & (weights >= 0)
        refuse(~is_valid, "the weight is negative, NaN or infinite. Use numbers from 0 up.")
    return weights


def check_unknown_labels(
    place: str, count: int, rows: int, unknown: Iterable[str], known: Iterable[str], known_to: str
) -> None:
    """A rare class may be left out. More than that is another spelling, and would skew a score."""
    if count > max(rows > 1, _UNKNOWN_SHARE * rows):
        raise InputError(
            f"{place}: {count:,} of {counted(rows, 'row')} have labels that {known_to} lacks: "
            f"{listed(unknown)}, where {known_to} has {listed(known, 20)}. Spell them alike."
        )


def owner_numbers(names: Iterable[str], clients: Mapping[str, int], place: str) -> Indices:
    """The number of each name among the training clients. One past the last stands for nobody."""
    names = list(names)
    if strangers := [name for name in names if name not in clients]:
        logger.warning("%s: %s (%s).", OF_STRANGERS, place, listed(strangers))
    return np.array([clients.get(name, len(clients)) for name in names], dtype=np.int64)


def counted_classes(target: Target, num_classes: int | None) -> tuple[str, ...]:
    """For `Source.inferred`."""
    return () if num_classes or target.kind in ("number", "image") else (COUNTED_CLASSES,)


def infer_target(y: Tensor, num_classes: int | None) -> Target:
    """From labels that `checked_labels` gave."""
    if y.is_floating_point():
        if num_classes:
            raise InputError(
                "data.num_classes: the labels are floats, so they are numbers to predict. "
                "Remove the key, or give classes as integers."
            )
        if len(y) > 1 and torch.equal(y, y.round()) and not is_binary(y):
            logger.warning(
                "The labels are floats, so they are taken as numbers to predict, though they are "
                "whole. If they are classes, give one integer for each row."
            )
        return Target("number" if y.ndim == 2 else "image", y[0].numel())
    largest = int(y.max())
    if y.ndim > 2 and largest == VOID:
        below = int(y.masked_fill(y == VOID, IGNORED).max())
        if (num_classes <= VOID) if num_classes else (below < VOID - 1):
            logger.info("Pixels with the label %d are not trained on or scored.", VOID)
            largest = max(0, below)
    if largest < 0:
        raise InputError(f"Every token's label is {IGNORED}, so there is nothing to learn.")
    if num_classes and largest >= num_classes:
        raise InputError(
            f"data.num_classes is {num_classes:,}, but there is a label {largest:,}, and classes "
            "count from 0. Raise it."
        )
    outputs = num_classes or largest + 1
    if y.ndim == 1:
        return Target.numbered(outputs)
    if y.ndim > 2:
        return Target("pixels", max(2, outputs))
    if not num_classes and y.min() == 0 and (y.sum(dim=1) == 1).all():
        raise InputError(
            f"The labels are one-hot rows of {y.shape[1]}. Give one class number for each row, or "
            "set data.num_classes = 2 if they are labels for tokens."
        )
    return Target("tokens", outputs)
