"""A client method's own step at the server, in front of any strategy that takes the mean."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from fedsim.clients.methods.method import Method, ServerView, require_shapes
from fedsim.device_errors import raise_device_error
from fedsim.errors import RunError
from fedsim.learning.flat import flatten
from fedsim.learning.reported import numbers
from fedsim.learning.state import ModelState, Weights, moved, trainable
from fedsim.rounds.records import Assignment, EachClient, Reply
from fedsim.rounds.samplers import Cohort
from fedsim.rounds.server import ServerStrategy
from fedsim.user_code import describe_located


@dataclass
class KeptTensors:
    tensors: Weights = field(default_factory=dict)

    def state_dict(self) -> dict[str, Any]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.tensors.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tensors = dict(state)


class ServerUpdate:
    needs_only_mean = True

    def __init__(
        self, strategy: ServerStrategy, method: Method, model: nn.Module, examples: int
    ) -> None:
        """`examples` is the weight of all clients together. Only `model`'s layout is read."""
        self.name, self.optimizer, self.kept = strategy.name, strategy.optimizer, KeptTensors()
        self.metrics: dict[str, float] = {}
        self._strategy, self._method = strategy, method
        self._model, self._examples = model, examples

    def assign(self, round: int, start: ModelState, cohort: Cohort) -> list[Assignment]:
        self.metrics = {}
        return self._strategy.assign(round, start, cohort)

    def step(
        self, round: int, start: ModelState, mean: Reply, each: EachClient | None
    ) -> Tensor | None:
        names = trainable(self._model)
        sent, ends = (
            {n: w[n] for n in names} for w in (s.named(self._model) for s in (start, mean.state))
        )
        report, state = dict(mean.state.method), moved(self.kept.tensors, start.parameters.device)
        view = ServerView(round, sent, ends, report, mean.examples / self._examples, state)
        try:
            new = self._method.server_update(view)
            require_shapes("what it returns", new, names)
            if not all(type(n) is str and isinstance(t, Tensor) for n, t in view.state.items()):
                raise TypeError("server.state may hold only named tensors")
        except Exception as error:
            raise_device_error(error)
            name = type(self._method).__name__
            raise RunError(f"{name}.server_update failed: {describe_located(error)}") from error
        self.kept.tensors = {name: tensor.detach() for name, tensor in view.state.items()}
        parameters = flatten(new[name] for name in names).to(start.parameters)
        mean = replace(mean, state=replace(mean.state, parameters=parameters))
        stepped = self._strategy.step(round, start, mean, each)
        self.metrics = numbers(view.metrics) | self._strategy.metrics
        return stepped

    def note_edit(self, parameters: Tensor) -> None:
        self._strategy.note_edit(parameters)

    def state_dict(self) -> dict[str, Any]:
        return self._strategy.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._strategy.load_state_dict(state)
