"""What a batch is, and how its losses and metrics are read."""

import copy
import math
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fedsim.tensors import widened

Criterion = Callable[[Any, Tensor], Tensor]
Metric = Callable[[Any, Tensor], Tensor | float]
RawBatch = Sequence[Any]  # as a loader gives it
Scores = tuple[Tensor, Tensor | float]  # a batch's mean loss, and its total of the metric

UNREDUCED = "The criterion must be unreduced, with a loss for each example: pass reduction='none'."


class Batch(NamedTuple):
    x: Any
    y: Tensor
    weights: Tensor | None  # one for each example
    indices: Any = None  # as the loader gave them


class PaddedInputs(dict[str, Tensor]):
    """Texts, padded to the longest. That length is one row's, so under privacy no other may see it.

    `only(places)` gives the inputs and labels of some rows, padded as if there were no others.
    """

    only: Callable[[Tensor], tuple[Any, Tensor]]


def read_batch(batch: RawBatch, weights: Tensor | None, device: torch.device) -> Batch:
    """Put `(x, y)` or `(x, y, indices)` on the device, with its own rows of `weights`."""
    if not isinstance(batch, Sequence) or len(batch) not in (2, 3):
        raise ValueError("A batch must be (x, y, indices), or (x, y) where there are no weights.")
    # Never cast: token ids and float64 inputs must reach the model as they are.
    x = map_tensors(lambda tensor: tensor.to(device), batch[0])
    y = torch.as_tensor(batch[1], device=device)
    if weights is None:
        return Batch(x, y, None, *batch[2:])
    if len(batch) == 2:
        raise ValueError("Sample weights need batches of (x, y, indices); this is (x, y).")
    return Batch(x, y, _rows(torch.as_tensor(weights), batch[2], len(y)).to(device), batch[2])


def _rows(weights: Tensor, indices: Any, size: int) -> Tensor:
    if weights.ndim != 1:
        raise ValueError(f"Sample weights must be a vector, not {tuple(weights.shape)}.")
    indices = torch.as_tensor(indices, device=weights.device)
    if indices.shape != (size,):  # any other shape could broadcast against the losses
        raise ValueError(
            f"A batch of {size} examples needs a vector of {size} indices, "
            f"not shape {tuple(indices.shape)}."
        )
    # Plain indexing would count -1 from the end, and read bytes as a mask.
    return weights.detach().index_select(0, indices) if size else weights.new_empty(0)


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each tensor in a nest of mappings, lists and tuples."""
    if isinstance(value, Tensor | PackedSequence):
        return function(value)
    if isinstance(value, Mapping):
        # A copy keeps the class, whose items a model or a metric may read as attributes.
        mapped = copy.copy(value) if isinstance(value, dict | UserDict) else dict(value)
        for key, item in value.items():
            mapped[key] = map_tensors(function, item)
        return mapped
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def concatenated(batches: Sequence[Any]) -> Any:
    """Batches of tensors, or of like nests of them, as one."""
    if not batches:
        return torch.empty(0)
    leaves: list[list[Tensor]] = [[] for _ in batches]
    for batch, own in zip(batches, leaves, strict=True):
        map_tensors(own.append, batch)
    joined = (torch.cat([*map(torch.atleast_1d, parts)]) for parts in zip(*leaves, strict=True))
    return map_tensors(lambda _: next(joined), batches[0])


def as_binary_columns(prediction: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Scores and labels as float columns, `[B, 1]`."""
    if prediction.numel() != len(y) or y.numel() != len(y):
        raise ValueError(
            "Binary classification needs one score and one label for each example, "
            f"not predictions {tuple(prediction.shape)} and labels {tuple(y.shape)}."
        )
    return prediction.reshape(len(y), 1), y.to(prediction.dtype).reshape(len(y), 1)


def example_losses(criterion: Criterion, prediction: Any, y: Tensor) -> Tensor:
    """One loss for each example, `[B]`. Several to an example, as for tokens, are averaged."""
    losses, size = criterion(prediction, y), len(y)
    if losses.ndim == 0 and size != 1:
        raise ValueError(UNREDUCED)
    return _per_example(losses, prediction, y, "criterion")


def _per_example(values: Tensor, prediction: Any, y: Tensor, source: str) -> Tensor:
    size = len(y)
    if values.shape == (size,):
        return values
    if size != 1 and len(values) != size:
        raise ValueError(
            f"The {source} returned shape {tuple(values.shape)} for {size} examples. "
            "Its first dimension must be the batch."
        )
    if isinstance(prediction, Tensor) and values.numel() > max(prediction.numel(), y.numel()):
        raise ValueError(
            f"The {source} broadcast predictions {tuple(prediction.shape)} against labels "
            f"{tuple(y.shape)} to {tuple(values.shape)}. Give them the same shape."
        )
    return values.reshape(size, -1 if size else 1).mean(dim=1)


class MetricReader:
    """Totals a metric over a batch, whether it returns a value per example, a sum or a mean.

    A sum is told from a mean by scoring one batch again, an example at a time. Until that is
    settled, a metric that returns one number makes each step wait for the host.
    """

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self._is_mean: bool | None = None

    @torch.no_grad()
    def total(self, prediction: Any, y: Tensor) -> Tensor:
        raw = self.metric(prediction, y)
        value = widened(torch.as_tensor(raw, dtype=None if torch.is_tensor(raw) else torch.float64))
        if value.ndim > 0 and (value.numel() != 1 or len(y) == 1):
            return _per_example(value, prediction, y, "metric").sum()
        value = value.reshape(())
        # For one example, or a value of zero, a sum and a mean are the same: decide later.
        if self._is_mean is None and len(y) > 1 and value != 0 and value.isfinite():
            is_half = isinstance(raw, Tensor) and raw.element_size() < 4
            self._is_mean = self._returns_mean(
                float(value), prediction, y, 2e-2 if is_half else 1e-3
            )
        return value * len(y) if self._is_mean else value

    def _returns_mean(self, value: float, prediction: Any, y: Tensor, tolerance: float) -> bool:
        def score(row: int) -> float:
            def cut(tensor: Tensor) -> Tensor:
                return tensor[row : row + 1] if tensor.shape[:1] == y.shape[:1] else tensor

            return float(self.metric(map_tensors(cut, prediction), cut(y)))

        total = sum(score(row) for row in range(len(y)))
        for is_mean, expected in ((False, total), (True, total / len(y))):
            if math.isclose(value, expected, rel_tol=tolerance):
                return is_mean
        raise ValueError(
            "The metric returned one number that is not known to be the sum or the mean of its "
            "values for single examples, so it cannot be added up over batches. "
            "Return a value for each example."
        )


class Means:
    """Running totals that stay on the device until the end, so that no step waits for the host."""

    def __init__(self) -> None:
        self._loss: Tensor | float = 0.0
        self._metric: Tensor | float = 0.0
        self._examples = 0

    def add(self, mean_loss: Tensor, metric_total: Tensor | float, examples: int) -> None:
        self._loss = self._loss + mean_loss * examples
        self._metric = self._metric + metric_total
        self._examples += examples

    def result(self) -> tuple[float, float]:
        if not self._examples:
            return math.nan, math.nan
        return float(self._loss) / self._examples, float(self._metric) / self._examples
