"""Ditto (Li et al., arXiv 2012.04221): FedAvg, and beside it a personal model that is held near."""

from dataclasses import dataclass

from torch import nn

from fedsim.clients.methods.method import (
    ClientView,
    CohortView,
    Method,
    Steps,
    Training,
    Weights,
    weights_of,
)
from fedsim.clients.methods.options import Count, NonNegative, Positive, check_options


@dataclass(frozen=True)
class Ditto(Method):
    pull: NonNegative = 0.1  # the paper's lambda
    epochs: Count | None = None  # of the personal model; by default, as the global one
    lr: Positive | None = None  # likewise

    def __post_init__(self) -> None:
        check_options(self)

    def client_state(self, model: nn.Module) -> Weights:
        return weights_of(model)

    def fit_cohort(self, cohort: CohortView) -> Steps:
        w, v = cohort.received, cohort.state
        trained = yield Training(w)
        cohort.state = yield Training(v, pull=self.pull, centre=w, epochs=self.epochs, lr=self.lr)
        return trained

    def personalize(self, client: ClientView) -> Weights:
        return client.state

    def total_steps(self, steps: int, epoch: int) -> int:
        return steps + (self.epochs * epoch if self.epochs else steps)
