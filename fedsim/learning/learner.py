"""The Learner: a model with what it takes to train it."""

import logging
from collections.abc import Iterable
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fedsim.dpsgd.optimizer import PrivateOptimizer
from fedsim.learning.batches import UNREDUCED, Criterion, Means, Metric, RawBatch, read_batch
from fedsim.learning.callbacks.hooks import count
from fedsim.learning.callbacks.progress import Interruption, Progress
from fedsim.learning.checkpoint import FitState, load_states, save_states
from fedsim.learning.flat import copy_into, flatten, unflatten
from fedsim.learning.loops import Loop, count_batches, standalone_hooks
from fedsim.learning.optimizers import OptimizerConfig
from fedsim.learning.private import NoiseSource, is_private
from fedsim.learning.statistics import DEFAULT_MODEL_NAME
from fedsim.learning.stepper import Modules, StepCache, Stepper, enter_training, evaluating

logger = logging.getLogger(__name__)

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
        lr_scheduler: Stepped once by each `fit_batch`, and after each epoch.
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
        _check_parts(model, criterion, metric, optimizer, lr_scheduler)
        self._device = torch.device(device)
        self._model: nn.Module | None = model.to(self.device)
        self.criterion = criterion.to(device) if isinstance(criterion, nn.Module) else criterion
        self.metric = metric
        self.optimizer = optimizer
        self.model_name = model_name or DEFAULT_MODEL_NAME
        self.lr_scheduler = lr_scheduler
        self.is_binary_classification = is_binary_classification
        self._cache, self._fit_state = StepCache(), FitState()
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
    def device(self) -> torch.device:
        return self._device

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
        epochs, done = count("epochs", epochs), self._fit_state.epoch
        own = count_batches("loader", loader, epochs)
        held_out = 0 if validation is None else count_batches("validation", validation, epochs)
        total = None if own is None or held_out is None else own + held_out
        progress, interruption = Progress(total, done + epochs) if verbose else None, Interruption()
        with standalone_hooks(self, callbacks, progress, interruption) as hooks:
            loop, context = Loop(self, hooks), hooks.context
            loop.prepare_fit(weights, frozen_modules, dp_noise)
            self._fit_state.hand_to(hooks)
            try:
                with interruption.listening():
                    loop.fit(repeat(loader, epochs), validation, done)
            except KeyboardInterrupt:
                context.batch = context.prediction = context.loss = context.iteration = None
                context.is_training, context.is_stopping = False, True
                self.free_gradients()  # they may be a microbatch's, with no noise
                if progress:
                    progress.clear()
                logger.warning("Interrupted in epoch %d.", context.epoch)
            hooks.call("on_fit_end")
        return loop.history

    def evaluate(
        self, loader: Iterable[RawBatch], *, callbacks: Iterable[object] = (), verbose: bool = True
    ) -> dict[str, Any]:
        """`loss`, the metric under its function's name, and `seconds`, in evaluation mode."""
        batches = count_batches("loader", loader)
        with standalone_hooks(self, callbacks, Progress(batches) if verbose else None) as hooks:
            Loop(self, hooks).validate(loader, may_stop=True)
        return {k.removeprefix("validation_"): v for k, v in hooks.context.metrics.items()}

    def predict(
        self, loader: Iterable[Any], *, callbacks: Iterable[object] = (), verbose: bool = True
    ) -> Any:
        """The model's outputs in evaluation mode, joined on the CPU.

        A batch is `x`, or a list or tuple that starts with it.
        """
        batches = count_batches("loader", loader)
        with standalone_hooks(self, callbacks, Progress(batches) if verbose else None) as hooks:
            return Loop(self, hooks).predict(loader)

    # Training

    def compute_stochastic_gradient(
        self, batch: RawBatch, weights: Tensor | None = None, frozen_modules: Modules = None
    ) -> None:
        """Leave one batch's gradient in `.grad`."""
        self._backward(batch, weights, frozen_modules)

    def compute_gradients_and_loss(self, batch: RawBatch, weights: Tensor | None = None) -> float:
        """Leave one batch's gradient in `.grad`, and return its loss."""
        return float(self._backward(batch, weights, None))

    def _backward(self, batch: RawBatch, weights: Tensor | None, frozen_modules: Modules) -> Tensor:
        stepper, frozen = Stepper(self), enter_training(self.model, frozen_modules)
        return stepper.backward(read_batch(batch, weights, self.device), frozen, stepper.forward)[0]

    def optimizer_step(self) -> None:
        """Step with whatever is in `.grad`."""
        if is_private(self.optimizer):
            raise ValueError("A private step needs clipping and dp_noise. Use fit_batch.")
        for parameter in self.model.parameters():
            if not parameter.requires_grad:
                parameter.grad = None  # even zeros would let weight decay move it
        Stepper(self).optimizer.step()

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
        stepper, frozen, means = Stepper(self), enter_training(self.model, frozen_modules), Means()
        batches = (read_batch(raw, weights, self.device) for raw in loader)
        if (noise := stepper.noise_of(dp_noise)) is None:
            for batch in batches:
                if len(batch.y):
                    means.add(*stepper.backward(batch, frozen, stepper.forward), len(batch.y))
                    stepper.optimizer.step()
        else:
            with stepper.private_steps(frozen, noise, stepper.metric_total) as step:
                for batch in batches:
                    if scores := step(batch):
                        means.add(*scores, len(batch.y))
        loss, metric = means.result()
        stepper.step_scheduler(loss)
        return loss, metric

    @torch.no_grad()
    def evaluate_loader(self, loader: Iterable[RawBatch]) -> tuple[float, float]:
        """`(loss, metric)` in evaluation mode. The model's mode is put back."""
        stepper, means = Stepper(self), Means()
        with evaluating(self.model):
            for raw in loader:
                batch = read_batch(raw, None, self.device)
                if len(batch.y):
                    means.add(*stepper.forward(batch), len(batch.y))
        return means.result()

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
        self._cache, self._fit_state = StepCache(), FitState()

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


def _check_parts(
    model: nn.Module, criterion: object, metric: object, optimizer: object, scheduler: object
) -> None:
    for part in (model, criterion, metric, optimizer, scheduler):
        if isinstance(part, type):
            name = part.__name__
            raise ValueError(f"{name} is a class. Pass an instance, such as {name}(...).")
    if getattr(criterion, "reduction", "none") != "none":
        raise ValueError(UNREDUCED)
    if isinstance(optimizer, OptimizerConfig):
        raise ValueError("The optimizer is a configuration. Pass config.build(model).")
    if (stepped := _stepped_by(optimizer)) and set(model.parameters()).isdisjoint(stepped):
        raise ValueError(
            "The optimizer holds none of this model's parameters, so it would train nothing. "
            "Build it from model.parameters(), after any copy of the model is made."
        )
    # By their groups, which an optimiser shares with one that wraps it.
    own, scheduled = _groups_of(optimizer), _groups_of(getattr(scheduler, "optimizer", None))
    if own and scheduled and not any(group is scheduled[0] for group in own):
        raise ValueError(
            "The lr_scheduler was built on another optimizer, so it would change nothing. "
            "Build it on the one that trains."
        )


def _groups_of(optimizer: object) -> list[dict[str, Any]]:
    return getattr(optimizer, "param_groups", [])


def _stepped_by(optimizer: object) -> list[Tensor]:
    return [parameter for group in _groups_of(optimizer) for parameter in group["params"]]
