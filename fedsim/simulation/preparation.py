"""Turning an experiment into data, a model, an engine and a server. All bad input ends here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fedsim import models
from fedsim.cohort.batched.engine import default_chunk_bytes
from fedsim.cohort.choice import choose_engine
from fedsim.cohort.engine import Engine
from fedsim.cohort.task import Recipe, Sgd
from fedsim.data.federation import Federation
from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.experiment.training import ClientSettings
from fedsim.learning.learner import Learner
from fedsim.learning.state import ModelState, copy_trainable
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.sample_level import SampleLevel
from fedsim.randomness import seeded_globals, stream
from fedsim.server import strategies
from fedsim.server.objective import Objective
from fedsim.server.private_grids import private_grid
from fedsim.server.server import Server
from fedsim.server.simulated_grid import SimulatedGrid
from fedsim.simulation.loading import load_federation
from fedsim.simulation.modelling import build_model, build_objective, is_double
from fedsim.simulation.objects import Objects
from fedsim.simulation.protection import build_mechanism, plan_budget, refuse_model, refuse_strategy
from fedsim.user_code import load_function


@dataclass(frozen=True)
class Setup:
    experiment: Experiment  # with every default filled in
    federation: Federation
    objective: Objective
    engine: Engine
    server: Server
    grid: SimulatedGrid
    mechanism: Mechanism | None

    def experiment_file(self) -> str:
        """The settings that repeat this run, even if it was extended with its noise unchanged."""
        experiment, privacy = (
            self.experiment.model_copy(update={"compare": None}),
            self.experiment.privacy,
        )
        if privacy and self.mechanism and (plan := self.mechanism.calibrated_for):
            is_own = plan == {"rounds": experiment.rounds, "epsilon": privacy.epsilon}
            experiment = experiment.updated({"privacy.calibrated_for": None if is_own else plan})
        return experiment.to_toml()

    def describe(self) -> str:
        train, learner = self.federation.train, self.server.learner
        return (
            f"{train.num_clients:,} clients with {len(train.rows):,} rows, "
            f"{self.experiment.server.clients_per_round:,} a round; "
            f"{learner.model_dim:,} parameters; {type(self.server.strategy).__name__}; "
            f"{self.engine.name} engine on {learner.device}."
        )


def prepare(experiment: Experiment, objects: Objects, is_resumed: bool = False) -> Setup:
    device = find_device(experiment.device)
    seed, recipe = experiment.seed, _recipe(experiment.client)

    # The quick checks come first, so that a slip does not wait for the data.
    named_model, named_strategy = experiment.model, experiment.server.strategy
    make_model = _factory(objects.model, named_model.name, "model", models.BUILT_IN)
    make_strategy = _factory(
        objects.strategy, named_strategy.name, strategies.KEY, strategies.BUILT_IN
    )
    federation, data_settings = load_federation(experiment.data, objects, seed, device)
    clients = federation.train.num_clients
    cohort_size = experiment.server.clients_per_round or clients
    if cohort_size > clients:
        raise InputError(
            f"server.clients_per_round: {cohort_size:,} is more than the {clients:,} clients that "
            "there are. Lower it, or raise data.clients."
        )
    with seeded_globals(stream(seed, "strategy"), device):
        strategy, strategy_options = strategies.build_strategy(
            make_strategy, named_strategy.options, cohort_size, recipe.optimizer.lr
        )
    if experiment.privacy:
        refuse_strategy(experiment.privacy.level, strategy)
    model, model_options = build_model(make_model, named_model.options, federation, seed)
    federation = federation.widened() if is_double(model) else federation
    objective = build_objective(experiment, objects, federation)

    mechanism = None
    if experiment.privacy:
        refuse_model(experiment.privacy.level, model, federation.train)
        mechanism = build_mechanism(experiment, federation.train.sizes, recipe, cohort_size)
        if not is_resumed:
            plan_budget(mechanism, experiment)

    criterion = objective.criterion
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
        mechanism if isinstance(mechanism, SampleLevel) else None,
    )
    merge = strategies.needs_only_mean(strategy)
    nodes = engine, train.sizes, ModelState.of(model), seed, recipe, merge
    grid = private_grid(mechanism, *nodes) if mechanism else SimulatedGrid(*nodes)
    server = Server(
        Learner(model, criterion, None, device, None), strategy, grid, cohort_size, seed
    )

    filled = {
        "chunk_megabytes": megabytes,
        **data_settings,
        "model": {"name": FROM_PYTHON if objects.model else named_model.name, **model_options},
        "client.epochs": None if recipe.steps else recipe.epochs,
        "server.clients_per_round": cohort_size,
        "server.strategy": {
            "name": FROM_PYTHON if objects.strategy else named_strategy.name,
            **strategy_options,
        },
    }
    return Setup(experiment.updated(filled), federation, objective, engine, server, grid, mechanism)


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
