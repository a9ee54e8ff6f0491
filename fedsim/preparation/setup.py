"""A whole run, prepared: the clients' half, and on it the server's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedsim.clients.methods.method import updates_server
from fedsim.data.federation import Federation
from fedsim.data.rules import DataRules
from fedsim.errors import counted
from fedsim.evaluation.evaluator import Evaluator
from fedsim.experiment import Experiment
from fedsim.learning.learner import Learner
from fedsim.learning.state import trainable
from fedsim.preparation import baselines
from fedsim.preparation.callbacks import make_callbacks
from fedsim.preparation.clients import Clients, Load, prepare_clients
from fedsim.preparation.combinations import check_server_callbacks, check_server_update
from fedsim.preparation.objects import Objects
from fedsim.preparation.round_hooks import RoundHooks
from fedsim.preparation.sampler import build_sampler, make_sampler
from fedsim.preparation.strategy import build_strategy, strategy_factory
from fedsim.preparation.timing import build_clock
from fedsim.privacy import secure_aggregation
from fedsim.privacy.plan import PrivacyPlan
from fedsim.privacy.planning import plan_budget
from fedsim.privacy.restrictions import old_faults, refuse_schedule
from fedsim.privacy.statistics.sites import Sites
from fedsim.rounds.clock import Clock
from fedsim.rounds.fedbuff import AsynchronousSchedule, Buffer
from fedsim.rounds.records import Assignment
from fedsim.rounds.server import Server, Stateful
from fedsim.rounds.server_update import ServerUpdate
from fedsim.rounds.traffic import MeteredBackend


@dataclass(frozen=True)
class Deployment:
    """Where the record of a run across real sites differs from a simulation's."""

    run: str  # as the sites know it
    files: dict[str, str]  # to be kept in the run folder
    knows_sizes: bool
    absent: Sequence[str]  # the sites that it began without, and so never asks
    spends: Mapping[str, Any]  # what each site says of its ledger, once the run has ended
    scoring: Callable[[int], Sites]  # the sites, with the model after that round to score


@dataclass(frozen=True)
class Setup:
    asked: Experiment  # as it was given
    experiment: Experiment  # with every default filled in
    federation: Federation
    clients: Clients
    server: Server
    meter: MeteredBackend  # the server's backend, around the one that trains
    clock: Clock | None
    privacy: PrivacyPlan
    evaluator: Evaluator
    hooks: RoundHooks
    data_rules: DataRules
    deployment: Deployment | None = None

    @property
    def engine_name(self) -> str:
        return self.clients.engines.engine.name

    @property
    def void(self) -> str | None:
        """Why its epsilon is not to be relied on, if that is so."""
        if self.data_rules != DataRules.POSITIONAL:
            return None
        return old_faults(self.experiment, self.federation.separate, self.engine_name)

    def experiment_file(self) -> str:
        """The settings that repeat this run, even if it was extended with its noise unchanged."""
        experiment = self.experiment.model_copy(update={"arms": None, "compare": None})
        privacy = experiment.privacy
        if privacy and (plan := self.privacy.calibrated_for):
            is_own = plan == {"rounds": experiment.rounds, "epsilon": privacy.epsilon}
            experiment = experiment.updated({"privacy.calibrated_for": None if is_own else plan})
        return experiment.to_toml()

    def describe(self) -> str:
        train, learner = self.federation.train, self.server.learner
        moving = sum(parameter.numel() for parameter in trainable(learner.model).values())
        some = f", {moving:,} of them trainable" if moving < learner.model_dim else ""
        optimizer = self.experiment.server.optimizer
        strategy = self.server.strategy.name
        strategy = f"{optimizer.name} at the server" if optimizer else strategy
        buffer = self.experiment.server.buffer
        pace = f"at once, with a buffer of {buffer:,}" if buffer else "a round"
        return (
            f"{counted(train.num_clients, 'client')} with {counted(len(train.rows), 'row')}, "
            f"{self.experiment.server.clients_per_round:,} {pace}; "
            f"{learner.model_dim:,} parameters{some}; {strategy}; "
            f"{self.engine_name} engine on {learner.device}."
        )


def rules_for(*experiments: Experiment) -> DataRules:
    """Experiments that are compared must hold out the same rows."""
    return DataRules.PRIVATE if any(each.privacy for each in experiments) else DataRules.PLAIN


def prepare(
    asked: Experiment, objects: Objects, is_resumed: bool = False, load: Load | None = None
) -> Setup:
    experiment, rules = asked, objects.data_rules or rules_for(asked)
    objects = replace(objects, data_rules=rules)
    if experiment.baseline:
        experiment, objects = baselines.without_federation(experiment, objects)
    # These need no data, so that a slip does not wait for it.
    make_strategy = strategy_factory(experiment, objects)
    callbacks, callback_tables = make_callbacks("server", experiment.server, objects.callbacks)
    own_sampler, sampler_table = make_sampler(experiment)
    secure_aggregation.refuse_settings(experiment)
    refuse_schedule(experiment)

    clients = prepare_clients(experiment, objects, load)
    federation, privacy = clients.federation, clients.privacy
    check_server_callbacks(callbacks, clients.plan.method, clients.model)
    strategy, settings = build_strategy(experiment, objects, make_strategy, clients, is_resumed)
    if privacy.secure_aggregation:
        secure_aggregation.refuse_roster(privacy.weights, clients.cohort_size, strategy)
    parts: dict[str, Stateful] = {}
    if (method := clients.plan.method) and updates_server(method):
        check_server_update(method, strategy)
        strategy = ServerUpdate(strategy, method, clients.model, int(privacy.weights.sum()))
        parts["server_update"] = strategy.kept
    meter = _metered(experiment, clients)
    server = Server(
        learner=Learner(
            clients.model, clients.objective.criterion, None, federation.train.device, None
        ),
        state=clients.start,
        sampler=privacy.sampler,
        backend=meter,
        strategy=strategy,
        privacy=privacy,
        method=clients.method,
        rounds_trained=np.zeros(federation.train.num_clients, dtype=np.int64),
        seed=experiment.seed,
        names=federation.client_names,
        parts=parts,
    )
    if clock := build_clock(experiment, clients):
        clients.backend.clock = server.parts["clock"] = clock
    if isinstance(clock, AsynchronousSchedule):
        server.sampler = privacy.sampler = clock
        privacy.buffer = Buffer(clock, clients.start.parameters, has_losses=not privacy.is_private)
        server.parts["buffer"] = privacy.buffer.in_flight
        clients.backend.dropout = 0.0  # the schedule has drawn them
    if own_sampler is not None:
        seconds = clock.durations if clock else None
        sampler = build_sampler(own_sampler, clients, server, meter, seconds)
        server.sampler = privacy.sampler = server.parts["sampler"] = sampler
    if not is_resumed:
        plan_budget(privacy, experiment)
    # Scores of clients' own models depend on their rows, whatever the test set.
    public = frozenset() if clients.engines.personal else federation.public
    hooks = RoundHooks(callbacks, server, public if privacy.is_private else None)
    hooks.check(_measured_columns(clients))

    settings |= {"server.callbacks": callback_tables, "server.sampler": sampler_table}
    filled = experiment.updated(clients.settings | settings)
    return Setup(
        asked,
        filled,
        federation,
        clients,
        server,
        meter,
        clock,
        privacy,
        clients.evaluator,
        hooks,
        rules,
    )


def _metered(experiment: Experiment, clients: Clients) -> MeteredBackend:
    down = up = sum(tensor.nbytes for tensor in clients.start.tensors())
    if clients.compression:
        up += clients.compression.message_bytes - clients.start.parameters.nbytes
    privacy, is_buffered = clients.privacy, bool(experiment.server.buffer)
    if privacy.secure_aggregation:
        up = 8 * (privacy.encoding(Assignment(0, [], clients.start), 1).length + 1)
    expected = clients.cohort_size if privacy.has_secret_cohorts else None
    return MeteredBackend(clients.backend, privacy.weights, down, up, expected, is_buffered)


def _measured_columns(clients: Clients) -> list[str]:
    """Those of rounds.csv that a callback might follow."""
    splits = [split for split in ("validation", "test") if getattr(clients.federation, split)]
    splits += [f"global_{split}" for split in splits if clients.evaluator.scores_global]
    scores = [f"{split}_{metric}" for split in splits for metric in clients.objective.metrics]
    return [
        "train_loss",
        "pseudo_gradient_norm",
        *scores,
        *["epsilon"] * clients.privacy.is_private,
    ]
