"""A method's state at the server. It travels among the buffers, which no strategy touches."""

from dataclasses import dataclass, field

from torch import nn

from fedsim.cohort.methods.method import Method
from fedsim.learning.state import Buffers, ModelState, Weights

_PREFIX = "method/"


def as_buffers(state: Weights) -> Buffers:
    return {_PREFIX + name: tensor.detach() for name, tensor in state.items()}


def server_state_in(buffers: Buffers) -> Weights:
    return {n.removeprefix(_PREFIX): t for n, t in buffers.items() if n.startswith(_PREFIX)}


@dataclass(frozen=True)
class ServerSide:
    method: Method = field(default_factory=Method)
    examples: int = 1  # that all clients hold together

    def first_state(self, model: nn.Module) -> ModelState:
        state = ModelState.of(model)
        kept = as_buffers(self.method.server_state(model))
        return ModelState(state.parameters, state.buffers | kept)

    def next_buffers(self, before: Buffers, mean: Buffers, examples: int) -> Buffers:
        """`mean` is over clients that hold `examples`."""
        states = server_state_in(before), server_state_in(mean)
        return mean | as_buffers(self.method.aggregate(*states, examples / self.examples))
