"""A fit's epochs, on a client and on a lone Learner, and its `evaluate` and `predict`."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fedsim.errors import InputError
from fedsim.learning.batches import Means
from fedsim.learning.callbacks.context import DEFAULT_OPTIMIZER, Context
from fedsim.learning.callbacks.defaults import Interruption, Progress, batches_in
from fedsim.learning.callbacks.guard import call_guarded, refuse_unreachable_hooks
from fedsim.learning.callbacks.hooks import Hooks, listed
from fedsim.learning.callbacks.options import count
from fedsim.learning.callbacks.passes import Loader, Passes
from fedsim.learning.modes import Modules
from fedsim.learning.private import NoiseSource
from fedsim.learning.stepper import Stepper

if TYPE_CHECKING:
    from fedsim.learning.learner import Learner

logger = logging.getLogger(__name__)

Row = dict[str, Any]


@dataclass(frozen=True)
class EpochOptions:
    """What `fit_epoch` takes besides its loader."""

    weights: Tensor | None
    frozen_modules: Modules = None
    dp_noise: NoiseSource | None = None


class _Epochs:
    """The hooks from `on_fit_begin` to just before `on_fit_end`."""

    def __init__(
        self, learner: "Learner", hooks: Hooks, training: EpochOptions, overall: Means | None = None
    ) -> None:
        self._stepper, self._hooks, self._weights = Stepper(learner), hooks, training.weights
        frozen = training.frozen_modules
        self._frozen = list(frozen) if isinstance(frozen, Iterator) else frozen
        self._noise = self._stepper.noise_of(training.dp_noise)
        self._passes = Passes(learner, hooks, overall)
        self.history: list[Row] = []
        context = hooks.context
        context.optimizers[DEFAULT_OPTIMIZER] = learner.optimizer
        context.is_private, context.is_stopping = self._noise is not None, False
        if context.is_private:
            refuse_unreachable_hooks(hooks, learner.optimizer)
            hooks.guard = partial(call_guarded, learner)

    def run(self, loaders: Iterable[Loader], validation: Loader | None, done: int) -> None:
        context, call = self._hooks.context, self._hooks.call
        context.epoch = done
        call("on_fit_begin")
        for epoch, loader in enumerate(loaders, start=done + 1):
            if context.is_stopping:
                return
            context.epoch, context.metrics, context.statistics = epoch, {}, None
            call("on_epoch_begin")
            loss = self._passes.train(loader, self._weights, self._frozen, self._noise)
            self._stepper.step_scheduler(loss)
            if validation is not None:
                self._passes.validate(validation, may_stop=False)
            try:
                call("on_epoch_end")
            finally:  # the epoch is whole, even if Ctrl-C comes now
                self.history.append({"epoch": epoch, **context.metrics})


def fit_client(
    learner: "Learner", loaders: Iterable[Loader], weights: Tensor | None, hooks: Hooks
) -> float:
    """An epoch on each loader, with no progress or care of Ctrl-C. Returns the mean loss of all.

    Epochs count from 1, and a stop that was asked for in an earlier round is forgotten.
    """
    overall = Means()
    _Epochs(learner, hooks, EpochOptions(weights), overall).run(loaders, None, done=0)
    hooks.call("on_fit_end")
    return overall.result()[0]


def fit(
    learner: "Learner",
    loader: Loader,
    epochs: int,
    validation: Loader | None,
    training: EpochOptions,
    callbacks: Iterable[object],
    verbose: bool,
) -> list[Row]:
    epochs, done = count("epochs", epochs), learner._fit_state.epoch
    loaders = {"loader": loader} | ({} if validation is None else {"validation": validation})
    for key, each in loaders.items():
        _check_loader(key, each, epochs)
    sizes = [batches_in(each) for each in loaders.values()]
    total = None if None in sizes else epochs * sum(filter(None, sizes))
    progress, interruption = Progress(total, done + epochs) if verbose else None, Interruption()
    with _hooks_for(learner, callbacks, progress, interruption) as hooks:
        run = _Epochs(learner, hooks, training)
        learner._fit_state.hand_to(hooks)
        try:
            with interruption.listening():
                run.run(repeat(loader, epochs), validation, done)
        except KeyboardInterrupt:
            context = hooks.context
            context.batch = context.prediction = context.loss = context.iteration = None
            context.is_training, context.is_stopping = False, True
            learner.free_gradients()  # they may be a microbatch's, with no noise
            if progress:
                progress.clear()
            logger.warning("Interrupted in epoch %d.", context.epoch)
        hooks.call("on_fit_end")
    return run.history


def evaluate(learner: "Learner", loader: Loader, callbacks: Iterable[object], verbose: bool) -> Row:
    _check_loader("loader", loader)
    progress = Progress(batches_in(loader)) if verbose else None
    with _hooks_for(learner, callbacks, progress) as hooks:
        Passes(learner, hooks).validate(loader, may_stop=True)
    return {key.removeprefix("validation_"): value for key, value in hooks.context.metrics.items()}


def predict(learner: "Learner", loader: Loader, callbacks: Iterable[object], verbose: bool) -> Any:
    _check_loader("loader", loader)
    progress = Progress(batches_in(loader)) if verbose else None
    with _hooks_for(learner, callbacks, progress) as hooks:
        return Passes(learner, hooks).predict(loader)


@contextmanager
def _hooks_for(
    learner: "Learner", callbacks: Iterable[object], progress: Progress | None, *others: object
) -> Iterator[Hooks]:
    optimizers = {} if learner.optimizer is None else {DEFAULT_OPTIMIZER: learner.optimizer}
    defaults = [progress, *others] if progress else others
    context = Context(learner.model, optimizers, learner.model_name)
    try:
        yield Hooks([*listed(callbacks), *defaults], context)
    finally:
        if progress:
            progress.clear()


def _check_loader(key: str, loader: object, passes: int = 1) -> None:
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
