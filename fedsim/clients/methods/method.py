"""What a client method is written against.

A method is written for one client. Where it wants training done, it yields a request, and gets the
trained weights back. So the requests of a whole cohort can go to either engine together. The same
method can be written for many clients at once, which spares a large cohort the calls for each.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.learning.optimizers import OptimizerConfig
from fedsim.learning.state import Weights
from fedsim.tensors import sent


@dataclass(frozen=True)
class Training:
    """A request to train the experiment's model on the client's rows, from `start`."""

    start: Weights
    _: KW_ONLY
    sample_weights: Tensor | None = None  # one for each row; they multiply the data's own
    correction: Weights | None = None  # added to these parameters' gradients at every step
    epochs: int | None = None  # in place of the experiment's length
    lr: float | None = None  # in place of the round's rate


Steps = Generator[Training, Weights, Weights]


@dataclass
class ClientView:
    """One client in one round. Other clients share these tensors, so change only `state`'s."""

    id: int
    round: int
    examples: int
    steps: int  # that a Training takes by default
    optimizers: dict[str, OptimizerConfig]  # this round's, for each trainable parameter
    initial: Weights  # the server's model before the first round
    received: Weights  # the server's model now
    server_state: Weights
    state: Weights  # kept until this client's next round; empty in its first
    losses: Callable[[Weights], Tensor]  # of each of its rows, under those weights
    report: Weights = field(default_factory=dict)  # for `aggregate`, shaped as `server_state` is


@dataclass
class CohortView:
    """Several clients in one round. A tensor that differs between them has a leading axis more."""

    ids: list[int]
    round: int
    examples: list[int]
    steps: list[int]
    optimizers: dict[str, OptimizerConfig]
    initial: Weights
    received: Weights
    server_state: Weights
    state: Weights  # stacked; a client's begins as `Method.client_state`
    report: Weights = field(default_factory=dict)

    def each(self, numbers: Sequence[float], like: Tensor) -> Tensor:
        """A number for each client, shaped to multiply a stack of tensors such as `like`."""
        return sent(numbers, like.device, like.dtype).view(-1, *[1] * like.ndim)


class Method:
    """Plain federated training. Override what differs, and keep nothing about clients on `self`."""

    def server_model(self, make_model: Callable[[], nn.Module]) -> nn.Module:
        """The model that is aggregated, scored and saved."""
        return make_model()

    def server_state(self, model: nn.Module) -> Weights:
        """What the server keeps and sends beside its model, at the start."""
        return {}

    def fit(self, client: ClientView) -> Steps:
        """Return the weights to send."""
        if type(self).fit_cohort is not Method.fit_cohort:
            raise TypeError("Method.fit would pass by this class's fit_cohort. Override that")
        return (yield Training(client.received))

    def client_state(self, model: nn.Module) -> Weights:
        """What each client keeps for `fit_cohort`, at the start."""
        return {}

    def fit_cohort(self, cohort: CohortView) -> Steps:
        """`fit` for many clients at once. It is used unless `fit` is overridden."""
        return (yield Training(cohort.received))

    def aggregate(self, server_state: Weights, report: Weights, share: float) -> Weights:
        """The next server state. `report` is the mean by examples, over `share` of all examples."""
        return server_state

    def personalize(self, client: ClientView) -> Steps | Weights:
        """Return the weights that score this client's held-out rows."""
        return client.received


def is_personal(method: Method) -> bool:
    return type(method).personalize is not Method.personalize


def fits_cohorts(method: Method) -> bool:
    return getattr(method.fit, "__func__", None) is Method.fit


def require_shapes(what: str, given: Any, like: Mapping[str, Tensor], clients: int = 0) -> None:
    """With `clients`, a tensor may be a stack of so many."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} should be a dict of tensors, not a {type(given).__name__}")
    if odd := given.keys() ^ like.keys():
        raise ValueError(f"{what} {'lacks' if min(odd) in like else 'has an unknown'} {min(odd)!r}")
    for name, tensor in like.items():
        shapes = [tuple(tensor.shape), (clients, *tensor.shape)][: 1 + bool(clients)]
        if not torch.is_tensor(given[name]) or given[name].shape not in shapes:
            wanted = " or ".join(map(str, shapes))
            raise ValueError(f"{what}[{name!r}] should be a tensor of shape {wanted}")
