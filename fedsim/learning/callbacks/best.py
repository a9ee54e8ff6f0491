"""The callbacks that follow one metric: stopping early, and keeping the best model."""

import copy
import logging
import math
import re
from typing import Any

from torch import Tensor

from fedsim.errors import InputError, suggestion
from fedsim.learning.callbacks.hooks import Context, count, number

logger = logging.getLogger(__name__)

_MODE_BY_WORD = {
    **dict.fromkeys(["loss", "error", "mae", "mse", "rmse", "perplexity"], "min"),
    **dict.fromkeys(["accuracy", "acc", "correct", "top1", "top5", "auc", "f1", "r2"], "max"),
    **dict.fromkeys(["precision", "recall", "iou", "dice", "psnr", "match"], "max"),
}
_HELD_OUT = ("validation_", "test_")


def is_from_training(metric: str) -> bool:
    return metric.startswith("train_")


def read_metric(context: Context, name: str) -> float | None:
    """None for a round in which it was not measured."""
    metrics = context.metrics
    scored = [key for key in metrics if key.startswith(_HELD_OUT) and metrics[key] is not None]
    # A round that was scored and still lacks it shows that it will never come.
    if name not in metrics or (name.startswith(_HELD_OUT) and scored and name not in scored):
        known = [key for key in metrics if key in scored or not key.startswith(_HELD_OUT)]
        if not scored:  # then nothing tells which held-out metrics will come
            known = list(metrics)
        cure = suggestion(name, known)
        if name.startswith("validation_") and not any(k.startswith("validation_") for k in known):
            cure = f"Give validation data, or choose from: {', '.join(known)}."
        raise InputError(f"there is no metric {name!r} to monitor. {cure}")
    return None if metrics[name] is None else float(metrics[name])


def _mode_of(monitor: str) -> str:
    modes = {_MODE_BY_WORD.get(word) for word in re.split(r"[\W_]", monitor.lower())}
    if len(known := [mode for mode in modes if mode]) != 1:
        raise InputError(
            f"mode: it is not known whether {monitor!r} should fall or rise. Give 'min' or 'max'."
        )
    return known[0]


class _BestTracker:
    """Knows the best value of a metric so far, and the epoch or round that had it."""

    best: float | None
    best_at: int | None

    def __init__(self, monitor: str, mode: str | None, min_delta: float) -> None:
        if not isinstance(monitor, str):
            raise InputError(f"monitor: {monitor!r} is not a name. Give one like 'train_loss'.")
        if mode not in (None, "min", "max"):
            raise InputError(f"mode: {mode!r} is unknown. Give 'min' or 'max'.")
        self.monitor = monitor
        self._mode = mode or _mode_of(monitor)
        self._min_delta = number("min_delta", min_delta, may_be_zero=True)
        self._forget()

    def on_fit_begin(self, context: Context) -> None:
        if context.is_private and is_from_training(self.monitor):
            raise InputError(
                f"{self.monitor!r} comes from the private rows, with no noise, so nothing may be "
                "decided by it. Monitor a metric of public validation data."
            )
        done = context.round if context.epoch is None else context.epoch
        if done == 0:  # another Learner or run, or a client's next round
            self._forget()

    def on_epoch_end(self, context: Context) -> None:
        self._observe(context, context.epoch)

    def on_round_end(self, context: Context) -> None:
        self._observe(context, context.round)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "best_at": self.best_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.best_at = state["best"], state["best_at"]

    def _forget(self) -> None:
        self.best = self.best_at = None

    def _observe(self, context: Context, at: int | None) -> None:
        if (value := read_metric(context, self.monitor)) is None:
            return
        sign = 1 if self._mode == "max" else -1
        gain = math.inf if self.best is None else sign * (value - self.best)
        if is_best := math.isfinite(value) and gain > self._min_delta:
            self.best, self.best_at = value, at
        self._react(context, is_best)

    def _react(self, context: Context, is_best: bool) -> None:
        raise NotImplementedError


class EarlyStopping(_BestTracker):
    """Stops after `patience` measurements in a row that do not beat the best by over `min_delta`.

    `mode` is `min` or `max`. By default it follows from the metric's name.
    """

    _waited: int

    def __init__(
        self,
        monitor: str = "validation_loss",
        patience: int = 5,
        min_delta: float = 0,
        mode: str | None = None,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self._patience = count("patience", patience)

    def on_fit_begin(self, context: Context) -> None:
        super().on_fit_begin(context)
        if self._waited >= self._patience:
            logger.warning("EarlyStopping has run out of patience already, so nothing is trained.")
            context.stop()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._waited = state["waited"]

    def _forget(self) -> None:
        super()._forget()
        self._waited = 0

    def _react(self, context: Context, is_best: bool) -> None:
        self._waited = 0 if is_best else self._waited + 1
        if self._waited >= self._patience:
            context.stop()


class KeepBest(_BestTracker):
    """Puts the parameters and buffers of the best epoch or round back when the fit ends.

    `mode` is `min` or `max`. By default it follows from the metric's name.
    """

    _kept: dict[str, Any]

    def __init__(self, monitor: str = "validation_loss", mode: str | None = None) -> None:
        super().__init__(monitor, mode, min_delta=0)

    def on_fit_end(self, context: Context) -> None:
        if self._kept:
            context.model.load_state_dict(context.model.state_dict() | self._kept)
        if context.client is not None:
            self._forget()  # or a model would be stored for every client

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"kept": self._kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._kept = state["kept"]

    def _forget(self) -> None:
        super()._forget()
        self._kept = {}

    def _react(self, context: Context, is_best: bool) -> None:
        if not is_best:
            return
        parameters = context.model.named_parameters(remove_duplicate=False)
        # In a federation, what is frozen stays frozen. It may be most of the model.
        frozen = {name for name, p in parameters if context.round and not p.requires_grad}
        self._kept = {
            name: value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
            for name, value in context.model.state_dict().items()
            if name not in frozen
        }
