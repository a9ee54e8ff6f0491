"""pFedMe (Dinh et al., arXiv 2006.08848): gradient descent on each client's Moreau envelope."""

from collections.abc import Generator
from dataclasses import dataclass

from fedsim.clients.methods.method import ClientView, Method, ServerView, Steps, Training, Weights
from fedsim.clients.methods.options import Count, Positive, check_options


@dataclass(frozen=True)
class PFedMe(Method):
    pull: Positive = 15.0  # the paper's lambda
    inner_steps: Count = 5  # K
    inner_lr: Positive | None = None  # by default, the round's
    beta: Positive = 1.0

    def __post_init__(self) -> None:
        check_options(self)

    def fit(self, client: ClientView) -> Steps:
        w, _ = yield from self.descend(client)
        return w

    def personalize(self, client: ClientView) -> Steps:
        """In the paper every client trains in every round, whether or not it is heard."""
        _, theta = yield from self.descend(client)
        return theta

    def descend(self, client: ClientView) -> Generator[Training, Weights, tuple[Weights, Weights]]:
        w = theta = client.received
        for _ in range(client.steps):
            theta = yield Training(
                theta,
                steps=self.inner_steps,
                same_batch=True,
                lr=self.inner_lr,
                pull=self.pull,
                centre=w,
            )
            rates = client.optimizers.items()
            w = theta | {n: w[n].lerp(theta[n], each.lr * self.pull) for n, each in rates}
        return w, theta

    def server_update(self, server: ServerView) -> Weights:
        return {name: w.lerp(server.mean[name], self.beta) for name, w in server.sent.items()}
