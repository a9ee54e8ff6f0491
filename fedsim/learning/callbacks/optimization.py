"""The callbacks that act on the optimiser's step: a rate scheduler, and gradient clipping."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from fedsim.errors import InputError, describe, suggestion
from fedsim.learning.callbacks.best import read_metric
from fedsim.learning.callbacks.hooks import DEFAULT_OPTIMIZER, HOOKS, Context, number
from fedsim.learning.private import PLATEAU_REFUSAL, torch_optimizer

Factory = Callable[[Optimizer], LRScheduler]

_BY_NAME = {name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__}
del _BY_NAME["LRScheduler"]
_STEPPING_HOOKS = [
    h for h in HOOKS if h.startswith(("on_epoch", "on_round", "on_train", "on_valid"))
]


class Scheduler:
    """Steps a learning-rate scheduler.

    Args:
        scheduler: A torch scheduler, a function from an optimiser to one, or the name of a class
            in `torch.optim.lr_scheduler`.
        step_on: The hook to step on. By default, the end of each epoch or round.
        optimizer: Which of the context's optimisers it is for.
        options: For the named class, or the function.

    A plateau scheduler gets the batch's loss in a batch's hook. Elsewhere it gets the validation
    loss, or the training loss if there is none.
    """

    def __init__(
        self,
        scheduler: LRScheduler | Factory | str,
        step_on: str | None = None,
        optimizer: str = DEFAULT_OPTIMIZER,
        **options: Any,
    ) -> None:
        if step_on is not None and step_on not in _STEPPING_HOOKS:
            cure = suggestion(str(step_on), _STEPPING_HOOKS)
            raise InputError(f"step_on: a scheduler cannot step on {step_on!r}. {cure}")
        if not isinstance(optimizer, str):
            raise InputError("optimizer: this is not a name. A Learner's own is 'default'.")
        self.step_on = step_on
        self.optimizer = optimizer
        self.scheduler = scheduler if isinstance(scheduler, LRScheduler) else None
        if self.scheduler and options:
            raise InputError(f"{next(iter(options))}: the scheduler is built already. Remove it.")
        self._factory = None if self.scheduler else _factory(scheduler, options)
        self._loaded: dict[str, Any] = {}  # waits for an optimiser to build the scheduler on
        for hook in [step_on] if step_on else ["on_epoch_end", "on_round_end"]:
            setattr(self, hook, self._step)

    def on_fit_begin(self, context: Context) -> None:
        if self.optimizer not in context.optimizers:
            cure = suggestion(self.optimizer, context.optimizers)
            raise InputError(f"there is no optimizer {self.optimizer!r}. {cure}")
        optimizer = torch_optimizer(context.optimizers[self.optimizer])
        if self._factory and (not self.scheduler or self.scheduler.optimizer is not optimizer):
            self.scheduler = self._factory(optimizer)
        if not isinstance(self.scheduler, LRScheduler):
            raise InputError("the function returned no scheduler. Return a torch LRScheduler.")
        if self.scheduler.optimizer is not optimizer:
            raise InputError(
                "the scheduler was built on another optimizer than the one that trains. "
                "Give its name, or a function that builds it."
            )
        if context.is_private and isinstance(self.scheduler, ReduceLROnPlateau):
            raise InputError(PLATEAU_REFUSAL)
        if loaded := self._loaded:
            self.scheduler.load_state_dict(loaded["scheduler"])
            # Most schedulers work from the present rate, which a new optimiser does not have.
            for group, settings in zip(optimizer.param_groups, loaded["groups"], strict=True):
                group.update(settings)
            self._loaded = {}

    def state_dict(self) -> dict[str, Any]:
        if self._loaded or not self.scheduler:
            return self._loaded
        groups = [
            {key: group[key] for key in ("lr", "momentum", "betas") if key in group}
            for group in self.scheduler.optimizer.param_groups
        ]
        return {"scheduler": self.scheduler.state_dict(), "groups": groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def _step(self, context: Context) -> None:
        if not self.scheduler or not (context.epoch or context.round):
            return  # in evaluate(), which is no part of the schedule
        if not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()
        elif (loss := _loss(context)) is not None:
            self.scheduler.step(loss)


def _loss(context: Context) -> float | None:
    if context.loss is not None:
        return float(context.loss)
    for name in ("validation_loss", "train_loss"):
        if name in context.metrics:
            return read_metric(context, name)
    raise InputError("there is no loss here yet for a plateau scheduler. Step on a later hook.")


def _factory(scheduler: Any, options: dict[str, Any]) -> Factory:
    if callable(scheduler):
        try:
            inspect.signature(scheduler).bind(None, **options)
        except TypeError as error:
            raise InputError(
                f"scheduler: it cannot be built from an optimizer: {error}."
            ) from error
        return partial(scheduler, **options)
    if not isinstance(scheduler, str) or scheduler not in _BY_NAME:
        cure = suggestion(str(scheduler), _BY_NAME)
        raise InputError(f"scheduler: {scheduler!r} is not a torch scheduler. {cure}")
    known = list(inspect.signature(_BY_NAME[scheduler]).parameters)[1:]
    for key in options:
        if key not in known:
            raise InputError(f"{key}: {scheduler} has no such option. {suggestion(key, known)}")
    factory = partial(_BY_NAME[scheduler], **options)
    # An option that is a list has a value for each group of parameters.
    lists = [v for key, v in options.items() if isinstance(v, list | tuple) and key != "milestones"]
    groups = [{"params": [torch.zeros(1)]} for _ in (lists[0] if lists else [None])]
    try:
        trial = factory(optimizer := torch.optim.SGD(groups))
        optimizer.step()
        if not isinstance(trial, ReduceLROnPlateau):
            trial.step()
    except Exception as error:
        cause = describe(error)
        raise InputError(f"scheduler: {scheduler} refuses its options: {cause}.") from error
    return factory


class GradientClipping:
    """Scales the gradient down to `max_norm` before each step, over all parameters together.

    It gives no privacy. With a private optimiser it acts on the noised gradient.
    """

    def __init__(self, max_norm: float = 1, norm_type: float = 2) -> None:
        self.max_norm = number("max_norm", max_norm)
        self.norm_type = number("norm_type", norm_type)

    def on_train_batch_before_step(self, context: Context) -> None:
        clip_grad_norm_(context.model.parameters(), self.max_norm, self.norm_type)
