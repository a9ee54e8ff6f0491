"""Turning an experiment into data, a model, an engine and a server. All bad input ends here."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from fedsim import models
from fedsim.clients.batched.engine import default_chunk_megabytes
from fedsim.clients.engine import Engine
from fedsim.clients.methods.method import Method
from fedsim.clients.methods.server_side import ServerSide
from fedsim.data.federation import Federation
from fedsim.data.rules import DataRules
from fedsim.errors import InputError, counted
from fedsim.evaluation.objective import Objective
from fedsim.experiment import Experiment
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.kernels import using_kernels
from fedsim.learning.learner import Learner
from fedsim.learning.state import trainable
from fedsim.preparation import baselines
from fedsim.preparation.callbacks import make_callbacks
from fedsim.preparation.clients import (
    ClientPlan,
    Clients,
    Models,
    build_clients,
    build_models,
    plan_clients,
)
from fedsim.preparation.combinations import check_combination
from fedsim.preparation.data import load_federation
from fedsim.preparation.model import build_model, is_double, with_checked_ids
from fedsim.preparation.naming import factory
from fedsim.preparation.objective import build_objective
from fedsim.preparation.objects import Objects
from fedsim.preparation.privacy import (
    build_mechanism,
    old_faults,
    plan_budget,
    refuse_clients,
    refuse_learnt_encoding,
    refuse_model,
    refuse_used_strategy,
)
from fedsim.preparation.round_hooks import RoundHooks
from fedsim.preparation.sample_weights import with_sample_weights
from fedsim.preparation.server import build_strategy, cohort_size_of, strategy_factory
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.sample_level import SampleLevel
from fedsim.rounds.private_grids import private_grid
from fedsim.rounds.server import Server
from fedsim.rounds.simulated_grid import Nodes, SimulatedGrid
from fedsim.rounds.strategies import needs_only_mean

Load = Callable[..., tuple[Federation, dict[str, Any]]]
Connect = Callable[[Nodes, Mechanism | None], SimulatedGrid]


@dataclass(frozen=True)
class Setup:
    asked: Experiment  # as it was given
    experiment: Experiment  # with every default filled in
    federation: Federation
    objective: Objective
    clients: Clients
    server: Server
    grid: SimulatedGrid
    mechanism: Mechanism | None
    hooks: RoundHooks
    data_rules: DataRules

    @property
    def engine(self) -> Engine:
        return self.clients.engine

    @property
    def void(self) -> str | None:
        """Why its epsilon is not to be relied on, if that is so."""
        if self.data_rules != DataRules.POSITIONAL or not (
            self.mechanism and self.mechanism.has_noise
        ):
            return None
        if not (faults := old_faults(self.experiment, self.federation.separate, self.engine.name)):
            return None
        return (
            f"This run was begun by an earlier fedsim, and its epsilon may not hold: "
            f"{'; '.join(faults)}. Only a new run has the guarantee."
        )

    def kernels(self) -> AbstractContextManager[None]:
        """Whatever trains or scores does so inside this."""
        return using_kernels(self.experiment.kernels, self.server.learner.device)

    def experiment_file(self) -> str:
        """The settings that repeat this run, even if it was extended with its noise unchanged."""
        experiment = self.experiment.model_copy(update={"compare": None})
        privacy = experiment.privacy
        if privacy and self.mechanism and (plan := self.mechanism.calibrated_for):
            is_own = plan == {"rounds": experiment.rounds, "epsilon": privacy.epsilon}
            experiment = experiment.updated({"privacy.calibrated_for": None if is_own else plan})
        return experiment.to_toml()

    def describe(self) -> str:
        train, learner = self.federation.train, self.server.learner
        moving = sum(parameter.numel() for parameter in trainable(learner.model).values())
        some = f", {moving:,} of them trainable" if moving < learner.model_dim else ""
        optimizer = self.experiment.server.optimizer
        strategy = type(self.server.strategy).__name__
        strategy = f"{optimizer.name} at the server" if optimizer else strategy
        return (
            f"{counted(train.num_clients, 'client')} with {counted(len(train.rows), 'row')}, "
            f"{self.experiment.server.clients_per_round:,} a round; "
            f"{learner.model_dim:,} parameters{some}; {strategy}; "
            f"{self.engine.name} engine on {learner.device}."
        )


def rules_for(*experiments: Experiment) -> DataRules:
    """Experiments that are compared must hold out the same rows."""
    return DataRules.PRIVATE if any(each.privacy for each in experiments) else DataRules.PLAIN


def simulated_grid(nodes: Nodes, mechanism: Mechanism | None) -> SimulatedGrid:
    return private_grid(mechanism, nodes) if mechanism else SimulatedGrid(nodes)


def prepare(
    experiment: Experiment,
    objects: Objects,
    is_resumed: bool = False,
    load: Load | None = None,
    connect: Connect = simulated_grid,
) -> Setup:
    """In deployment, `load` gives only what one party holds, and `connect` reaches the sites."""
    device = find_device(experiment.device)
    with using_kernels(experiment.kernels, device):
        return _prepare(experiment, objects, is_resumed, load or load_federation, connect, device)


def _prepare(
    asked: Experiment,
    objects: Objects,
    is_resumed: bool,
    load: Load,
    connect: Connect,
    device: torch.device,
) -> Setup:
    experiment, seed, rules = asked, asked.seed, objects.data_rules or rules_for(asked)
    objects = replace(objects, data_rules=rules)
    if experiment.baseline:
        experiment, objects = baselines.without_federation(experiment, objects)
    if device.type != "cuda" and not experiment.chunk_megabytes:  # a card's share is no setting
        experiment = experiment.updated({"chunk_megabytes": default_chunk_megabytes(device)})

    # The quick checks come first, so that a slip does not wait for the data.
    plan = plan_clients(experiment, objects)
    make_model = factory(objects.model, experiment.model.name, "model", models.BUILT_IN)
    make_strategy = strategy_factory(experiment, objects)
    callbacks, callback_tables = make_callbacks("server", experiment.server, objects.callbacks)

    federation, data_settings = load(experiment.data, objects, seed, device)
    per_round = cohort_size = cohort_size_of(experiment, federation.train.num_clients)
    if experiment.baseline == "pooled":
        train, recipe = baselines.pooled(federation.train, plan.recipe, cohort_size)
        federation, plan = replace(federation, train=train), replace(plan, recipe=recipe)
        cohort_size = train.num_clients
    federation = with_sample_weights(federation, experiment.client.sample_weights)
    both, model_settings = _prepare_models(experiment, objects, make_model, plan, federation)
    model = both.served
    check_combination(plan, callbacks, both, federation)
    side = ServerSide(plan.method or Method(), int(federation.train.sizes.sum()))
    like = side.first_state(model)
    federation = federation.widened() if is_double(model) else federation
    federation = with_checked_ids(federation, both.trained)
    objective = build_objective(experiment, objects, federation)
    strategy, server_settings = build_strategy(
        experiment, objects, make_strategy, model, cohort_size, plan.recipe.optimizer.lr
    )

    mechanism, sizes = None, federation.train.sizes
    if experiment.privacy:
        refuse_learnt_encoding(experiment, federation, rules)
        refuse_clients(experiment, plan.method, plan.recipe, model)
        refuse_model(experiment.privacy.level, model, objective.criterion, federation.train)
        mechanism = build_mechanism(experiment, sizes, plan.recipe, cohort_size)
        if not is_resumed:
            refuse_used_strategy(strategy)
            plan_budget(mechanism, experiment)

    in_clients = mechanism if isinstance(mechanism, SampleLevel) else None
    active = 1 if experiment.baseline == "pooled" else cohort_size
    clients = build_clients(
        experiment, plan, both, federation, objective.criterion, active, in_clients
    )
    dropout = experiment.faults.dropout if experiment.faults else 0.0
    merge, names = needs_only_mean(strategy), federation.client_names
    nodes = Nodes(clients.engine, sizes, like, seed, plan.recipe, merge, dropout, names)
    grid = connect(nodes, mechanism)
    learner = Learner(model, objective.criterion, None, device, None)
    server = Server(learner, strategy, grid, cohort_size, seed, side, names)
    # Scores of clients' own models depend on their rows, whatever the test set.
    public = frozenset() if clients.personal else federation.public
    hooks = RoundHooks(callbacks, server, public if mechanism else None)
    hooks.check(_measured_columns(federation, objective, mechanism is not None))

    filled = data_settings | model_settings | plan.settings | server_settings
    experiment = experiment.updated(
        filled | {"server.clients_per_round": per_round, "server.callbacks": callback_tables}
    )
    return Setup(
        asked, experiment, federation, objective, clients, server, grid, mechanism, hooks, rules
    )


def _prepare_models(
    experiment: Experiment,
    objects: Objects,
    make: Callable[..., nn.Module],
    plan: ClientPlan,
    federation: Federation,
) -> tuple[Models, dict[str, Any]]:
    """The models, and their settings with the defaults filled in."""
    named, seed = experiment.model, experiment.seed

    def build(seed: int) -> tuple[nn.Module, dict[str, Any]]:
        return build_model(make, named.options, federation, seed)

    first, options = build(seed)
    both = build_models(plan, first, lambda other: build(other)[0], federation.target, seed)
    given = {key: FROM_PYTHON for key in ("loss", "metric") if getattr(objects, key)}
    table = named.model_dump() | options | given | ({"name": FROM_PYTHON} if objects.model else {})
    return both, {"model": table}


def _measured_columns(federation: Federation, objective: Objective, is_private: bool) -> list[str]:
    """Those of rounds.csv that a callback might follow."""
    splits = [split for split in ("validation", "test") if getattr(federation, split)]
    scores = [f"{split}_{metric}" for split in splits for metric in objective.metrics]
    return ["train_loss", "pseudo_gradient_norm", *scores, *["epsilon"] * is_private]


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
