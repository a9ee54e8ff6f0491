"""From a name in the experiment, or a caller's object in its place, to the thing itself."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from fedsim.errors import InputError
from fedsim.experiment.sections import FROM_PYTHON, Named
from fedsim.rounds.strategies import BUILT_IN as STRATEGIES
from fedsim.user_code import complete_options, describe_located, load_function


def factory(given: Any, name: str, key: str, built_in: Mapping[str, Any]) -> Callable[..., Any]:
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


def instance(named: Named, key: str, built_in: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The object, and its table with the defaults filled in."""
    name = named.model_dump()["name"]
    if name in STRATEGIES:
        raise InputError(f"{key}: {name} is a strategy. Name it in server.strategy.")
    make = factory(None, name, key, built_in)
    filled, _ = complete_options(make, named.options, key, {})
    try:
        return make(**named.options), {"name": name, **filled}
    except Exception as error:
        is_ours = name in built_in and isinstance(error, ValueError)
        cause = str(error) if is_ours else f"making it raised {describe_located(error)}"
        raise InputError(f"{key}: {cause}") from error
