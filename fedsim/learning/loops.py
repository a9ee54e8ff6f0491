"""The training, validation and prediction loops that call hooks, on a Learner or a client."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.device_errors import raise_device_error
from fedsim.errors import InputError, describe
from fedsim.learning.batches import Batch, Means, Scores, concatenated, map_tensors, read_batch
from fedsim.learning.callbacks.guard import BEFORE_STEP, call_guarded, refuse_unreachable_hooks
from fedsim.learning.callbacks.hooks import DEFAULT_OPTIMIZER, CallbackError, Context, Hooks, listed
from fedsim.learning.callbacks.progress import Progress
from fedsim.learning.private import NoiseSource, once_noised
from fedsim.learning.stepper import Modules, Stepper, Trainable, enter_training, evaluating

Loader = Iterable[Any]

_NO_GRADIENT = (
    "callbacks: a hook changed the prediction or the loss outside autograd, as hooks run without "
    "gradients. Do it inside `with torch.enable_grad():`."
)


class Loop:
    """Serves one call of `fit`, `evaluate` or `predict`."""

    def __init__(self, learner: Trainable, hooks: Hooks) -> None:
        self.history: list[dict[str, Any]] = []  # a row for each epoch
        self.overall: Means | None = None  # if set, it adds up the loss over all epochs
        self._learner = learner
        self._stepper = Stepper(learner)
        self._hooks = hooks
        self._context = hooks.context

    def prepare_fit(
        self, weights: Tensor | None, frozen: Modules = None, dp_noise: NoiseSource | None = None
    ) -> None:
        """Refuses what cannot be trained, before any hook has run."""
        learner, context = self._learner, self._context
        self._weights = weights
        self._frozen = list(frozen) if isinstance(frozen, Iterator) else frozen
        self._noise = self._stepper.noise_of(dp_noise)
        context.optimizers[DEFAULT_OPTIMIZER] = learner.optimizer
        context.is_private, context.is_stopping = self._noise is not None, False
        if context.is_private:
            refuse_unreachable_hooks(self._hooks, learner.optimizer)
            self._hooks.guard = partial(call_guarded, learner)

    def fit(self, loaders: Iterable[Loader], validation: Loader | None, done: int) -> None:
        """An epoch on each loader: the hooks from `on_fit_begin` to just before `on_fit_end`."""
        context, call = self._context, self._hooks.call
        context.epoch = done
        call("on_fit_begin")
        for epoch, loader in enumerate(loaders, start=done + 1):
            if context.is_stopping:
                return
            context.epoch, context.metrics, context.statistics = epoch, {}, None
            call("on_epoch_begin")
            self._stepper.step_scheduler(self._train(loader))
            if validation is not None:
                self.validate(validation, may_stop=False)
            try:
                call("on_epoch_end")
            finally:  # the epoch is whole, even if Ctrl-C comes now
                self.history.append({"epoch": epoch, **context.metrics})

    def _train(self, loader: Loader) -> float:
        """Returns the mean loss."""
        learner, means = self._learner, Means()
        frozen = enter_training(learner.model, self._frozen)
        batches = (read_batch(raw, self._weights, learner.device) for raw in loader)
        with self._phase("train", means):
            if self._noise is None:
                for batch in self._each("train", (b for b in batches if len(b.y))):
                    self._plain_step(batch, frozen, means)
            else:
                self._private_steps(batches, frozen, self._noise, means)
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
        prediction = self._after_hook("prediction", f"on_{phase}_batch_after_pred")
        context.loss = self._stepper.mean_loss(prediction, batch)
        loss = self._after_hook("loss", f"on_{phase}_batch_after_loss")
        return loss, self._metric_total(prediction, batch.y)

    def _after_hook(self, field: str, hook: str) -> Any:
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
        if self.overall is not None:
            self.overall.add(loss, 0.0, examples)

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


def fit_client(
    learner: Trainable, loaders: Iterable[Loader], weights: Tensor | None, hooks: Hooks
) -> float:
    """An epoch on each loader, with no progress or care of Ctrl-C. Returns the mean loss of all.

    Epochs count from 1, and a stop that was asked for in an earlier round is forgotten.
    """
    loop = Loop(learner, hooks)
    loop.overall = Means()
    loop.prepare_fit(weights)
    loop.fit(loaders, None, done=0)
    hooks.call("on_fit_end")
    return loop.overall.result()[0]


@contextmanager
def standalone_hooks(
    learner: Trainable, callbacks: Iterable[object], progress: Progress | None, *others: object
) -> Iterator[Hooks]:
    """For a Learner outside any federation."""
    optimizers = {} if learner.optimizer is None else {DEFAULT_OPTIMIZER: learner.optimizer}
    defaults = [progress, *others] if progress else others
    context = Context(learner.model, optimizers, learner.model_name)
    try:
        yield Hooks([*listed(callbacks), *defaults], context)
    finally:
        if progress:
            progress.clear()


def count_batches(key: str, loader: object, passes: int = 1) -> int | None:
    """How many batches the passes have in all, if that is known. Refuses what is no loader."""
    if isinstance(loader, Tensor) or not isinstance(loader, Iterable):
        raise InputError(
            f"{key}: a {type(loader).__name__} does not give batches. "
            "Pass a DataLoader, or a list of batches."
        )
    if passes > 1 and isinstance(loader, Iterator):
        raise InputError(
            f"{key}: an iterator would be empty after the first epoch. "
            "Pass a DataLoader, or a list of batches."
        )
    try:
        return passes * len(loader)  # type: ignore[arg-type]
    except TypeError:  # also from a DataLoader whose data set has no length
        return None


def _name_of(metric: object) -> str:
    name = getattr(metric, "__name__", "")
    return name if name.isidentifier() and name not in ("loss", "seconds", "set") else "metric"
