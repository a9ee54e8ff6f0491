"""Calling the server's callbacks around a run and its rounds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedsim.learning.callbacks.best import KeepBest
from fedsim.learning.callbacks.hooks import DEFAULT_OPTIMIZER, Context, Hooks
from fedsim.learning.reported import numbers
from fedsim.preparation.callbacks import check_monitors
from fedsim.rounds.server import Server

# Columns of rounds.csv, apart from held-out scores, that follow from the models alone.
_COVERED = ("round", "epsilon", "pseudo_gradient_norm", "clip")


class RoundHooks:
    """Under privacy they see only what epsilon covers, so all that they do is post-processing."""

    def __init__(
        self, callbacks: Sequence[object], server: Server, public_splits: frozenset[str] | None
    ) -> None:
        """`public_splits` is None without privacy."""
        optimizer = server.strategy.optimizer
        optimizers = {DEFAULT_OPTIMIZER: optimizer} if optimizer else {}
        self._hooks = Hooks(callbacks, Context(server.learner.model, optimizers))
        self._server = server
        self._public_splits = public_splits

    @property
    def is_empty(self) -> bool:
        return not self._hooks.callbacks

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

    def begin_fit(self, rounds_done: int, folder: Path) -> None:
        self._hooks.context.folder = folder
        self._call("on_fit_begin", rounds_done, {}, None)

    def begin_round(self, round: int) -> None:
        self._call("on_round_begin", round, {}, None)

    def end_round(self, metrics: dict[str, Any], statistics: dict[str, float]) -> dict[str, float]:
        """Returns the numbers that callbacks have added in this round."""
        earlier = self._hooks.context.metrics
        seen = {name: value for name, value in metrics.items() if self._may_see(name)}
        self._call("on_round_end", metrics["round"], dict(seen), dict(statistics))
        later = self._hooks.context.metrics.items()
        return numbers(earlier | {n: v for n, v in later if n not in seen or v is not seen[n]})

    def end_fit(self, rounds_done: int) -> None:
        context = self._hooks.context
        self._call("on_fit_end", rounds_done, context.metrics, context.statistics)

    def state_dict(self) -> dict[str, Any]:
        return self._hooks.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._hooks.load_state_dict(state)

    def _may_see(self, name: str) -> bool:
        splits = self._public_splits
        return splits is None or name in _COVERED or name.partition("_")[0] in {*splits, "server"}

    def _call(self, hook: str, round: int, metrics: dict[str, Any], statistics: Any) -> None:
        context = self._hooks.context
        context.round, context.metrics, context.statistics = round, metrics, statistics
        if self._hooks.having(hook):
            with self._server.lending_model(hook, round):
                self._hooks.call(hook)
