"""Turning an experiment into data, a model, an engine and a server. All bad input ends here."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from flwr.serverapp.strategy import Strategy
from torch import nn
from torch.utils.data import Dataset

from fedsim import models
from fedsim.cohort.batched.engine import default_chunk_bytes
from fedsim.cohort.choice import choose_engine
from fedsim.cohort.engine import Engine
from fedsim.cohort.task import Recipe, Sgd
from fedsim.data.federation import Federation
from fedsim.data.sources import SOURCES, load_source
from fedsim.data.split import federate, federate_datasets
from fedsim.errors import InputError
from fedsim.experiment.schema import FROM_PYTHON, ClientSettings, Experiment
from fedsim.learning.learner import Learner
from fedsim.learning.state import ModelState, copy_trainable
from fedsim.randomness import seeded_globals, stream
from fedsim.server import strategies
from fedsim.server.server import Server
from fedsim.server.simulated_grid import SimulatedGrid
from fedsim.simulation.modelling import build_model, input_type
from fedsim.user_code import load_function

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Objects:
    """What a Python caller passes in place of names in the experiment."""

    model: Callable[..., nn.Module] | None = None
    clients: Sequence[Dataset] | None = None
    test: Dataset | None = None
    strategy: Callable[..., Strategy] | None = None


@dataclass(frozen=True)
class Setup:
    experiment: Experiment  # with every default filled in
    federation: Federation
    engine: Engine
    server: Server

    def describe(self) -> str:
        train, learner = self.federation.train, self.server.learner
        return (
            f"{train.num_clients:,} clients with {len(train.rows):,} rows, "
            f"{self.experiment.server.clients_per_round:,} a round; "
            f"{learner.model_dim:,} parameters; {type(self.server.strategy).__name__}; "
            f"{self.engine.name} engine on {learner.device}."
        )


def prepare(experiment: Experiment, objects: Objects) -> Setup:
    device = find_device(experiment.device)
    seed, recipe = experiment.seed, _recipe(experiment.client)
    clients = experiment.data.clients if objects.clients is None else len(objects.clients)
    cohort_size = experiment.server.clients_per_round or clients
    if cohort_size > clients:
        raise InputError(
            f"server.clients_per_round: {cohort_size:,} is more than the {clients:,} clients that "
            "there are. Lower it, or raise data.clients."
        )

    # The quick checks come first, so that a slip does not wait for the data.
    named_model, named_strategy = experiment.model, experiment.server.strategy
    make_model = _factory(objects.model, named_model.name, "model", models.BUILT_IN)
    make_strategy = _factory(
        objects.strategy, named_strategy.name, strategies.KEY, strategies.BUILT_IN
    )
    with seeded_globals(stream(seed, "strategy"), device):
        strategy, strategy_options = strategies.build_strategy(
            make_strategy, named_strategy.options, cohort_size, recipe.optimizer.lr
        )
    federation = _load_federation(experiment, objects, device)
    model, model_options = build_model(make_model, named_model.options, federation, seed)
    federation = _with_input_type(federation, input_type(model, federation.train.x))

    criterion = nn.CrossEntropyLoss(reduction="none")
    megabytes = experiment.chunk_megabytes or default_chunk_bytes(device) // 2**20
    train = federation.train
    engine = choose_engine(
        experiment.engine,
        copy_trainable(model),
        criterion,
        train,
        recipe,
        cohort_size,
        megabytes * 2**20,
    )
    merge = strategies.needs_only_mean(strategy)
    grid = SimulatedGrid(engine, train.sizes, ModelState.of(model), seed, recipe, merge)
    server = Server(
        Learner(model, criterion, None, device, None), strategy, grid, cohort_size, seed
    )

    filled = {
        "chunk_megabytes": megabytes,
        "data.source": experiment.data.source if objects.clients is None else FROM_PYTHON,
        "data.clients": clients,
        "model": {"name": FROM_PYTHON if objects.model else named_model.name, **model_options},
        "client.epochs": None if recipe.steps else recipe.epochs,
        "server.clients_per_round": cohort_size,
        "server.strategy": {
            "name": FROM_PYTHON if objects.strategy else named_strategy.name,
            **strategy_options,
        },
    }
    return Setup(experiment.updated(filled), federation, engine, server)


def find_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    present = getattr(torch, device.type).device_count()
    if (device.index or 0) >= present:
        raise InputError(
            f"device: {name!r} was asked for, but torch {torch.__version__} finds "
            f'{present or "no"} {device.type.upper()} device here. Use "auto" or "cpu".'
        )
    return device


def _recipe(client: ClientSettings) -> Recipe:
    optimizer = Sgd(**client.optimizer.model_dump(exclude={"name"}))
    return Recipe(optimizer, client.batch_size, client.epochs or 1, client.steps)


def _factory(given: Any, name: str, key: str, built_in: Mapping[str, Any]) -> Callable[..., Any]:
    if given is None:
        if name == FROM_PYTHON:
            raise InputError(f"{key}: it was a Python object. Pass it to fedsim.simulate again.")
        return load_function(name, key, built_in)
    if isinstance(given, nn.Module) or not callable(given):
        raise InputError(
            f"{key}: pass a function or class that makes it, not a {type(given).__name__}. "
            "The seed then fixes how it starts."
        )
    return given


def _load_federation(experiment: Experiment, objects: Objects, device: torch.device) -> Federation:
    data = experiment.data
    shared: dict[str, Any] = data.model_dump(include={"test_fraction", "validation_fraction"})
    shared |= {"seed": experiment.seed, "device": device}
    if objects.clients is not None:
        idle = ["folder", "normalize", "partition", "alpha", "shards_per_client"]
        idle += ["clients"] * (data.clients != len(objects.clients))
        _warn_idle(experiment, idle + ["test_fraction"] * (objects.test is not None))
        return federate_datasets(objects.clients, objects.test, **shared)
    if objects.test is not None:
        raise InputError("A test set can be passed only together with clients.")
    if data.source == FROM_PYTHON:
        raise InputError("data.source: it was Python objects. Pass them to fedsim.simulate again.")
    if data.source is None:
        raise InputError(f"data.source: this key is required. Choose from: {', '.join(SOURCES)}.")

    source = load_source(data.source, Path(data.folder) if data.folder else None)
    used = {
        "alpha": data.partition in ("dirichlet", "quantity"),
        "shards_per_client": data.partition == "shards",
        "test_fraction": not source.test_rows,
    }
    _warn_idle(experiment, [key for key, is_used in used.items() if not is_used])
    division = {"clients", "partition", "alpha", "shards_per_client", "normalize"}
    return federate(source, **data.model_dump(include=division), **shared)


def _warn_idle(experiment: Experiment, keys: list[str]) -> None:
    for key in keys:
        if getattr(experiment.data, key) != type(experiment.data).model_fields[key].default:
            logger.warning("data.%s has no effect with this source and partition.", key)


def _with_input_type(federation: Federation, dtype: torch.dtype) -> Federation:
    x = federation.train.x.to(dtype)
    parts = {name: getattr(federation, name) for name in ("train", "test", "validation")}
    return replace(federation, **{n: replace(part, x=x) for n, part in parts.items() if part})
