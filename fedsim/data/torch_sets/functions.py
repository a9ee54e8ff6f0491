"""Data sets that a function of the user's returns, named as `file.py:function`."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from fedsim.errors import InputError
from fedsim.randomness import seeded_globals, stream
from fedsim.user_code import describe_located, load_function, split_reference

_SPLITS = {"train", "validation", "test"}


def call(reference: str, key: str, seed: int, /, **offered: Any) -> Any:
    """Pass the function those of `offered` that it accepts. Its random draws follow the seed."""
    if not split_reference(reference):
        raise InputError(
            f"{key}: the source is torch data sets, so this must be one too. "
            'Name a function that returns it, as "file.py:function".'
        )
    with seeded_globals(stream(seed, key), torch.device("cpu")):
        function = load_function(reference, key, {})
        try:
            names = inspect.signature(function).parameters
            result = function(**{name: offered[name] for name in offered if name in names})
        except Exception as error:
            raise InputError(f"{key}: calling it raised {describe_located(error)}") from error
    if result is None:
        raise InputError(f"{key}: {reference} returned None. Have it return what it makes.")
    return result


def splits_of(result: Any) -> dict[str, Any]:
    """A source function's result, under `train` and perhaps `validation` and `test`."""
    if isinstance(result, tuple):
        if len(result) != 2:
            raise InputError(
                f"data.source: it returned a tuple of {len(result)}. A tuple is (train, test). "
                "Return clients as a list or a dict."
            )
        return {"train": result[0], "test": result[1]}
    if isinstance(result, Mapping) and "train" in result:
        if others := [repr(key) for key in result if key not in _SPLITS]:
            raise InputError(
                f"data.source: it returned a dict with 'train' and {', '.join(others)}. "
                "Beside 'train' there may be only 'validation' and 'test'."
            )
        return dict(result)
    return {"train": result}
