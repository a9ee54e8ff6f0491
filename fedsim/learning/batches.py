"""What a batch is, and how its losses and metrics are read."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Criterion = Callable[[Any, Tensor], Tensor]
Metric = Callable[[Any, Tensor], Tensor | float]

UNREDUCED = "The criterion must be unreduced, with a loss for each example: pass reduction='none'."


class Batch(NamedTuple):
    x: Any
    y: Tensor
    weights: Tensor | None  # one for each example


def read_batch(batch: Sequence[Any], weights: Tensor | None, device: torch.device) -> Batch:
    """Put `(x, y)` or `(x, y, indices)` on the device, with its own rows of `weights`."""
    if not isinstance(batch, Sequence) or len(batch) not in (2, 3):
        raise ValueError("A batch must be (x, y, indices), or (x, y) where there are no weights.")
    if weights is not None:
        if len(batch) == 2:
            raise ValueError("Sample weights need batches of (x, y, indices); this is (x, y).")
        weights = torch.as_tensor(weights)
        if weights.ndim != 1:
            raise ValueError(f"Sample weights must be a vector, not {tuple(weights.shape)}.")
        weights = weights[torch.as_tensor(batch[2], device=weights.device)].detach().to(device)
    return Batch(_moved(batch[0], device), torch.as_tensor(batch[1], device=device), weights)


def _moved(value: Any, device: torch.device) -> Any:
    # Never cast: token ids and float64 inputs must reach the model as they are.
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, Mapping):
        return {key: _moved(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_moved(item, device) for item in value)
    return value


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
    return values.reshape(size, -1).mean(dim=1)


class MetricReader:
    """Totals a metric over a batch, whether it returns a value per example, a sum or a mean."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self._is_mean: bool | None = None

    @torch.no_grad()
    def total(self, prediction: Any, y: Tensor) -> Tensor:
        value = self._metric(prediction, y)
        value = torch.as_tensor(value, dtype=None if torch.is_tensor(value) else torch.float64)
        if not value.is_floating_point():
            value = value.float()
        if value.ndim > 0 and (value.numel() > 1 or len(y) == 1):
            return _per_example(value, prediction, y, "metric").sum()
        value = value.reshape(())
        # For one example, or a value of zero, a sum and a mean are the same: decide later.
        if self._is_mean is None and len(y) > 1 and value != 0 and value.isfinite():
            self._is_mean = self._returns_mean(float(value), prediction, y)
        return value * len(y) if self._is_mean else value

    def _returns_mean(self, value: float, prediction: Any, y: Tensor) -> bool:
        if isinstance(prediction, Tensor):
            pairs = zip(prediction.split(1), y.split(1), strict=True)
            total = sum(float(self._metric(*pair)) for pair in pairs)
            for is_mean, expected in ((False, total), (True, total / len(y))):
                if math.isclose(value, expected, rel_tol=1e-3):
                    return is_mean
        raise ValueError(
            "The metric returned one number that is not known to be the sum or the mean of its "
            "values for single examples, so it cannot be added up over batches. "
            "Return a value for each example."
        )
