"""Labels that could mean two tasks, since they hold only 0 and 1. `data.task` settles it."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from fedsim.data.checks import COUNTED_CLASSES, is_binary
from fedsim.data.federation import Target
from fedsim.data.source import Source
from fedsim.errors import InputError
from fedsim.inputs import Inputs, input_tensors

logger = logging.getLogger(__name__)

# For each kind of target that such labels can make, the `data.task` that asks for it.
TASKS = {
    **{"labels": "multi-label", "pixels": "segmentation", "tokens": "tokens"},
    **{"number": "regression", "image": "regression"},
}
_SEEN = 100  # rows, if the labels are not known unread
_GUESSED = (
    "data.task: without it, the task is guessed from private labels, which epsilon does not cover. "
    'Set it to "{}".'
)
_OF_TABLES = " A table needs no data.task. For several labels, list their columns in data.label."
_LABELS = {
    "multi-label": "a vector of 0 and 1",
    "segmentation": "a mask of integers, or of 0.0 and 1.0",
    "tokens": "a vector of integers",
    "regression": "floats",
}


def with_task(source: Source, task: str | None, num_classes: int | None) -> Source:
    """The source's reader goes by the labels' shape and type alone."""
    kind = source.target.kind
    if TASKS.get(kind) == task or (task is None and not _may_be_binary(source)):
        return source
    examples, known = source.examples, source.examples.labels
    x, y = examples.take(torch.linspace(0, len(examples) - 1, _SEEN if known is None else 1).long())
    y = y if known is None else known
    is_vector, is_mask = y.ndim == 2 and y.shape[1] > 1, y.ndim == 3 or y.shape[1:2] == (1,)
    possible = {"multi-label": is_vector, "segmentation": kind == "image" and is_mask}
    inferred = tuple(each for each in source.inferred if each != COUNTED_CLASSES)
    if task is None:
        task = next((name for name, is_possible in possible.items() if is_possible), None)
        if task is None or num_classes or not is_binary(y) or _is_for_tokens(x, y):
            return source
        other = "regression" if y.is_floating_point() else "tokens"
        logger.info('The labels are all 0 or 1, so data.task is "%s" and not "%s".', task, other)
        inferred += (_GUESSED.format(task),)
    elif not (possible.get(task) and y.min() >= 0 and y.max() <= 1):
        table = _OF_TABLES * bool(source.fit)
        raise InputError(
            f'data.task: for "{task}", each row\'s label is {_LABELS[task]}. These are {y.dtype} '
            f"of shape {tuple(y.shape[1:])}, from {y.min():g} to {y.max():g}.{table}"
        )
    target = Target("labels", y.shape[1]) if task == "multi-label" else Target("pixels", 2)
    return replace(source, target=target, inferred=inferred)


def _may_be_binary(source: Source) -> bool:
    """It reads one row at most."""
    if source.target.kind in ("class", "labels", "pixels") or source.fit:
        return False
    _, y = source.examples.take(torch.zeros(1, dtype=torch.int64))
    return y.numel() > 1 and bool(((y == 0) | (y == 1)).all())


def _is_for_tokens(x: Inputs, y: Tensor) -> bool:
    """Integers, as many as an input sequence is long."""
    sequences = (t for t in input_tensors(x) if t.ndim == 3 or not t.is_floating_point())
    return not y.is_floating_point() and any(y.shape[1] in t.shape[1:] for t in sequences)
