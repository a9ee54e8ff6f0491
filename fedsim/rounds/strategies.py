"""Flower's strategies by name, and what each needs from a round."""

import logging
from collections.abc import Callable
from inspect import signature
from typing import Annotated, Any

from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import Strategy
from pydantic import Field, TypeAdapter, ValidationError

from fedsim import limits
from fedsim.errors import InputError, suggestion
from fedsim.experiment.sections import Count, Fraction, NonNegative, Positive, cause
from fedsim.user_code import complete_options, describe_located

logger = logging.getLogger(__name__)

KEY = "server.strategy"

# These use nothing of the replies but their weighted mean.
_MEAN_ONLY = (
    *(flower.FedAvg, flower.FedAvgM, flower.FedProx),
    *(flower.FedAdam, flower.FedYogi, flower.FedAdagrad),
)
# These compare replies by distance.
_BY_DISTANCE = (flower.Krum, flower.MultiKrum, flower.Bulyan)

BUILT_IN: dict[str, type[Strategy]] = {
    kind.__name__: kind
    for kind in (*_MEAN_ONLY, flower.QFedAvg, flower.FedMedian, flower.FedTrimmedAvg, *_BY_DISTANCE)
}

_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("eta", "eta_l", "tau"), Positive),
    **dict.fromkeys(("server_learning_rate", "client_learning_rate"), Positive),
    **dict.fromkeys(("beta_1", "beta_2", "server_momentum"), Fraction),
    "proximal_mu": Annotated[float, Field(ge=0, le=limits.FLOAT32)],
    "q": NonNegative,
    "beta": Annotated[float, Field(ge=0, lt=0.5)],
    "num_malicious_nodes": Annotated[int, Field(ge=0)],
    "num_nodes_to_select": Count,
}
_MINIMUMS = ("min_train_nodes", "min_available_nodes")


def needs_only_mean(strategy: Strategy) -> bool:
    """Never true of a subclass, or of an instance that was given functions of its own."""
    return type(strategy) in _MEAN_ONLY and has_flowers_functions(strategy)


def has_flowers_functions(strategy: Strategy) -> bool:
    plain = vars(flower.FedAvg())
    functions = {name: value for name, value in vars(strategy).items() if callable(value)}
    return all(value is plain.get(name) for name, value in functions.items())


def needs_centring(strategy: Strategy) -> bool:
    """Their float32 distances drown in large weights, so they are shown updates instead."""
    return type(strategy) in _BY_DISTANCE


def fewest_nodes(strategy: Strategy) -> int:
    return max(getattr(strategy, name, 1) for name in _MINIMUMS)


def build_strategy(
    factory: Callable[..., Any], options: dict[str, Any], cohort_size: int, client_lr: float
) -> tuple[Strategy, dict[str, Any]]:
    """The strategy, and its options with the defaults filled in."""
    if factory in BUILT_IN.values():
        options = _checked_options(factory, options, client_lr)
        strategy = factory(**options, **dict.fromkeys(_MINIMUMS, 1))
    else:
        filled, _ = complete_options(factory, options, KEY, {})
        try:
            strategy, options = factory(**options), filled
        except Exception as error:
            raise InputError(f"{KEY}: making it raised {describe_located(error)}") from error
    if not isinstance(strategy, Strategy):
        raise InputError(
            f"{KEY}: expected a strategy of Flower's Message API (flwr.serverapp.strategy), "
            f"not {type(strategy).__module__}.{type(strategy).__name__}."
        )
    _check_cohort(strategy, cohort_size)
    return strategy, options


def _checked_options(
    kind: Callable[..., Any], given: dict[str, Any], client_lr: float
) -> dict[str, Any]:
    options = {n: p.default for n, p in signature(kind).parameters.items() if n in _OPTIONS}
    if "client_learning_rate" in options:
        options["client_learning_rate"] = client_lr
    for name, value in given.items():
        if name.startswith(("fraction_", "min_")):
            raise InputError(f"{KEY}.{name}: set the cohort with server.clients_per_round instead.")
        if name not in options:
            hint = suggestion(name, options)
            raise InputError(f"{KEY}.{name}: not an option of {kind.__name__}. {hint}")
        adapter = TypeAdapter(_OPTIONS[name], config={"strict": True, "allow_inf_nan": False})
        try:
            options[name] = adapter.validate_python(value)
        except ValidationError as error:
            raise InputError(f"{KEY}.{name}: {cause(error.errors()[0])}") from None
    return options


def _check_cohort(strategy: Strategy, cohort_size: int) -> None:
    # Below these, Flower waits for ever or skips every round.
    needs = {name: getattr(strategy, name, 1) for name in (*_MINIMUMS, "num_nodes_to_select")}
    hostile = getattr(strategy, "num_malicious_nodes", 0)
    if isinstance(strategy, flower.Bulyan):
        needs["4 * num_malicious_nodes + 3"] = 4 * hostile + 3
    for name, need in needs.items():
        if cohort_size < need:
            raise InputError(
                f"{KEY}: {type(strategy).__name__} needs {need} clients in a round ({name}), but "
                f"server.clients_per_round, or server.buffer, is {cohort_size}."
            )
    if hostile and isinstance(strategy, flower.MultiKrum) and cohort_size < 2 * hostile + 3:
        logger.warning(
            "Krum withstands %d hostile clients only among %d.", hostile, 2 * hostile + 3
        )
