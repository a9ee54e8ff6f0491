"""SCAFFOLD (Karimireddy et al., arXiv 1910.06378), with option II for the control variates."""

import torch
from torch import nn

from fedsim.clients.methods.method import CohortView, Method, Steps, Training
from fedsim.learning.state import Weights, trainable


class Scaffold(Method):
    """`c_i` estimates a client's gradient and `c` everyone's. Their difference cancels drift."""

    def server_state(self, model: nn.Module) -> Weights:
        return {name: torch.zeros_like(p) for name, p in trainable(model).items()}

    client_state = server_state

    def fit_cohort(self, cohort: CohortView) -> Steps:
        x, c, c_i = cohort.received, cohort.server_state, dict(cohort.state)

        y = yield Training(x, correction={name: c[name] - c_i[name] for name in c})

        for name, sgd in cohort.optimizers.items():
            # The paper's K times eta, with momentum.
            reaches = {steps: sgd.lr * sgd.effective_steps(steps) for steps in set(cohort.steps)}
            reach = cohort.each([reaches[steps] for steps in cohort.steps], c[name])
            change = (x[name] - y[name]) / reach - c[name] if sgd.lr else torch.zeros_like(c[name])
            cohort.state[name], cohort.report[name] = c_i[name] + change, change
        return y

    def aggregate(self, server_state: Weights, report: Weights, share: float) -> Weights:
        return {name: c + share * report[name] for name, c in server_state.items()}
