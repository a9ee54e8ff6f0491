"""The Learner: a model with what it takes to train it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from fedsim.errors import suggestion
from fedsim.learning.batches import (
    UNREDUCED,
    Batch,
    Criterion,
    Means,
    Metric,
    MetricReader,
    as_binary_columns,
    example_losses,
    map_tensors,
    read_batch,
    widened,
)
from fedsim.learning.callbacks import fitting
from fedsim.learning.callbacks.resuming import FitState
from fedsim.learning.checkpoint import load_states, save_states
from fedsim.learning.flat import copy_into, flatten, unflatten
from fedsim.learning.private import (
    PLATEAU,
    Measure,
    NoiseSource,
    PrivateBackward,
    fresh_noise,
    is_private,
    training_only,
)
from fedsim.privacy.optimizer import PrivateOptimizer
from fedsim.privacy.refusals import holding_state, refuse_leaky_layers, refuse_writing

RawBatch = Sequence[Any]
Modules = Iterable[nn.Module | str] | None

DEFAULT_MODEL_NAME = "model"
_CALLBACKS = "callbacks_state_dict"


class Learner:
    """Trains and evaluates one model, and shows its parameters as one flat tensor.

    A batch is `(x, y, indices)`, or `(x, y)` where there are no sample weights. `weights` is a
    vector over the whole data set, and a batch's loss is `sum(weights[indices] * losses) / size`.
    `frozen_modules` are submodules, or their dotted names, that must not change. Losses and
    metrics come back as means per example.

    Args:
        model: Any torch module. It is moved to `device`.
        criterion: `criterion(prediction, y)`, unreduced. None if the Learner never computes a loss.
        metric: `metric(prediction, y)`, giving a value per example, or their sum or mean. With
            None, the metric is reported as NaN.
        device: Where the model and each batch go.
        optimizer: A torch optimiser of the model's parameters, or a private one around it. None
            if the Learner never steps.
        model_name: The first part of the keys of its statistics.
        lr_scheduler: Stepped once by each `fit_batch` or `fit_epoch`.
        is_binary_classification: Hand labels to the criterion and metric as a float column.
    """

    def __init__(
        self,
        model: nn.Module,
        criterion: Criterion | None,
        metric: Metric | None,
        device: torch.device | str,
        optimizer: Optimizer | PrivateOptimizer | None,
        model_name: str | None = None,
        lr_scheduler: LRScheduler | None = None,
        is_binary_classification: bool = False,
    ) -> None:
        if getattr(criterion, "reduction", "none") != "none":
            raise ValueError(UNREDUCED)
        if hasattr(optimizer, "by_parameter"):
            raise ValueError("The optimizer is a configuration. Pass config.build(model).")
        if (stepped := _stepped_by(optimizer)) and set(model.parameters()).isdisjoint(stepped):
            raise ValueError(
                "The optimizer holds none of this model's parameters, so it would train nothing. "
                "Build it from model.parameters(), after any copy of the model is made."
            )
        self.device = torch.device(device)
        self._model: nn.Module | None = model.to(self.device)
        self.criterion = criterion.to(device) if isinstance(criterion, nn.Module) else criterion
        self.metric = metric
        self.optimizer = optimizer
        self.model_name = model_name or DEFAULT_MODEL_NAME
        self.lr_scheduler = lr_scheduler
        self.is_binary_classification = is_binary_classification
        self._is_vetted = False  # whether its forward pass is known to leave the parameters alone
        self._fit_state = FitState()
        self.n_modules = sum(1 for _ in model.modules())
        self.model_dim = sum(parameter.numel() for parameter in model.parameters())

    @property
    def is_ready(self) -> bool:
        return self._model is not None

    @property
    def model(self) -> nn.Module:
        if self._model is None:
            raise RuntimeError("This Learner was released by free_memory(). Make a new one.")
        return self._model

    @property
    def metric(self) -> Metric | None:
        return self._metric_reader.metric if self._metric_reader else None

    @metric.setter
    def metric(self, metric: Metric | None) -> None:
        self._metric_reader = MetricReader(metric) if metric is not None else None

    # With callbacks

    def fit(
        self,
        loader: Iterable[RawBatch],
        epochs: int = 1,
        *,
        validation: Iterable[RawBatch] | None = None,
        callbacks: Iterable[object] = (),
        weights: Tensor | None = None,
        frozen_modules: Modules = None,
        dp_noise: NoiseSource | None = None,
        verbose: bool = True,
    ) -> list[dict[str, Any]]:
        """Train for `epochs` more epochs, and return a row of metrics for each.

        After each epoch the scheduler steps, and `validation` is scored. Ctrl-C ends the fit after
        the batch in hand.
        """
        training = fitting.EpochOptions(weights, frozen_modules, dp_noise)
        return fitting.fit(self, loader, epochs, validation, training, callbacks, verbose)

    def evaluate(
        self, loader: Iterable[RawBatch], *, callbacks: Iterable[object] = (), verbose: bool = True
    ) -> dict[str, Any]:
        """`loss`, the metric under its function's name, and `seconds`, in evaluation mode."""
        return fitting.evaluate(self, loader, callbacks, verbose)

    def predict(
        self, loader: Iterable[Any], *, callbacks: Iterable[object] = (), verbose: bool = True
    ) -> Any:
        """The model's outputs in evaluation mode, joined on the CPU.

        A batch is `x`, or a list or tuple that starts with it.
        """
        return fitting.predict(self, loader, callbacks, verbose)

    # Training

    def compute_stochastic_gradient(
        self, batch: RawBatch, weights: Tensor | None = None, frozen_modules: Modules = None
    ) -> None:
        """Leave one batch's gradient in `.grad`."""
        frozen = self._enter_training(frozen_modules)
        self._backward(read_batch(batch, weights, self.device), frozen)

    def compute_gradients_and_loss(self, batch: RawBatch, weights: Tensor | None = None) -> float:
        """Leave one batch's gradient in `.grad`, and return its loss."""
        frozen = self._enter_training(None)
        loss, _ = self._backward(read_batch(batch, weights, self.device), frozen)
        return float(loss)

    def optimizer_step(self) -> None:
        """Step with whatever is in `.grad`."""
        if is_private(self.optimizer):
            raise ValueError("A private step needs clipping and dp_noise. Use fit_batch.")
        for parameter in self.model.parameters():
            if not parameter.requires_grad:
                parameter.grad = None  # even zeros would let weight decay move it
        self._require_optimizer().step()

    def fit_batch(
        self,
        batch: RawBatch,
        weights: Tensor | None = None,
        frozen_modules: Modules = None,
        dp_noise: Tensor | NoiseSource | None = None,
    ) -> tuple[float, float]:
        """Take one step, then step the scheduler. Returns `(loss, metric)`.

        A private optimiser needs `dp_noise`: a flat vector of noise, or a source of them.
        """
        source = iter([dp_noise]) if isinstance(dp_noise, Tensor) else dp_noise
        return self.fit_epoch([batch], weights, frozen_modules, source)

    def fit_epoch(
        self,
        loader: Iterable[RawBatch],
        weights: Tensor | None = None,
        frozen_modules: Modules = None,
        dp_noise: NoiseSource | None = None,
    ) -> tuple[float, float]:
        """Take a step on each batch, then step the scheduler once. Returns `(loss, metric)`.

        A private optimiser needs `dp_noise`: a function or iterator that gives each step's noise.
        """
        frozen = self._enter_training(frozen_modules)
        batches = (read_batch(raw, weights, self.device) for raw in loader)
        if (noise := self._noise_of(dp_noise)) is None:
            means = self._plain_steps(batches, frozen)
        else:
            means = self._private_steps(batches, frozen, noise)
        loss, metric = means.result()
        self._step_scheduler(loss)
        return loss, metric

    @torch.no_grad()
    def evaluate_loader(self, loader: Iterable[RawBatch]) -> tuple[float, float]:
        """`(loss, metric)` in evaluation mode."""
        self.model.eval()
        means = Means()
        for raw in loader:
            batch = read_batch(raw, None, self.device)
            if len(batch.y):
                means.add(*self._forward(batch), len(batch.y))
        return means.result()

    def _noise_of(self, dp_noise: NoiseSource | None) -> Iterator[Tensor] | None:
        """Each step's noise, or None for a plain optimiser."""
        if not is_private(self._require_optimizer()):
            if dp_noise is not None:
                raise ValueError("dp_noise needs a private optimizer: see fedsim.optim.")
            return None
        if isinstance(self.lr_scheduler, ReduceLROnPlateau):
            raise ValueError(PLATEAU)
        return fresh_noise(dp_noise)

    def _step_scheduler(self, loss: float) -> None:
        if isinstance(self.lr_scheduler, ReduceLROnPlateau):
            self.lr_scheduler.step(loss)
        elif self.lr_scheduler is not None:
            self.lr_scheduler.step()

    def _enter_training(self, frozen_modules: Modules) -> list[nn.Parameter]:
        """Switch to training mode, and return the parameters that must not move."""
        self.model.train()
        if isinstance(frozen_modules, nn.Module | str):
            frozen_modules = [frozen_modules]
        frozen = [self._submodule(module) for module in frozen_modules or ()]
        for module in (inner for outer in frozen for inner in outer.modules()):
            if any(True for _ in module.buffers(recurse=False)):
                module.training = False  # holds its running statistics still
        return [parameter for module in frozen for parameter in module.parameters()]

    def _submodule(self, module: nn.Module | str) -> nn.Module:
        known = dict(self.model.named_modules(remove_duplicate=False))
        if isinstance(module, str):
            if module not in known:
                raise ValueError(f"The model has no module {module!r}. {suggestion(module, known)}")
            return known[module]
        if not any(module is own for own in known.values()):
            raise ValueError(f"The frozen {type(module).__name__} is not part of this model.")
        return module

    def _plain_steps(self, batches: Iterable[Batch], frozen: list[nn.Parameter]) -> Means:
        optimizer, means = self._require_optimizer(), Means()
        for batch in batches:
            if len(batch.y):
                means.add(*self._backward(batch, frozen), len(batch.y))
                optimizer.step()
        return means

    def _private_steps(
        self, batches: Iterable[Batch], frozen: list[nn.Parameter], noise: Iterator[Tensor]
    ) -> Means:
        means = Means()
        with self._private_stepping(frozen, noise, self._metric_total) as step:
            for batch in batches:
                if result := step(batch):
                    means.add(*result, len(batch.y))
        return means

    @contextmanager
    def _private_stepping(
        self, frozen: list[nn.Parameter], noise: Iterator[Tensor], metric: Measure
    ) -> Iterator[Callable[[Batch], tuple[Tensor, Tensor | float] | None]]:
        """A function that steps on a batch, and returns its loss and metric if it has rows."""
        refuse_leaky_layers(self.model)
        optimizer = self._require_optimizer()
        backward = PrivateBackward(self.model, optimizer, self.criterion, self._losses, metric)

        def step(batch: Batch) -> tuple[Tensor, Tensor | float] | None:
            vector, result = next(noise), None
            if len(batch.y):
                if not self._is_vetted:
                    refuse_writing(self.model, map_tensors(torch.clone, batch.x))
                    self._is_vetted = True
                result = backward(batch)
            optimizer.step(vector)  # also for an empty batch, or its absence would show
            return result

        self.free_gradients()
        with training_only(self.model, optimizer, frozen), holding_state(self.model):
            yield step

    def _forward(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """The batch's mean loss, and its total of the metric."""
        prediction = self.model(batch.x)
        return self._mean_loss(prediction, batch), self._metric_total(prediction, batch.y)

    def _mean_loss(self, prediction: Any, batch: Batch) -> Tensor:
        losses = self._losses(prediction, batch.y)
        if batch.weights is not None:
            losses = losses * batch.weights.to(losses.dtype)
        return widened(losses).mean()

    def _losses(self, prediction: Any, y: Tensor) -> Tensor:
        if self.criterion is None:
            raise RuntimeError("This Learner has no criterion, so it cannot compute a loss.")
        return example_losses(self.criterion, *self._paired(prediction, y))

    def _metric_total(self, prediction: Any, y: Tensor) -> Tensor | float:
        reader = self._metric_reader
        return reader.total(*self._paired(prediction, y)) if reader else math.nan

    def _paired(self, prediction: Any, y: Tensor) -> tuple[Any, Tensor]:
        return (
            as_binary_columns(prediction, y) if self.is_binary_classification else (prediction, y)
        )

    def _backward(self, batch: Batch, frozen: list[nn.Parameter]) -> tuple[Tensor, Tensor | float]:
        self.free_gradients()
        loss, metric = self._forward(batch)
        loss.backward()
        for parameter in frozen:
            parameter.grad = None  # optimisers skip these, momentum and weight decay included
        return loss.detach(), metric

    def _require_optimizer(self) -> Any:
        if self.optimizer is None:
            raise RuntimeError("This Learner has no optimizer, so it cannot step.")
        return self.optimizer

    # Flat tensors

    def get_param_tensor(self) -> Tensor:
        """A flat copy of all parameters, in `model.parameters()` order."""
        return flatten(self.model.parameters())

    def set_param_tensor(self, tensor: Tensor) -> None:
        """Copy a flat tensor into the parameters."""
        copy_into(list(self.model.parameters()), tensor)

    def get_grad_tensor(self) -> Tensor:
        """A flat copy of all gradients, with zeros for a parameter that has none."""
        parameters = self.model.parameters()
        return flatten(
            torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters
        )

    def set_grad_tensor(self, tensor: Tensor) -> None:
        """Copy a flat tensor into the gradients."""
        parameters = list(self.model.parameters())
        for parameter, piece in zip(parameters, unflatten(tensor, parameters), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(piece.detach())

    def zero_grad(self) -> None:
        """Give every parameter a gradient of zeros."""
        for parameter in self.model.parameters():
            parameter.grad = torch.zeros_like(parameter)

    def __sub__(self, other: "Learner") -> Self:
        """Set this Learner's gradients to `other`'s parameters minus its own, and return it.

        So `trained - start` holds the pseudo-gradient: an SGD step of size 1 on it leads from
        `start` to `trained`.
        """
        if not isinstance(other, Learner):
            return NotImplemented
        own, others = list(self.model.parameters()), list(other.model.parameters())
        if [p.shape for p in own] != [p.shape for p in others]:
            raise ValueError("Learners can be subtracted only if their parameters match in shape.")
        for mine, theirs in zip(own, others, strict=True):
            mine.grad = theirs.detach().to(mine) - mine.detach()
        return self

    # Memory and checkpoints

    def free_gradients(self) -> None:
        """Release the gradients, with those of anything else that the optimiser trains."""
        for parameter in chain(self.model.parameters(), _stepped_by(self.optimizer)):
            parameter.grad = None

    def free_memory(self) -> None:
        """Release the model and all that trains it. The Learner cannot be used afterwards."""
        if self.is_ready:
            self.free_gradients()
        self._model = self.optimizer = self.lr_scheduler = self.criterion = self.metric = None
        self._fit_state = FitState()

    def save_checkpoint(self, path: Path | str) -> None:
        """Write the state of the model, optimiser, scheduler and callbacks as one torch file."""
        fitted = {_CALLBACKS: self._fit_state} if self._fit_state.epoch else {}
        save_states(Path(path), self._stateful_parts() | fitted)

    def load_checkpoint(self, path: Path | str) -> None:
        """Restore what `save_checkpoint` wrote. The file cannot run code.

        The callbacks of the next `fit` get their state as it begins.
        """
        fitted = FitState()
        load_states(Path(path), self._stateful_parts(), optional={_CALLBACKS: fitted})
        self._fit_state = fitted

    def _stateful_parts(self) -> dict[str, Any]:
        parts = {
            "model_state_dict": self.model,
            "optimizer_state_dict": self.optimizer,
            "scheduler_state_dict": self.lr_scheduler,
        }
        return {key: part for key, part in parts.items() if part is not None}


def _stepped_by(optimizer: object) -> list[Tensor]:
    groups = getattr(optimizer, "param_groups", [])
    return [parameter for group in groups for parameter in group["params"]]
