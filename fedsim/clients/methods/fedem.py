"""FedEM (Marfoq et al., arXiv 2108.10252): each client's data is its own mix of shared sources."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedsim.clients.methods.method import ClientView, Method, Steps, Training
from fedsim.clients.methods.options import Components, check_options
from fedsim.inputs import Inputs, cloned
from fedsim.learning.state import Weights


class Mixture(nn.Module):
    """The log of the components' mixed class probabilities."""

    mixture_weights: Tensor

    def __init__(self, components: Sequence[nn.Module]) -> None:
        super().__init__()
        self.components = nn.ModuleList(components)
        like = next(p for p in self.parameters() if p.requires_grad)
        self.register_buffer("mixture_weights", like.new_ones(len(components)) / len(components))

    def forward(self, x: Inputs) -> Tensor:
        each = torch.stack([model(cloned(x)).log_softmax(-1) for model in self.components], dim=-1)
        return (each + self.mixture_weights.log()).logsumexp(dim=-1)


@dataclass(frozen=True)
class FedEM(Method):
    components: Components = 3

    def __post_init__(self) -> None:
        check_options(self)

    def server_model(self, make_model: Callable[[], nn.Module]) -> nn.Module:
        return Mixture([make_model() for _ in range(self.components)])

    def fit(self, client: ClientView) -> Steps:
        q = self._expectation(client)
        client.state["mixture_weights"] = q.mean(dim=1)

        sent = dict(client.received)
        for m in range(self.components):
            start = _component(client.received, m)
            trained = yield Training(start, sample_weights=q[m], same_shuffle=True)
            sent |= {f"components.{m}.{name}": value for name, value in trained.items()}
        return sent

    def personalize(self, client: ClientView) -> Weights:
        """One more E-step, which is also how the paper serves a client that never trained."""
        return client.received | {"mixture_weights": self._expectation(client).mean(dim=1)}

    def _expectation(self, client: ClientView) -> Tensor:
        """`[components, rows]`: the probability that each row came from each component."""
        pi = (client.received | client.state)["mixture_weights"]
        losses = [client.losses(_component(client.received, m)) for m in range(self.components)]
        return (pi.log()[:, None] - torch.stack(losses)).softmax(dim=0)


def _component(weights: Weights, m: int) -> Weights:
    prefix = f"components.{m}."
    return {n.removeprefix(prefix): value for n, value in weights.items() if n.startswith(prefix)}
