"""One pass over a loader, with its hooks: to train, to validate or to predict."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fedsim.device_errors import raise_device_error
from fedsim.errors import InputError, describe
from fedsim.learning.batches import Batch, Means, Scores, concatenated, map_tensors, read_batch
from fedsim.learning.callbacks.guard import BEFORE_STEP
from fedsim.learning.callbacks.hooks import CallbackError, Hooks
from fedsim.learning.modes import Modules, enter_training, evaluating
from fedsim.learning.private import once_noised
from fedsim.learning.stepper import Stepper

if TYPE_CHECKING:
    from fedsim.learning.learner import Learner

Loader = Iterable[Any]

_NO_GRADIENT = (
    "callbacks: a hook changed the prediction or the loss outside autograd, as hooks run without "
    "gradients. Do it inside `with torch.enable_grad():`."
)


class Passes:
    def __init__(self, learner: "Learner", hooks: Hooks, overall: Means | None = None) -> None:
        """`overall` adds up the loss over all the training passes."""
        self._learner = learner
        self._stepper = Stepper(learner)
        self._hooks = hooks
        self._context = hooks.context
        self._overall = overall

    def train(
        self,
        loader: Loader,
        weights: Tensor | None,
        frozen_modules: Modules,
        noise: Iterator[Tensor] | None,
    ) -> float:
        """Returns the mean loss."""
        learner, means = self._learner, Means()
        frozen = enter_training(learner.model, frozen_modules)
        batches = (read_batch(raw, weights, learner.device) for raw in loader)
        with self._phase("train", means):
            if noise is None:
                for batch in self._each("train", (b for b in batches if len(b.y))):
                    self._plain_step(batch, frozen, means)
            else:
                self._private_steps(batches, frozen, noise, means)
        return means.result()[0]

    @torch.no_grad()
    def validate(self, loader: Loader, may_stop: bool) -> None:
        learner, means = self._learner, Means()
        batches = (read_batch(raw, None, learner.device) for raw in loader)
        with evaluating(learner.model), self._phase("valid", means):
            for batch in self._each("valid", (b for b in batches if len(b.y)), may_stop):
                means.add(*self._forward("valid", batch), len(batch.y))

    @torch.no_grad()
    def predict(self, loader: Loader) -> Any:
        learner, context = self._learner, self._context
        predictions: list[Any] = []
        inputs = (raw[0] if isinstance(raw, Sequence) else raw for raw in loader)
        no_labels = torch.empty(0)
        batches = (
            Batch(map_tensors(lambda t: t.to(learner.device), x), no_labels, None) for x in inputs
        )
        with evaluating(learner.model), self._phase("predict", None):
            for batch in self._each("predict", batches, kept=predictions):
                context.prediction = learner.model(batch.x)
        return concatenated(predictions)

    @contextmanager
    def _phase(self, phase: str, means: Means | None) -> Iterator[None]:
        context, started = self._context, time.perf_counter()
        context.is_training = phase == "train"
        self._hooks.call(f"on_{phase}_begin")
        yield
        name = "validation" if phase == "valid" else phase
        if means is not None:
            context.metrics[f"{name}_loss"], metric = means.result()
            if self._learner.metric is not None:
                context.metrics[f"{name}_{_name_of(self._learner.metric)}"] = metric
        context.metrics[f"{name}_seconds"] = time.perf_counter() - started
        self._hooks.call(f"on_{phase}_end")
        context.is_training = False

    def _each(
        self,
        phase: str,
        batches: Iterable[Batch],
        may_stop: bool = True,
        kept: list[Any] | None = None,
    ) -> Iterator[Batch]:
        """Each batch between its first and last hook. Predictions are added to `kept`."""
        context, call = self._context, self._hooks.call
        begin, end = f"on_{phase}_batch_begin", f"on_{phase}_batch_end"
        if may_stop and context.is_stopping:
            return
        for iteration, batch in enumerate(batches, start=1):
            context.iteration, context.batch = iteration, batch
            call(begin)
            if not isinstance(context.batch, Batch):
                raise InputError(
                    f"callbacks: {begin} left a {type(context.batch).__name__} as the batch. "
                    "Write context.batch = context.batch._replace(x=...)."
                )
            yield context.batch
            call(end)
            if kept is not None:
                kept.append(map_tensors(lambda t: t.to("cpu", copy=True), context.prediction))
            context.batch = context.prediction = context.loss = context.iteration = None
            if may_stop and context.is_stopping:
                return

    def _forward(self, phase: str, batch: Batch) -> Scores:
        context = self._context
        context.prediction = self._learner.model(batch.x)
        prediction = self._offer("prediction", f"on_{phase}_batch_after_pred")
        context.loss = self._stepper.mean_loss(prediction, batch)
        loss = self._offer("loss", f"on_{phase}_batch_after_loss")
        return loss, self._metric_total(prediction, batch.y)

    def _offer(self, field: str, hook: str) -> Any:
        """A field of the context, as the hook leaves it. A change must be one that autograd saw."""
        before = getattr(self._context, field)
        if not (isinstance(before, Tensor) and before.requires_grad):
            self._hooks.call(hook)
            return getattr(self._context, field)
        version, origin = before._version, before.grad_fn
        self._hooks.call(hook)
        after = getattr(self._context, field)
        is_overwritten = after is before and after._version != version and after.grad_fn is origin
        if is_overwritten or (isinstance(after, Tensor) and not after.requires_grad):
            raise InputError(_NO_GRADIENT)
        return after

    def _plain_step(self, batch: Batch, frozen: list[nn.Parameter], means: Means) -> None:
        stepper, call = self._stepper, self._hooks.call
        scores = stepper.backward(batch, frozen, partial(self._forward, "train"))
        self._count(means, *scores, len(batch.y))
        call("on_train_batch_after_backward")
        call(BEFORE_STEP)
        stepper.optimizer.step()
        call("on_train_batch_after_step")

    def _private_steps(
        self,
        batches: Iterable[Batch],
        frozen: list[nn.Parameter],
        noise: Iterator[Tensor],
        means: Means,
    ) -> None:
        stepper, call = self._stepper, self._hooks.call
        with (
            stepper.private_steps(frozen, noise, self._metric_total) as step,
            once_noised(stepper.optimizer, lambda: call(BEFORE_STEP)),
        ):
            for batch in self._each("train", batches):  # an empty one too, or it would show
                if scores := step(batch):
                    self._count(means, *scores, len(batch.y))
                    self._context.loss = scores[0]
                call("on_train_batch_after_step")

    def _count(self, means: Means, loss: Tensor, metric: Tensor | float, examples: int) -> None:
        means.add(loss, metric, examples)
        if self._overall is not None:
            self._overall.add(loss, 0.0, examples)

    def _metric_total(self, prediction: Any, y: Tensor) -> Tensor | float:
        try:
            return self._stepper.metric_total(prediction, y)
        except Exception as error:
            raise_device_error(error)
            context = self._context
            epoch = f" of epoch {context.epoch}" if context.epoch else ""
            mode = "training" if context.is_training else "evaluation"
            raise CallbackError(
                f"The metric raised in iteration {context.iteration}{epoch}, in {mode} mode: "
                f"{describe(error)}."
            ) from error


def _name_of(metric: object) -> str:
    name = getattr(metric, "__name__", "")
    return name if name.isidentifier() and name not in ("loss", "seconds", "set") else "metric"
