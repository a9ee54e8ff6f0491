"""Any optimiser configuration as a Flower strategy (Reddi et al., arXiv 2003.00295)."""

from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from torch import nn

from fedsim.learning.flat import copy_into, flatten, unflatten
from fedsim.learning.optimizers import OptimizerConfig
from fedsim.learning.state import copy_trainable, trainable
from fedsim.rounds.records import pack_parameters, unpack_parameters


class ServerOptimizer(FedAvg):
    """Steps on the pseudo-gradient: the round's start minus the clients' mean."""

    def __init__(
        self, config: OptimizerConfig, model: nn.Module, schedule: Callable[[int], float] | None
    ) -> None:
        super().__init__(min_train_nodes=1, min_available_nodes=1)
        model = copy_trainable(model)
        self.optimizer = config.build(model)
        self._parameters = list(trainable(model).values())
        self._rates = [group["lr"] for group in self.optimizer.param_groups]
        self._schedule = schedule

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        copy_into(self._parameters, unpack_parameters(arrays, flatten(self._parameters)))
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        mean, metrics = super().aggregate_train(server_round, replies)
        if mean is None:
            return None, metrics
        start = flatten(self._parameters)
        gradient = start - unpack_parameters(mean, start).to(start.device)
        for parameter, piece in zip(
            self._parameters, unflatten(gradient, self._parameters), strict=True
        ):
            parameter.grad = piece
        if self._schedule:
            for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
                group["lr"] = rate * self._schedule(server_round)
        self.optimizer.step()
        return pack_parameters(flatten(self._parameters)), metrics

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)
