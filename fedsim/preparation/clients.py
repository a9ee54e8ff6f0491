"""The clients' half of a run: data, model, engine and privacy plan. A site prepares no more."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fedsim import models
from fedsim.clients.batched.engine import default_chunk_megabytes
from fedsim.clients.methods.method import Method
from fedsim.clients.methods.personalization import LocalLayers
from fedsim.clients.methods.server_side import ServerSide
from fedsim.data.federation import Federation
from fedsim.data.rules import DataRules
from fedsim.dpsgd.refusals import forget_after_each_pass
from fedsim.errors import InputError
from fedsim.evaluation.evaluator import LocalEvaluator
from fedsim.evaluation.objective import Objective
from fedsim.experiment import Experiment
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.kernels import using_kernels
from fedsim.learning.state import ModelState
from fedsim.preparation import baselines
from fedsim.preparation.combinations import check_clients
from fedsim.preparation.compression import build_compression, make_compressor
from fedsim.preparation.data import load_federation
from fedsim.preparation.model import as_the_model_takes_it, build_model, is_double
from fedsim.preparation.naming import factory
from fedsim.preparation.objective import build_objective
from fedsim.preparation.objects import Objects
from fedsim.preparation.sample_weights import with_sample_weights
from fedsim.preparation.statistics import with_statistics
from fedsim.preparation.training import (
    ClientPlan,
    Engines,
    Models,
    build_cache,
    build_engine,
    build_models,
    plan_clients,
    serves_trained_model,
    stage_attack,
)
from fedsim.privacy import restrictions
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.persons import warn_of_shared_persons
from fedsim.privacy.plan import PrivacyPlan
from fedsim.privacy.planning import build_plan, plan_type
from fedsim.rounds.backends import EngineBackend
from fedsim.rounds.compression import Compression
from fedsim.threads import limit_threads, yielding_cores

Load = Callable[..., tuple[Federation, dict[str, Any]]]


@dataclass(frozen=True)
class Clients:
    federation: Federation
    objective: Objective
    model: nn.Module  # as the server holds it
    start: ModelState  # before the first round
    method: ServerSide
    plan: ClientPlan
    engines: Engines
    privacy: PrivacyPlan
    compression: Compression | None
    backend: EngineBackend
    evaluator: LocalEvaluator
    hostile: np.ndarray | None
    cohort_size: int
    choice_of_kernels: Any
    save_frozen: bool | None
    settings: dict[str, Any]  # by dotted key, with the defaults filled in

    @property
    def keep_state(self) -> bool:
        """From one round to the next."""
        has_residuals = self.compression and self.compression.compressor.error_feedback
        return bool(self.plan.method or self.plan.recipe.callbacks or has_residuals)

    @contextmanager
    def kernels(self) -> Iterator[None]:
        """Whatever trains or scores does so inside this."""
        with using_kernels(self.choice_of_kernels, self.start.parameters.device), yielding_cores():
            yield


def prepare_clients(experiment: Experiment, objects: Objects, load: Load | None = None) -> Clients:
    """In deployment, `load` gives only what one party holds."""
    device = find_device(experiment.device)
    limit_threads()
    with using_kernels(experiment.kernels, device), yielding_cores():
        return _prepare(experiment, objects, load or load_federation, device)


def _prepare(experiment: Experiment, objects: Objects, load: Load, device: torch.device) -> Clients:
    # The quick checks come first, so that a slip does not wait for the data.
    plan, seed = plan_clients(experiment, objects), experiment.seed
    make_model = factory(objects.model, experiment.model.name, "model", models.BUILT_IN)
    compressor, compression_table = make_compressor(experiment)

    federation, settings = load(experiment.data, objects, seed, device)
    cohort_size = at_once = _cohort_size(experiment, federation.train.num_clients)
    settings = settings | plan.settings | {"server.clients_per_round": cohort_size}
    settings["client.compression"] = compression_table
    if device.type != "cuda" and not experiment.chunk_megabytes:  # a card's share is no setting
        settings["chunk_megabytes"] = default_chunk_megabytes(device)
    if experiment.baseline == "pooled":
        train, recipe = baselines.pooled(federation.train, plan.recipe, cohort_size)
        federation, plan = replace(federation, train=train), replace(plan, recipe=recipe)
        cohort_size, at_once = train.num_clients, 1
    federation, releases = with_statistics(
        experiment, federation, plan.method, objects.stored_scales
    )
    federation = with_sample_weights(federation, experiment.client.sample_weights)
    if federation.persons is not None and plan_type(experiment).clips_examples:
        federation = replace(
            federation, train=replace(federation.train, persons=federation.persons)
        )
    elif federation.persons is not None and experiment.privacy:
        warn_of_shared_persons(federation.train, federation.persons, experiment.privacy.level)

    both, settings["model"] = _prepare_models(experiment, objects, make_model, plan, federation)
    check_clients(plan, both.trained, federation)
    model, sizes = both.served, federation.train.units
    method = ServerSide(plan.method or Method(), int(sizes.sum()))
    start = method.first_state(model).to(device)
    federation = federation.widened() if is_double(model) else federation
    federation = as_the_model_takes_it(federation, both.trained)
    objective = build_objective(experiment, objects, federation, both.trained)

    if experiment.privacy:
        rules = objects.data_rules or DataRules.PRIVATE
        restrictions.refuse_learnt_encoding(experiment, federation, rules)
        restrictions.refuse_clients(experiment, plan.method, plan.recipe, model)
        restrictions.refuse_model(experiment, model, objective.criterion, federation.train)
        if federation.train.longest:
            for each in {both.trained, both.served}:
                forget_after_each_pass(each)
    privacy = build_plan(
        experiment,
        sizes,
        plan.recipe,
        cohort_size,
        plan.method,
        federation.train,
        start.parameters,
        getattr(federation, releases.split) if releases.split else None,
    )
    if isinstance(privacy, Mechanism):
        privacy.plan_statistics(releases)
    privacy.secure_aggregation = experiment.server.secure_aggregation

    cache = build_cache(experiment, objects, plan, both, federation)
    cached = replace(federation, train=cache.of(federation.train)) if cache else federation
    hostile, train, attack = stage_attack(experiment, cached)
    engines = build_engine(
        experiment, plan, both, train, objective.criterion, at_once, privacy.dp_sgd, cache
    )
    dropout = experiment.faults.dropout if experiment.faults else 0.0
    transforms, compression = privacy.transforms(), None
    if compressor:
        compression = build_compression(experiment, compressor, start.parameters, plan.states)
        # After a client's own noise it is post-processing. After a clip alone it could undo that.
        transforms.insert(len(transforms) if privacy.clients_add_noise else 0, compression)
    return Clients(
        federation=federation,
        objective=objective,
        model=model,
        start=start,
        method=method,
        plan=plan,
        engines=engines,
        privacy=privacy,
        compression=compression,
        backend=EngineBackend(
            engines.engine,
            privacy.client_recipe(plan.recipe),
            sizes,
            seed,
            attack + transforms,
            dropout,
            privacy.secure,
        ),
        evaluator=LocalEvaluator(
            model,
            federation,
            objective,
            engines.personal,
            plan.recipe,
            seed,
            privacy.is_private,
            cache if serves_trained_model(plan.method) else None,
            # With local layers, the server's model is only part of one.
            scores_global=bool(engines.personal) and not isinstance(plan.method, LocalLayers),
        ),
        hostile=hostile,
        cohort_size=cohort_size,
        choice_of_kernels=experiment.kernels,
        save_frozen=experiment.save_frozen,
        settings=settings,
    )


def _cohort_size(experiment: Experiment, clients: int) -> int:
    cohort_size = experiment.server.clients_per_round or clients
    if cohort_size > clients:
        raise InputError(
            f"server.clients_per_round: {cohort_size:,} is more than the {clients:,} clients that "
            "there are. Lower it, or raise data.clients."
        )
    return cohort_size


def _prepare_models(
    experiment: Experiment,
    objects: Objects,
    make: Callable[..., nn.Module],
    plan: ClientPlan,
    federation: Federation,
) -> tuple[Models, dict[str, Any]]:
    """The models, and their table with the defaults filled in."""
    named, seed = experiment.model, experiment.seed

    def build(seed: int) -> tuple[nn.Module, dict[str, Any]]:
        return build_model(make, named.options, federation, seed)

    first, options = build(seed)
    both = build_models(plan, first, lambda other: build(other)[0], federation.target, seed)
    given = {key: FROM_PYTHON for key in ("loss", "metric") if getattr(objects, key)}
    table = named.model_dump() | options | given | ({"name": FROM_PYTHON} if objects.model else {})
    return both, table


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
