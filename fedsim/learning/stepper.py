"""One training step, and the model's modes around it.

A Learner's bare loops share these with the loops that call hooks.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from fedsim.dpsgd.refusals import holding_state, refuse_leaky_layers, refuse_writing
from fedsim.errors import suggestion
from fedsim.learning.batches import (
    Batch,
    Criterion,
    Metric,
    MetricReader,
    Scores,
    as_binary_columns,
    example_losses,
    map_tensors,
)
from fedsim.learning.private import (
    PLATEAU_REFUSAL,
    Measure,
    NoiseSource,
    PrivateBackward,
    fresh_noise,
    is_private,
)
from fedsim.learning.state import trainable
from fedsim.tensors import widened

Modules = Iterable[nn.Module | str] | None


@dataclass
class StepCache:
    """What a Learner finds out by a trial, and keeps from call to call."""

    metric_reader: MetricReader | None = None
    leaves_model_alone: bool = False  # whether the forward pass is known to write nothing


class Trainable(Protocol):
    """What steps, loops and hooks need of a Learner."""

    criterion: Criterion | None
    metric: Metric | None
    optimizer: Any
    lr_scheduler: LRScheduler | None
    model_name: str
    is_binary_classification: bool
    _cache: StepCache

    @property
    def model(self) -> nn.Module: ...

    @property
    def device(self) -> torch.device: ...

    def free_gradients(self) -> None: ...


class Stepper:
    """Made for one call. It reads the Learner's parts afresh, since a hook may replace them."""

    def __init__(self, learner: Trainable) -> None:
        self._learner = learner
        self._cache = learner._cache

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
        metric, reader = self._learner.metric, self._cache.metric_reader
        if metric is None:
            return math.nan
        if reader is None or reader.metric is not metric:
            reader = self._cache.metric_reader = MetricReader(metric)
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
                if not (self._cache.leaves_model_alone or backward.tolerates_errors):
                    refuse_writing(model, map_tensors(torch.clone, batch.x))
                    self._cache.leaves_model_alone = True
                scores = backward(batch)
            optimizer.step(vector)  # also for an empty batch, or its absence would show
            return scores

        self._learner.free_gradients()
        with _training_only(model, optimizer, frozen), holding_state(model):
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


def enter_training(model: nn.Module, frozen_modules: Modules) -> list[nn.Parameter]:
    """Switch to training mode, and return the parameters that must not move."""
    model.train()
    if isinstance(frozen_modules, nn.Module | str):
        frozen_modules = [frozen_modules]
    frozen = [_submodule(model, module) for module in frozen_modules or ()]
    for module in (inner for outer in frozen for inner in outer.modules()):
        if any(True for _ in module.buffers(recurse=False)):
            module.training = False  # holds its running statistics still
    return [parameter for module in frozen for parameter in module.parameters()]


def _submodule(model: nn.Module, module: nn.Module | str) -> nn.Module:
    known = dict(model.named_modules(remove_duplicate=False))
    if isinstance(module, str):
        if module not in known:
            raise ValueError(f"The model has no module {module!r}. {suggestion(module, known)}")
        return known[module]
    if not any(module is own for own in known.values()):
        raise ValueError(f"The frozen {type(module).__name__} is not part of this model.")
    return module


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """The modes are put back, so that a hook can evaluate in the middle of training."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def _training_only(model: nn.Module, optimizer: Any, frozen: list[nn.Parameter]) -> Iterator[None]:
    """For private steps: what will not be stepped takes no part in any norm, and gets no noise."""
    groups = getattr(optimizer, "param_groups", [{"params": model.parameters()}])
    stepped = {parameter for group in groups for parameter in group["params"]} - set(frozen)
    idle = [parameter for parameter in trainable(model).values() if parameter not in stepped]
    for parameter in idle:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in idle:
            parameter.requires_grad_(True)
