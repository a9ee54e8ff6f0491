"""From `server.strategy` or `server.optimizer` to what steps the model."""

from collections.abc import Callable
from typing import Any

from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.experiment.settings import OptimizerSettings, StrategySettings, options_of
from fedsim.preparation.clients import Clients
from fedsim.preparation.naming import factory
from fedsim.preparation.objects import Objects
from fedsim.preparation.optimizers import check_optimizer, optimizer_config
from fedsim.privacy.restrictions import refuse_strategy
from fedsim.randomness import seeded_globals, stream
from fedsim.rounds import strategies
from fedsim.rounds.server import ServerStrategy
from fedsim.rounds.server_optimizer import ServerOptimizer
from fedsim.rounds.strategy_adapter import StrategyAdapter


def strategy_factory(experiment: Experiment, objects: Objects) -> Callable[..., Any]:
    server = experiment.server
    has_strategy = objects.strategy or server.strategy != StrategySettings()
    if (server.optimizer or objects.server_optimizer) and has_strategy:
        raise InputError("server.optimizer takes the place of a strategy. Remove one of them.")
    return factory(objects.strategy, server.strategy.name, strategies.KEY, strategies.BUILT_IN)


def build_strategy(
    experiment: Experiment,
    objects: Objects,
    make: Callable[..., Any],
    clients: Clients,
    is_resumed: bool,
) -> tuple[ServerStrategy, dict[str, Any]]:
    """The strategy, and its settings by dotted key, with the defaults filled in."""
    server, model = experiment.server, clients.model
    if server.optimizer or objects.server_optimizer:
        named = server.optimizer or OptimizerSettings()
        config = optimizer_config("server", named, objects.server_optimizer)
        check_optimizer("server", config, model)
        schedule = server.schedule and server.schedule.ending_at(experiment.rounds)
        optimizer = ServerOptimizer(config, model, schedule.factor_in if schedule else None)
        table = schedule and schedule.model_dump()
        return optimizer, {"server.optimizer": options_of(config), "server.schedule": table}

    with seeded_globals(stream(experiment.seed, "strategy"), next(model.parameters()).device):
        strategy, options = strategies.build_strategy(
            make,
            server.strategy.options,
            server.buffer or clients.cohort_size,
            clients.plan.recipe.optimizer.lr,
        )
    if experiment.privacy:
        refuse_strategy(experiment.privacy.level, strategy, is_resumed)
    name = FROM_PYTHON if objects.strategy else server.strategy.name
    return StrategyAdapter(strategy), {"server.strategy": {"name": name, **options}}
