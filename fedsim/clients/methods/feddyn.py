"""FedDyn (Acar et al., arXiv 2111.04263): clients' own optima come to agree with the global one."""

from dataclasses import dataclass

import torch
from torch import nn

from fedsim.clients.methods.method import CohortView, Method, ServerView, Steps, Training, Weights
from fedsim.clients.methods.options import Positive, check_options


@dataclass(frozen=True)
class FedDyn(Method):
    """A client keeps minus its gradient at its last model. `h` is those gradients' mean."""

    alpha: Positive = 0.01

    def __post_init__(self) -> None:
        check_options(self)

    def client_state(self, model: nn.Module) -> Weights:
        return {n: torch.zeros_like(p) for n, p in model.named_parameters() if p.requires_grad}

    def fit_cohort(self, cohort: CohortView) -> Steps:
        theta = yield Training(cohort.received, correction=cohort.state, pull=self.alpha)
        for name, correction in cohort.state.items():
            correction.add_(theta[name] - cohort.received[name], alpha=self.alpha)
        return theta

    def server_update(self, server: ServerView) -> Weights:
        h = server.state
        for name, x in server.sent.items():
            h[name] = h.get(name, 0) - self.alpha * server.share * (server.mean[name] - x)
        return {name: mean - h[name] / self.alpha for name, mean in server.mean.items()}
