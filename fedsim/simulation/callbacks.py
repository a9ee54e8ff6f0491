"""An experiment's callbacks: making them, refusing those that cannot work, and the server's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from fedsim.errors import InputError, suggestion
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.experiment.training import CallbackSettings
from fedsim.learning.callbacks.best import KeepBest
from fedsim.learning.callbacks.context import DEFAULT_OPTIMIZER, Context
from fedsim.learning.callbacks.hooks import Hooks, hooks_of, is_built_in, listed
from fedsim.learning.callbacks.packing import load_packed_state, packed_state
from fedsim.learning.callbacks.registry import BUILT_IN
from fedsim.learning.callbacks.scheduler import Scheduler
from fedsim.server.server import Server
from fedsim.simulation.naming import instance

# Columns of rounds.csv, apart from held-out scores, that follow from the models alone.
_COVERED = ("round", "epsilon", "pseudo_gradient_norm", "clip")


def make_callbacks(
    side: str, named: Sequence[CallbackSettings] | None, given: Sequence[object], has_schedule: bool
) -> tuple[list[object], list[dict[str, Any]] | None]:
    """For the `client` or the `server`: the callbacks, and their tables with defaults filled in."""
    key, given = f"{side}.callbacks", listed(given)
    own = [each for each in named or () if not (given and each.name == FROM_PYTHON)]
    pairs = [instance(each, key, BUILT_IN) for each in own]
    pairs += [(each, {"name": FROM_PYTHON, "class": type(each).__name__}) for each in given]
    for callback, _ in pairs:
        hooks, name = hooks_of(callback), type(callback).__name__
        called = ("on_fit", "on_round") if side == "server" else ("on_fit", "on_epoch", "on_train")
        if not any(hook.startswith(called) for hook in hooks):
            raise InputError(
                f"{key}: {name} would never be called. A {side} calls the hooks that begin with "
                f"{' or '.join(called)}."
            )
        if has_schedule and isinstance(callback, Scheduler):
            raise InputError(f"{key}: {name} and {side}.schedule both set the rate. Remove one.")
    return [callback for callback, _ in pairs], [table for _, table in pairs] or None


def check_monitors(side: str, callbacks: Sequence[object], known: Sequence[str], note: str) -> None:
    for callback in callbacks:
        name = getattr(callback, "monitor", None) if is_built_in(callback) else None
        if name and name not in known:
            raise InputError(
                f"{side}.callbacks: {type(callback).__name__} cannot monitor {name!r}. "
                f"{note or suggestion(name, known)}"
            )


class RoundHooks:
    """Under privacy they see only what epsilon covers, so all that they do is post-processing."""

    def __init__(
        self, callbacks: Sequence[object], server: Server, public_splits: frozenset[str] | None
    ) -> None:
        """`public_splits` is None without privacy."""
        optimizer = getattr(server.strategy, "optimizer", None)
        optimizers = {} if optimizer is None else {DEFAULT_OPTIMIZER: optimizer}
        self._hooks = Hooks(callbacks, Context(server.learner.model, optimizers))
        self._server = server
        self._public_splits = public_splits

    @property
    def is_stopping(self) -> bool:
        return self._hooks.context.is_stopping

    @property
    def kept_round(self) -> int | None:
        keepers = (each for each in self._hooks.callbacks.values() if isinstance(each, KeepBest))
        return next((each.best_at for each in keepers), None)

    def check(self, columns: Sequence[str]) -> None:
        """`columns` are those of rounds.csv that will have values."""
        for callback in self._hooks.callbacks.values():
            name, note = str(getattr(callback, "monitor", "")), ""
            if name in columns and not self._may_see(name):
                note = (
                    "Epsilon does not cover it, so nothing may pick the model by it. Give a "
                    "separate, public set in data.validation, with none of the clients' own rows."
                )
            elif name.startswith("validation_") and "validation_loss" not in columns:
                note = "There are no such rows. Set data.validation or data.validation_fraction."
            check_monitors("server", [callback], list(filter(self._may_see, columns)), note)
            if isinstance(callback, Scheduler) and not self._hooks.context.optimizers:
                raise InputError("server.callbacks: a Scheduler needs server.optimizer.")

    def begin_fit(self, rounds_done: int, folder: Path) -> None:
        self._hooks.context.folder = folder
        self._call("on_fit_begin", rounds_done, {}, None)

    def begin_round(self, round: int) -> None:
        self._call("on_round_begin", round, {}, None)

    def end_round(self, metrics: dict[str, Any], statistics: dict[str, float]) -> None:
        seen = {name: value for name, value in metrics.items() if self._may_see(name)}
        self._call("on_round_end", metrics["round"], seen, dict(statistics))

    def end_fit(self, rounds_done: int) -> None:
        context = self._hooks.context
        self._call("on_fit_end", rounds_done, context.metrics, context.statistics)

    def state(self) -> Tensor | None:
        return packed_state(self._hooks) if self._hooks.callbacks else None

    def load(self, state: Tensor | None) -> None:
        if state is not None:
            load_packed_state(self._hooks, state)

    def _may_see(self, name: str) -> bool:
        splits = self._public_splits
        return splits is None or name in _COVERED or name.partition("_")[0] in splits

    def _call(self, hook: str, round: int, metrics: dict[str, Any], statistics: Any) -> None:
        context = self._hooks.context
        context.round, context.metrics, context.statistics = round, metrics, statistics
        if self._hooks.having(hook):
            with self._server.lending_model(hook, round):
                self._hooks.call(hook)
