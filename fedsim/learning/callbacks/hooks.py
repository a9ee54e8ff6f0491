"""What callbacks are built on: the context that a hook is given, calling hooks, and their state."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fedsim.device_errors import is_device_error
from fedsim.errors import InputError, RunError, describe, suggestion
from fedsim.learning.batches import Batch
from fedsim.learning.statistics import DEFAULT_MODEL_NAME
from fedsim.tensors import sent

DEFAULT_OPTIMIZER = "default"

_REPLACED = (
    "it replaced the default optimiser, and the new one would take no step. Change its "
    "param_groups, or name the new one in client.optimizer, server.optimizer or Learner.optimizer."
)


@dataclass(eq=False, repr=False, slots=True)
class Context:
    """The state of training, shared by all hooks. What does not apply is None.

    Attributes:
        optimizers: By name. A Learner's own is `default`.
        model_name: The Learner's, which starts the keys of `statistics`.
        round: In a federation, counted from 1. In the server's `on_fit_begin`, the number done.
        client: The client that is training, in a federation.
        epoch: Counted from 1. In `on_fit_begin`, the number done so far. None on the server.
        iteration: The batch's place in its pass, counted from 1.
        batch: Has `x`, `y` and `weights`, on the device.
        loss: The batch's mean loss, on the device.
        metrics: Of the epoch so far, or of the round.
        folder: The run folder. The built-in callbacks write under it.
        statistics: The round's row of statistics.csv, or what a StatisticsMonitor has measured.
        is_private: Whether the steps are taken by a private optimiser.
        is_stopping: Whether `stop` has been called.
    """

    model: nn.Module
    optimizers: dict[str, Any] = field(default_factory=dict)
    model_name: str = DEFAULT_MODEL_NAME
    round: int | None = None
    client: int | None = None
    epoch: int | None = None
    iteration: int | None = None
    batch: Batch | None = None
    prediction: Any = None
    loss: Tensor | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    is_training: bool = False
    folder: Path | None = None
    statistics: dict[str, float] | None = None
    is_private: bool = False
    is_stopping: bool = False

    def stop(self) -> None:
        """End after this batch or round. The hooks that close the epoch and the fit still run."""
        self.is_stopping = True


Hook = Callable[[Context], object]

_PHASES = ("fit", "round", "epoch", "train", "valid", "predict")
HOOKS = (
    *(f"on_{phase}_{edge}" for phase in _PHASES for edge in ("begin", "end")),
    "on_train_batch_begin",
    "on_train_batch_after_pred",
    "on_train_batch_after_loss",
    "on_train_batch_after_backward",
    "on_train_batch_before_step",
    "on_train_batch_after_step",
    "on_train_batch_end",
    "on_valid_batch_begin",
    "on_valid_batch_after_pred",
    "on_valid_batch_after_loss",
    "on_valid_batch_end",
    "on_predict_batch_begin",
    "on_predict_batch_end",
)


class CallbackError(RunError):
    """A hook or a metric raised. What it raised is the `__cause__`."""


def hooks_of(callback: object) -> list[str]:
    """The names of a callback's hooks. Refuses what is not a callback."""
    if isinstance(callback, type):
        name = callback.__name__
        raise InputError(f"callbacks: {name} is a class. Pass an instance, such as {name}().")
    name = type(callback).__name__
    if isinstance(callback, LRScheduler):
        raise InputError(f"callbacks: {name} has no hooks. Wrap it in fedsim.callbacks.Scheduler.")
    for found in dir(callback):
        if found.startswith("on_") and found not in HOOKS and callable(getattr(callback, found)):
            raise InputError(f"callbacks: {name}.{found} is not a hook. {suggestion(found, HOOKS)}")
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise InputError(
            f"callbacks: {name} has only one of state_dict and load_state_dict. Give it both."
        )
    if hooks := [hook for hook in HOOKS if getattr(callback, hook, None) is not None]:
        return hooks
    raise InputError(
        f"callbacks: this {name} has no hooks. Pass an object with methods such as "
        "on_epoch_end(self, context)."
    )


def listed(callbacks: Iterable[object]) -> list[object]:
    if not isinstance(callbacks, Iterable) or isinstance(callbacks, str | Mapping):
        raise InputError("callbacks: this is not a list. Write callbacks=[...].")
    return list(callbacks)


def is_built_in(callback: object) -> bool:
    """A subclass is not, since it may do anything."""
    return type(callback).__module__.startswith(f"{__package__}.")


class Hooks:
    """Some callbacks and their context. Hooks are looked up once, so an unused one is free."""

    def __init__(self, callbacks: Iterable[object], context: Context) -> None:
        self.context = context
        self.callbacks: dict[str, Any] = {}  # by class name; a second of a class is "Name 2"
        # If set, it is handed each hook of a user's own callback to call.
        self.guard: Callable[[Hook, Context], None] | None = None
        self._hooks: dict[str, list[tuple[str, Hook, bool]]] = {hook: [] for hook in HOOKS}
        seen: Counter[str] = Counter()
        for callback in listed(callbacks):
            kind = type(callback).__name__
            seen[kind] += 1
            name = kind if seen[kind] == 1 else f"{kind} {seen[kind]}"
            self.callbacks[name] = callback
            for hook in hooks_of(callback):
                self._hooks[hook].append((name, getattr(callback, hook), is_built_in(callback)))

    def having(self, hook: str) -> list[str]:
        """The names of the callbacks that have this hook."""
        return [name for name, _, _ in self._hooks[hook]]

    def call(self, hook: str) -> None:
        for name, method, is_ours in self._hooks[hook]:
            optimizer = self.context.optimizers.get(DEFAULT_OPTIMIZER)
            try:
                with torch.no_grad():
                    if is_ours or self.guard is None:
                        method(self.context)
                    else:
                        self.guard(method, self.context)
            except InputError as error:
                raise InputError(f"{name}.{hook}: {error}") from error
            except Exception as error:
                if is_device_error(error):
                    error.add_note(f"Raised in {name}.{hook}.")
                    raise
                notes = getattr(error, "__notes__", [])
                message = " ".join([f"{name}.{hook} raised {describe(error)}.", *notes])
                raise CallbackError(message) from error
            if (
                optimizer
                and self.context.optimizers.get(DEFAULT_OPTIMIZER, optimizer) is not optimizer
            ):
                raise InputError(f"{name}.{hook}: {_REPLACED}")

    def state_dict(self) -> dict[str, Any]:
        """A copy, of plain values and tensors only. Whoever keeps it may move them to the CPU."""
        states = {name: _copied(part.state_dict(), name) for name, part in self.stateful().items()}
        leaves = enumerate(tree_leaves(states))
        on_device = [at for at, leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_cpu]
        is_stopping = self.context.is_stopping
        return {"is_stopping": is_stopping, "callbacks": states, "on_device": on_device}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved, own = state["callbacks"], self.stateful()
        if saved.keys() != own.keys():
            raise InputError(
                f"callbacks: the saved state is of {sorted(saved)}, not of {sorted(own)}. "
                "Resume with the same callbacks."
            )
        if on_device := state.get("on_device"):
            leaves, structure = tree_flatten(saved)
            for at in on_device:
                leaves[at] = sent(leaves[at], next(self.context.model.parameters()).device)
            saved = tree_unflatten(leaves, structure)
        for name, callback in own.items():
            callback.load_state_dict(_copied(saved[name], name))
        self.context.is_stopping = state["is_stopping"]

    def stateful(self) -> dict[str, Any]:
        return {name: part for name, part in self.callbacks.items() if hasattr(part, "state_dict")}


def _copied(state: Any, owner: str) -> Any:
    if isinstance(state, np.number | np.bool_ | np.str_):
        return state.item()
    if state is None or type(state) in (bool, int, float, str):
        return state
    if isinstance(state, Tensor):
        return state.detach().clone()
    if type(state) in (list, tuple):
        return type(state)(_copied(item, owner) for item in state)
    if type(state) in (dict, OrderedDict, Counter):  # MultiStepLR keeps a Counter
        return type(state)({_copied(k, owner): _copied(v, owner) for k, v in state.items()})
    raise InputError(
        f"{owner}.state_dict: a {type(state).__name__} cannot be saved. "
        "Return only numbers, text, None and tensors, in lists, tuples and dicts."
    )


# Checks of the built-in callbacks' options


def count(key: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{key}: {value!r} is not a count. Give a whole number, 1 or more.")
    return int(value)


def number(key: str, value: Any, *, may_be_zero: bool = False) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and (value > 0 or (may_be_zero and value == 0))):
        wanted = "0 or more" if may_be_zero else "above 0"
        raise InputError(f"{key}: {value!r} will not do. Give a number, {wanted}.")
    return float(value)


def file_path(key: str, value: Any) -> Path:
    if not isinstance(value, str | PathLike) or not Path(value).name:
        raise InputError(f"{key}: {value!r} is not a path. Give a name to write to.")
    return Path(value)
