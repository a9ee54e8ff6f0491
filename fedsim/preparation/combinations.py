"""Callbacks, methods, models and data that work alone, and mislead or fail late together."""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from fedsim import limits
from fedsim.clients import methods
from fedsim.clients.methods.method import Method, is_personal, layer_of
from fedsim.clients.methods.personalization import LocalLayers
from fedsim.data.federation import Federation
from fedsim.errors import InputError
from fedsim.learning.callbacks.best import KeepBest
from fedsim.learning.callbacks.hooks import Context
from fedsim.learning.callbacks.logs import CSVLog, StatisticsMonitor
from fedsim.learning.callbacks.optimization import Scheduler
from fedsim.learning.optimizers import by_parameter
from fedsim.learning.state import trainable
from fedsim.preparation.training import ClientPlan, assuming_sgd
from fedsim.rounds.server import ServerStrategy

logger = logging.getLogger(__name__)


def check_server_callbacks(
    callbacks: Sequence[object], method: Method | None, model: nn.Module
) -> None:
    if method and is_personal(method) and any(isinstance(c, KeepBest) for c in callbacks):
        raise InputError(
            "server.callbacks: KeepBest can put back only the server's model, and under "
            f"{type(method).__name__} each client has its own. Use EarlyStopping alone."
        )
    _try_logs("server", callbacks, model)


def check_server_update(method: Method, strategy: ServerStrategy) -> None:
    name = type(method).__name__
    if not strategy.needs_only_mean:
        raise InputError(
            f"server.strategy: {name} changes the clients' mean, and {strategy.name} may not use "
            "that. Take FedAvg, another built-in strategy that averages, or server.optimizer."
        )


def check_clients(plan: ClientPlan, model: nn.Module, federation: Federation) -> None:
    method = plan.method
    on_clients = plan.recipe.callbacks.originals if plan.recipe.callbacks else ()
    if on_clients and isinstance(method, methods.FedEM):
        raise InputError(
            "client.callbacks: FedEM's components would share each one's state. Only "
            "GradientClipping may stay. For the rate, use client.schedule."
        )
    if name := assuming_sgd(method):
        if any(isinstance(callback, Scheduler) for callback in on_clients):
            raise InputError(f"client.callbacks: {name} must know the rate. Use client.schedule.")
        groups: Any = by_parameter(plan.recipe.optimizer, model).values()
        if name == "FedNova" and len({sgd.effective_steps(2) for sgd in groups}) > 1:
            raise InputError("client.optimizer.params: FedNova needs one momentum for all groups.")
    if isinstance(method, methods.Moon) and method.layer:
        try:
            layer_of(model, method.layer)
        except ValueError as error:
            raise InputError(f"client.method.layer: {error}.") from None
    if isinstance(method, methods.FedRep) and trainable(model).keys() <= {*method.local_names}:
        raise InputError("client.method: FedRep needs layers to share, and this model is all head.")
    _try_logs("client", on_clients, model)
    _check_length(plan, int(federation.train.sizes.max(initial=0)))
    if isinstance(method, LocalLayers):
        _warn_of_unowned_rows(federation)


def _check_length(plan: ClientPlan, rows: int) -> None:
    """A client draws all its batches before its first step. `rows` are the largest client's."""
    recipe, options = plan.recipe, plan.settings["client.method"] or {}
    draws = {"client.epochs": recipe.epochs * rows}
    if recipe.steps:
        draws = {"client.steps": recipe.steps * min(recipe.batch_size, rows)}
    for name in ("epochs", "head_epochs"):
        if type(options.get(name)) is int:
            draws[f"client.method.{name}"] = options[name] * rows
    for key, count in draws.items():
        cure = "Lower it, and raise rounds instead."
        limits.check(key, count, limits.DRAWS, "examples at one client in one round", cure)


def _try_logs(side: str, callbacks: Sequence[object], model: nn.Module) -> None:
    for callback in callbacks:
        if isinstance(callback, CSVLog | StatisticsMonitor):
            try:  # which writes nothing yet
                copy.copy(callback).on_fit_begin(Context(model, folder=Path()))
            except InputError as error:
                raise InputError(f"{side}.callbacks: {type(callback).__name__}: {error}") from None


def _warn_of_unowned_rows(federation: Federation) -> None:
    for split in ("test", "validation"):
        if data := getattr(federation, split):
            owned = np.sum(data.sizes[federation.train.sizes > 0])
            if unowned := len(data.rows) - owned:
                logger.warning(
                    "%d %s rows belong to no client that trains, so untrained local layers score "
                    "them. Remove them, or use the method FineTune.",
                    *(unowned, split),
                )
