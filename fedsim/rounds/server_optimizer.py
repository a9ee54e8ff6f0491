"""Any optimiser in place of a strategy (Reddi et al., arXiv 2003.00295)."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fedsim.learning.flat import copy_into, flatten
from fedsim.learning.optimizers import OptimizerConfig
from fedsim.learning.state import ModelState, copy_trainable, set_gradients, trainable
from fedsim.rounds.records import Assignment, EachClient, Reply
from fedsim.rounds.samplers import Cohort
from fedsim.rounds.strategy_adapter import assign_to_all
from fedsim.rounds.strategy_state import SavedStrategy


class ServerOptimizer:
    """Steps on the pseudo-gradient: the round's start minus the clients' mean."""

    name = "ServerOptimizer"
    needs_only_mean = True

    def __init__(
        self, config: OptimizerConfig, model: nn.Module, schedule: Callable[[int], float] | None
    ) -> None:
        self._model = copy_trainable(model)
        self.optimizer = config.build(self._model)
        self._rates = [group["lr"] for group in self.optimizer.param_groups]
        self._schedule = schedule
        self.metrics: dict[str, float] = {}

    def assign(self, round: int, start: ModelState, cohort: Cohort) -> list[Assignment]:
        return assign_to_all(round, start, cohort, mu=0.0)

    def step(self, round: int, start: ModelState, mean: Reply, each: EachClient | None) -> Tensor:
        parameters = list(trainable(self._model).values())
        copy_into(parameters, start.parameters)
        set_gradients(self._model, start.parameters - mean.state.parameters)
        if self._schedule:
            for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
                group["lr"] = rate * self._schedule(round)
        self.optimizer.step()
        return flatten(parameters)

    def note_edit(self, parameters: Tensor) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return SavedStrategy.of(self.optimizer).state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        SavedStrategy.from_state_dict(state).restore(self.optimizer)
