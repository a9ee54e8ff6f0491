"""Fully connected models, which take inputs of any shape."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from torch import nn

from fedsim import limits
from fedsim.errors import InputError


def linear(input_shape: Sequence[int], num_outputs: int) -> nn.Sequential:
    """Logistic regression."""
    return mlp(input_shape, num_outputs, hidden=())


def mlp(
    input_shape: Sequence[int], num_outputs: int, hidden: Sequence[int] = (200, 200)
) -> nn.Sequential:
    """A perceptron with a ReLU after each hidden layer."""
    if not isinstance(hidden, Sequence) or not all(type(n) is int and n > 0 for n in hidden):
        raise InputError(
            f"model.hidden is {hidden!r}. Give a list of positive whole numbers, like [200, 200]."
        )
    require_tensor("mlp" if hidden else "linear", input_shape)
    if not input_shape or not all(input_shape):
        raise InputError(
            f"The inputs have shape {tuple(input_shape)}, but the model needs one dimension or "
            "more, none of them empty. Give a lone feature the shape (1,)."
        )
    limits.check("model.hidden", len(hidden), limits.PARTS, "layers")
    widths = math.prod(input_shape), *hidden, num_outputs
    require_room("model.hidden" if hidden else "model", widths)
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    for number, (inputs, outputs) in enumerate(pairwise(widths), start=1):
        layers[f"fc{number}"] = nn.Linear(inputs, outputs)
        if number <= len(hidden):
            layers[f"relu{number}"] = nn.ReLU()
    return nn.Sequential(layers)


def require_room(key: str, widths: Sequence[int]) -> None:
    """For fully connected layers. A run holds them in float32, and copies them at least once."""
    weights = sum(inputs * outputs for inputs, outputs in pairwise(widths))
    cure = "Use narrower layers, smaller inputs or fewer classes."
    limits.check_memory(key, 8 * weights, f"{weights:,} weights", cure)


def require_count(key: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise InputError(f"model.{key} is {value!r}. Give a positive whole number.")


def require_tensor(name: str, input_shape: object) -> None:
    if isinstance(input_shape, Mapping):
        raise InputError(
            f"model.name {name!r} takes one tensor, but the inputs are a dict with the keys "
            f'{list(input_shape)}. Name a model of your own, as "file.py:function".'
        )
