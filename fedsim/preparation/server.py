"""The server's side of an experiment: its strategy."""

from collections.abc import Callable
from typing import Any

from flwr.serverapp.strategy import Strategy
from torch import nn

from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.experiment.settings import options_of
from fedsim.preparation.naming import factory
from fedsim.preparation.objects import Objects
from fedsim.preparation.privacy import refuse_strategy
from fedsim.randomness import seeded_globals, stream
from fedsim.rounds import strategies
from fedsim.rounds.optimizing import ServerOptimizer


def strategy_factory(experiment: Experiment, objects: Objects) -> Callable[..., Any]:
    server = experiment.server
    if server.optimizer and objects.strategy:
        raise InputError("server.optimizer takes the place of a strategy. Remove one of them.")
    return factory(objects.strategy, server.strategy.name, strategies.KEY, strategies.BUILT_IN)


def cohort_size_of(experiment: Experiment, clients: int) -> int:
    cohort_size = experiment.server.clients_per_round or clients
    if cohort_size > clients:
        raise InputError(
            f"server.clients_per_round: {cohort_size:,} is more than the {clients:,} clients that "
            "there are. Lower it, or raise data.clients."
        )
    return cohort_size


def build_strategy(
    experiment: Experiment,
    objects: Objects,
    make: Callable[..., Any],
    model: nn.Module,
    cohort_size: int,
    client_lr: float,
) -> tuple[Strategy, dict[str, Any]]:
    """The strategy, and its settings by dotted key, with the defaults filled in."""
    server = experiment.server
    if server.optimizer:
        config = server.optimizer.config(sgd_lr=1.0)
        schedule = server.schedule and server.schedule.ending_at(experiment.rounds)
        try:
            optimizer = ServerOptimizer(config, model, schedule.factor_in if schedule else None)
        except InputError as error:
            raise InputError(f"server.optimizer.params: {error}") from None
        table = schedule and schedule.model_dump()
        return optimizer, {"server.optimizer": options_of(config), "server.schedule": table}

    with seeded_globals(stream(experiment.seed, "strategy"), next(model.parameters()).device):
        strategy, options = strategies.build_strategy(
            make, server.strategy.options, cohort_size, client_lr
        )
    if experiment.privacy:
        refuse_strategy(experiment.privacy.level, strategy)
    name = FROM_PYTHON if objects.strategy else server.strategy.name
    return strategy, {"server.strategy": {"name": name, **options}}
