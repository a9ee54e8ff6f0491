"""The parts of a step, which a Learner's bare loops share with those that call hooks."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fedsim.learning.batches import (
    Batch,
    MetricReader,
    Scores,
    as_binary_columns,
    example_losses,
    map_tensors,
)
from fedsim.learning.modes import training_only
from fedsim.learning.private import (
    PLATEAU_REFUSAL,
    Measure,
    NoiseSource,
    PrivateBackward,
    fresh_noise,
    is_private,
)
from fedsim.privacy.refusals import holding_state, refuse_leaky_layers, refuse_writing
from fedsim.tensors import widened

if TYPE_CHECKING:
    from fedsim.learning.learner import Learner


@dataclass
class Findings:
    """What a Learner finds out by a trial, and keeps from call to call."""

    metric_reader: MetricReader | None = None
    leaves_model_alone: bool = False  # whether the forward pass is known to write nothing


class Stepper:
    """Made for one call. It reads the Learner's parts afresh, since a hook may replace them."""

    def __init__(self, learner: "Learner") -> None:
        self._learner = learner
        self._findings = learner._findings

    @property
    def optimizer(self) -> Any:
        if self._learner.optimizer is None:
            raise RuntimeError("This Learner has no optimizer, so it cannot step.")
        return self._learner.optimizer

    def forward(self, batch: Batch) -> Scores:
        prediction = self._learner.model(batch.x)
        return self.mean_loss(prediction, batch), self.metric_total(prediction, batch.y)

    def backward(
        self, batch: Batch, frozen: list[nn.Parameter], forward: Callable[[Batch], Scores]
    ) -> Scores:
        """Leave the batch's gradient in `.grad`."""
        self._learner.free_gradients()
        loss, metric = forward(batch)
        loss.backward()
        for parameter in frozen:
            parameter.grad = None  # optimisers skip these, momentum and weight decay included
        return loss.detach(), metric

    def mean_loss(self, prediction: Any, batch: Batch) -> Tensor:
        losses = self._losses(prediction, batch.y)
        if batch.weights is not None:
            losses = losses * batch.weights.to(losses.dtype)
        return widened(losses).mean()

    def metric_total(self, prediction: Any, y: Tensor) -> Tensor | float:
        metric, reader = self._learner.metric, self._findings.metric_reader
        if metric is None:
            return math.nan
        if reader is None or reader.metric is not metric:
            reader = self._findings.metric_reader = MetricReader(metric)
        return reader.total(*self._paired(prediction, y))

    def noise_of(self, dp_noise: NoiseSource | None) -> Iterator[Tensor] | None:
        """Each step's noise, or None for a plain optimiser."""
        if not is_private(self.optimizer):
            if dp_noise is not None:
                raise ValueError("dp_noise needs a private optimizer: see fedsim.optim.")
            return None
        if isinstance(self._learner.lr_scheduler, ReduceLROnPlateau):
            raise ValueError(PLATEAU_REFUSAL)
        return fresh_noise(dp_noise)

    @contextmanager
    def private_steps(
        self, frozen: list[nn.Parameter], noise: Iterator[Tensor], metric: Measure
    ) -> Iterator[Callable[[Batch], Scores | None]]:
        """A function that steps on a batch, and returns its scores if it has examples."""
        model, optimizer, criterion = self._learner.model, self.optimizer, self._learner.criterion
        refuse_leaky_layers(model)
        backward = PrivateBackward(model, optimizer, criterion, self._losses, metric)

        def step(batch: Batch) -> Scores | None:
            vector, scores = next(noise), None
            if len(batch.y):
                if not (self._findings.leaves_model_alone or backward.outlives_errors):
                    refuse_writing(model, map_tensors(torch.clone, batch.x))
                    self._findings.leaves_model_alone = True
                scores = backward(batch)
            optimizer.step(vector)  # also for an empty batch, or its absence would show
            return scores

        self._learner.free_gradients()
        with training_only(model, optimizer, frozen), holding_state(model):
            yield step

    def step_scheduler(self, loss: float) -> None:
        scheduler = self._learner.lr_scheduler
        if isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step(loss)
        elif scheduler is not None:
            scheduler.step()

    def _losses(self, prediction: Any, y: Tensor) -> Tensor:
        if self._learner.criterion is None:
            raise RuntimeError("This Learner has no criterion, so it cannot compute a loss.")
        return example_losses(self._learner.criterion, *self._paired(prediction, y))

    def _paired(self, prediction: Any, y: Tensor) -> tuple[Any, Tensor]:
        if self._learner.is_binary_classification:
            return as_binary_columns(prediction, y)
        return prediction, y
