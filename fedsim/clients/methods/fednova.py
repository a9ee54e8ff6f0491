"""FedNova (Wang et al., arXiv 2007.07481): a client that takes more steps gets no more say."""

from torch import nn

from fedsim.clients.methods.method import CohortView, Method, ServerView, Training, Weights


class FedNova(Method):
    """Clients divide their updates by their steps. The server multiplies by the mean of those."""

    def server_state(self, model: nn.Module) -> Weights:
        return {"steps": next(p for p in model.parameters() if p.requires_grad).new_zeros(())}

    def fit_cohort(self, cohort: CohortView) -> Training:
        sgd = next(iter(cohort.optimizers.values()))
        with_momentum = {steps: sgd.effective_steps(steps) for steps in set(cohort.steps)}
        a = [with_momentum[steps] for steps in cohort.steps]
        cohort.report["steps"] = cohort.each(a, cohort.server_state["steps"])
        return Training(cohort.received, scale=[1 / each for each in a])

    def server_update(self, server: ServerView) -> Weights:
        tau = server.report["steps"]
        return {name: x + tau * (server.mean[name] - x) for name, x in server.sent.items()}
