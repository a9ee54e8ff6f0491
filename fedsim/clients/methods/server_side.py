"""A method's state at the server. It travels among the buffers, which no strategy touches."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

from fedsim.clients.methods.method import Method, require_shapes
from fedsim.errors import InputError, RunError
from fedsim.learning.state import Buffers, ModelState, Weights
from fedsim.user_code import describe_located

_PREFIX = "method/"


def as_buffers(state: Weights) -> Buffers:
    return {_PREFIX + name: tensor.detach() for name, tensor in state.items()}


def server_state_in(buffers: Buffers) -> Weights:
    return {n.removeprefix(_PREFIX): t for n, t in buffers.items() if n.startswith(_PREFIX)}


def initial_state(
    make: Callable[[nn.Module], Weights], model: nn.Module, device: torch.device
) -> Weights:
    """`make` is a method's `server_state` or `client_state`."""
    try:
        return {name: tensor.detach().to(device, copy=True) for name, tensor in make(model).items()}
    except Exception as error:
        raise InputError(
            f"client.method: {make.__name__} must give a dict of tensors, and that raised "
            f"{describe_located(error)}"
        ) from error


@dataclass(frozen=True)
class ServerSide:
    method: Method = field(default_factory=Method)
    examples: int = 1  # that all clients hold together

    def first_state(self, model: nn.Module) -> ModelState:
        state = ModelState.of(model)
        kept = as_buffers(initial_state(self.method.server_state, model, state.parameters.device))
        return ModelState(state.parameters, state.buffers | kept)

    def next_buffers(self, before: Buffers, mean: Buffers, examples: int) -> Buffers:
        """`mean` is over clients that hold `examples`."""
        state, report = server_state_in(before), server_state_in(mean)
        try:
            new = self.method.aggregate(dict(state), report, examples / self.examples)
            require_shapes("what it returns", new, state)
        except Exception as error:
            name = type(self.method).__name__
            raise RunError(f"{name}.aggregate failed: {describe_located(error)}") from error
        return mean | as_buffers(new)
