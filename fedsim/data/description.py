"""What a run says that it read."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fedsim.data.examples import Resident
from fedsim.data.federation import Target
from fedsim.data.source import Source

logger = logging.getLogger(__name__)

_LISTED = 5


def describe_source(source: Source) -> str:
    rows = f"{source.train_rows:,} rows"
    if source.num_clients is not None:
        rows += f" of {counted(source.num_clients, 'client')}"
    for count, use in (source.validation_rows, "validation"), (source.test_rows, "testing"):
        rows += f", {count:,} for {use}" if count else ""
    x, _ = source.examples.take(torch.zeros(1, dtype=torch.int64))
    inputs = _form(x) if isinstance(x, Tensor) else ", ".join(f"{k} {_form(x[k])}" for k in x)
    weights = "" if source.weights is None else "; a weight for each row"
    manner = "" if isinstance(source.examples, Resident) else " Rows are read or made when needed."
    return f"Data: {rows}; inputs {inputs}; {_asked_for(source.target)}{weights}.{manner}"


def report_left_out(folder: Path, paths: Sequence[Path]) -> None:
    if paths:
        names = listing(str(path.relative_to(folder)) for path in paths)
        logger.warning("Left out of %s, as not part of the data: %s.", folder, names)


def listing(names: Iterable[str]) -> str:
    listed = list(names)
    more = len(listed) - _LISTED
    return ", ".join(listed[:_LISTED]) + f" and {more:,} more" * (more > 0)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _form(x: Tensor) -> str:
    return f"{'x'.join(map(str, x.shape[1:])) or 'one'} {str(x.dtype).removeprefix('torch.')}"


def _asked_for(target: Target) -> str:
    if target.kind == "number":
        return f"{counted(target.outputs, 'number')} to predict"
    return f"{target.outputs:,} classes" + " for each token" * (target.kind == "tokens")
