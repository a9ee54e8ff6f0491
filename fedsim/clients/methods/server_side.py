"""A method's part at the server."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from fedsim.clients.methods.method import Method, require_shapes
from fedsim.errors import InputError, RunError
from fedsim.learning.state import ModelState, Weights
from fedsim.user_code import describe_located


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
        kept = initial_state(self.method.server_state, model, state.parameters.device)
        return replace(state, method=kept)

    def next_state(self, state: Weights, report: Weights, examples: int) -> Weights:
        """`report` is the mean over clients that hold `examples`."""
        try:
            new = self.method.aggregate(dict(state), dict(report), examples / self.examples)
            require_shapes("what it returns", new, state)
        except Exception as error:
            name = type(self.method).__name__
            raise RunError(f"{name}.aggregate failed: {describe_located(error)}") from error
        return {name: tensor.detach() for name, tensor in new.items()}
