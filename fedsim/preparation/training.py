"""How clients train: their recipe, their method, and the engine that runs them."""

import copy
import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from fedsim.callbacks import BUILT_IN as CALLBACKS
from fedsim.clients import methods
from fedsim.clients.batched.engine import BatchedEngine, default_chunk_megabytes
from fedsim.clients.callbacks import ClientCallbacks
from fedsim.clients.engine import Engine
from fedsim.clients.faults import draw_hostile, with_flipped_labels
from fedsim.clients.frozen_features import FeatureCache, plan_cache
from fedsim.clients.methods.engine import MethodEngine
from fedsim.clients.methods.method import Method, is_personal
from fedsim.clients.methods.personalization import LocalLayers
from fedsim.clients.selection import choose_engine
from fedsim.clients.states import ClientStates
from fedsim.clients.task import Recipe
from fedsim.data.federation import ClientData, Federation, Target
from fedsim.dpsgd.steps import Planner
from fedsim.errors import InputError, describe
from fedsim.experiment import Experiment
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.experiment.settings import options_of
from fedsim.learning.batches import Criterion
from fedsim.learning.callbacks.optimization import GradientClipping
from fedsim.learning.state import ModelState, copy_trainable
from fedsim.preparation.callbacks import check_monitors, make_callbacks
from fedsim.preparation.naming import instance
from fedsim.preparation.objects import Objects
from fedsim.preparation.optimizers import check_optimizer, optimizer_config
from fedsim.randomness import seeded_globals, stream
from fedsim.rounds.strategies import BUILT_IN as STRATEGIES
from fedsim.rounds.transforms import Transform, scaling
from fedsim.user_code import describe_located

_METHOD = "client.method"
_KEEP_BUFFERS = {LocalLayers, *methods.BUILT_IN.values()} - {methods.FedEM}


@dataclass(frozen=True)
class ClientPlan:
    """All that `[client]` says. It needs no data."""

    recipe: Recipe
    method: Method | None
    states: ClientStates  # empty, to be filled as clients take part
    settings: dict[str, Any]  # by dotted key, with the defaults filled in


@dataclass(frozen=True)
class Models:
    trained: nn.Module  # what a client trains
    served: nn.Module  # what the server holds: the same, unless a method builds on it


@dataclass(frozen=True)
class Engines:
    engine: Engine
    personal: MethodEngine | None  # if each client has a model of its own
    batched: BatchedEngine | None  # what trains beneath any method
    chunk_megabytes: int


def plan_clients(experiment: Experiment, objects: Objects) -> ClientPlan:
    client = experiment.client
    optimizer = optimizer_config("client", client.optimizer, objects.optimizer)
    schedule = client.schedule and client.schedule.ending_at(experiment.rounds)
    recipe = Recipe(optimizer, client.batch_size, client.epochs or 1, client.steps)
    callbacks, callback_tables = make_callbacks("client", client, objects.client_callbacks)
    recipe = _with_callbacks(recipe, callbacks, states := ClientStates())
    method, method_table = _method(experiment, objects)
    if (name := assuming_sgd(method)) and optimizer.name != "sgd":
        raise InputError(f'{_METHOD}: {name} corrects SGD steps. Use optimizer = "sgd".')
    settings = {
        "client.epochs": None if recipe.steps else recipe.epochs,
        "client.optimizer": options_of(optimizer),
        "client.schedule": schedule and schedule.model_dump(),
        _METHOD: method_table,
        "client.callbacks": callback_tables,
    }
    recipe = replace(recipe, rate_schedule=schedule.factor_in if schedule else None)
    return ClientPlan(recipe, method, states, settings)


def _with_callbacks(recipe: Recipe, callbacks: list[Any], states: ClientStates) -> Recipe:
    if all(type(each) is GradientClipping for each in callbacks):  # both engines do this themselves
        return replace(recipe, clippings=tuple((c.max_norm, c.norm_type) for c in callbacks))
    check_monitors("client", callbacks, ["train_loss"], "A client measures only 'train_loss'.")
    try:
        copy.deepcopy(callbacks)
    except Exception as error:
        raise InputError(
            f"client.callbacks: each client needs a copy, and copying raised {describe(error)}."
        ) from error
    return replace(recipe, callbacks=ClientCallbacks(callbacks, states))


def _method(experiment: Experiment, objects: Objects) -> tuple[Method | None, Any]:
    if experiment.baseline == "alone":
        return LocalLayers(), None
    if objects.method is not None:
        method, table = copy.deepcopy(objects.method), {"name": FROM_PYTHON}
    elif experiment.client.method:
        method, table = instance(experiment.client.method, _METHOD, methods.BUILT_IN)
    else:
        return None, None
    if not isinstance(method, Method):
        found = (
            f"the class {method.__name__}" if isinstance(method, type) else type(method).__name__
        )
        raise InputError(f"{_METHOD}: expected an instance of fedsim.extend.Method, not {found}.")
    return method, table


def assuming_sgd(method: Method | None) -> str | None:
    """The name of a method that works out how far SGD's steps go."""
    return next(
        (n for n in ("SCAFFOLD", "FedNova") if isinstance(method, methods.BUILT_IN[n])), None
    )


def build_models(
    plan: ClientPlan, first: nn.Module, build: Callable[[int], nn.Module], target: Target, seed: int
) -> Models:
    """`first` is the experiment's model, and `build(seed)` gives another."""
    check_optimizer("client", plan.recipe.optimizer, first)
    if plan.method is None:
        return Models(first, first)
    if isinstance(plan.method, methods.FedEM) and target.kind != "class":
        raise InputError(f"{_METHOD}: FedEM mixes class probabilities. Try FedPer or FineTune.")
    numbers = itertools.count()

    def make_model() -> nn.Module:
        model = copy_trainable(first)  # so that all share the frozen parameters
        if number := next(numbers):
            ModelState.of(build(seed + number * 2**63)).load_into(model)  # no run has these seeds
        return model

    device = next(first.parameters()).device
    try:
        with seeded_globals(stream(seed, "method"), device):
            return Models(first, plan.method.server_model(make_model).to(device))
    except Exception as error:
        cause = error if isinstance(error, InputError) else describe_located(error)
        raise InputError(f"{_METHOD}: {cause}") from error


def build_cache(
    experiment: Experiment,
    objects: Objects,
    plan: ClientPlan,
    models: Models,
    federation: Federation,
) -> FeatureCache | None:
    """None if the user's code might change the frozen part, or expect to see the inputs."""
    server, method = experiment.server, plan.method
    has_own_callbacks = (
        not isinstance(objects.callbacks, Sequence)  # an iterator is used up by now
        or any(type(each) not in CALLBACKS.values() for each in objects.callbacks)
        or any(each.name not in (*CALLBACKS, FROM_PYTHON) for each in server.callbacks or ())
    )
    if experiment.engine == "loop" or has_own_callbacks or plan.recipe.callbacks:
        return None
    # Buffers travel with the updates, and each of FedEM's components has its own.
    are_buffers_fixed = (
        (method is None or type(method) in _KEEP_BUFFERS)
        and objects.strategy is None
        and server.strategy.name in STRATEGIES
    )
    return plan_cache(
        models.trained,
        federation,
        _chunk_megabytes(experiment, federation.train) * 2**20,
        is_private=experiment.privacy is not None,
        may_read_buffers=are_buffers_fixed,
    )


def serves_trained_model(method: Method | None) -> bool:
    """Whether the server's model is a plain copy of the one that clients train."""
    return method is None or type(method).server_model in (
        Method.server_model,
        LocalLayers.server_model,
    )


def _chunk_megabytes(experiment: Experiment, train: ClientData) -> int:
    return experiment.chunk_megabytes or default_chunk_megabytes(train.device)


def build_engine(
    experiment: Experiment,
    plan: ClientPlan,
    models: Models,
    train: ClientData,
    criterion: Criterion,
    cohort_size: int,
    privacy: Planner | None,
    cache: FeatureCache | None,
) -> Engines:
    """With a `cache`, `train` holds its features."""
    megabytes = _chunk_megabytes(experiment, train)
    room = megabytes * 2**20
    model, states, personal = copy_trainable(models.trained), plan.states, None
    model = cache.split.rest(model) if cache else model
    with cache.trials() if cache else nullcontext():
        engine = choose_engine(
            *(experiment.engine, model, criterion, train, plan.recipe, cohort_size, room, privacy),
            is_private=experiment.privacy is not None,
        )
    batched = engine if isinstance(engine, BatchedEngine) else None
    if plan.method:
        engine = MethodEngine(
            plan.method,
            engine,
            model,
            train,
            models.served,
            criterion,
            states,
            room,
            bool(experiment.privacy),
            privacy,
        )
        personal = engine if is_personal(plan.method) else None
    return Engines(engine, personal, batched, megabytes)


def stage_attack(
    experiment: Experiment, federation: Federation
) -> tuple[np.ndarray | None, ClientData, list[Transform]]:
    """Who is hostile, the rows as clients then train on them, and what they do to their updates."""
    train, faults = federation.train, experiment.faults
    if not (faults and faults.hostile):
        return None, train, []
    hostile = draw_hostile(experiment.seed, train.num_clients, faults.hostile)
    if not hostile.any():
        raise InputError(f"faults.hostile: {faults.hostile:g} of the clients is none. Raise it.")
    if faults.attack == "scale":
        return hostile, train, [scaling(np.where(hostile, faults.scale, 1.0))]
    if federation.target.kind != "class":
        raise InputError('faults.attack: only classes can be flipped. Use "scale".')
    return hostile, with_flipped_labels(train, hostile, federation.target.outputs), []
