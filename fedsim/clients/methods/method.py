"""What a client method is written against.

A method is written for one client. Where it wants training done, it yields a request, and gets the
trained weights back. So the requests of a whole cohort can go to either engine together. The same
method can be written for many clients at once, which spares a large cohort the calls for each.
"""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.errors import InputError, suggestion
from fedsim.learning.callbacks.hooks import count
from fedsim.learning.optimizers import OptimizerConfig
from fedsim.learning.state import ModelState, Weights, trainable
from fedsim.tensors import sent
from fedsim.user_code import describe_located


@dataclass(frozen=True)
class ExtraLoss:
    """`function(batch)` is added to the loss. It gives a value for each of one client's rows.

    `batch` has `prediction`, `y`, `features`, `others` and `constants`.
    """

    function: Callable[[Any], Tensor]
    _: KW_ONLY
    layer: str | None = None  # whose input the features are; by default, the last that trains
    models: Sequence[Weights] = ()  # frozen; `others` has the features under each
    constants: Weights = field(default_factory=dict)  # the client's; for a cohort, stacked


@dataclass(frozen=True)
class Training:
    """A request to train the experiment's model on the client's rows, from `start`.

    Yield it to get the trained weights. Return it to send its change as the update, which spares
    writing the weights out.
    """

    start: Weights
    _: KW_ONLY
    sample_weights: Tensor | None = None  # one for each row; they multiply the data's own
    correction: Weights | None = None  # added to these parameters' gradients at every step
    epochs: int | None = None  # in place of the experiment's length
    lr: float | None = None  # in place of the round's rate
    steps: int | None = None  # in place of `epochs`
    same_batch: bool = False  # whether every step takes the first batch
    same_shuffle: bool = False  # whether it takes the batches of the training before it
    frozen: Collection[str] = ()  # the weights, or the layers, that stay as they start
    pull: float = 0.0  # adds pull/2 times the squared distance from `centre`
    centre: Weights | None = None  # by default, `start`
    extra_loss: ExtraLoss | None = None
    scale: float | Sequence[float] = 1.0  # multiplies the parameters' change; or each client's


Steps = Generator[Training, Weights, Weights | Training]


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
    features: Callable[..., tuple[Tensor, Tensor]]  # (weights, layer=None): its rows', and labels
    report: Weights = field(default_factory=dict)  # for `aggregate`, shaped as `server_state` is
    metrics: dict[str, Any] = field(default_factory=dict)  # numbers for the run's record


@dataclass
class CohortView:
    """Several clients in one round. A tensor that differs between them has a leading axis more."""

    ids: list[int]
    round: int
    examples: list[int]
    steps: list[int]
    optimizers: dict[str, Any]
    initial: Weights
    received: Weights
    server_state: Weights
    state: Weights  # stacked; a client's begins as `Method.client_state`
    report: Weights = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)

    def each(self, numbers: Sequence[float], like: Tensor) -> Tensor:
        """A number for each client, shaped to multiply a stack of tensors such as `like`."""
        return sent(numbers, like.device, like.dtype).view(-1, *[1] * like.ndim)


@dataclass
class ServerView:
    """The server, once a round's updates are in. Its weights are the trainable parameters."""

    round: int
    sent: Weights  # the model that the clients received
    mean: Weights  # of the clients' models
    report: Weights  # the mean of their reports
    share: float  # of all examples, that those clients hold; of all clients, if they weigh alike
    state: Weights  # kept until the next round, and never sent; empty in the first
    metrics: dict[str, Any] = field(default_factory=dict)


class Method:
    """Plain federated training. Override what differs, and keep nothing about clients on `self`."""

    def server_model(self, make_model: Callable[[], nn.Module]) -> nn.Module:
        """The model that is aggregated, scored and saved."""
        return make_model()

    def server_state(self, model: nn.Module) -> Weights:
        """What the server keeps and sends beside its model, at the start."""
        return {}

    def fit(self, client: ClientView) -> Steps | Training:
        """Return the weights to send."""
        if type(self).fit_cohort is not Method.fit_cohort:
            raise TypeError("Method.fit would pass by this class's fit_cohort. Override that")
        return (yield Training(client.received))

    def client_state(self, model: nn.Module) -> Weights:
        """What each client keeps for `fit_cohort`, at the start."""
        return {}

    def fit_cohort(self, cohort: CohortView) -> Steps | Training:
        """`fit` for many clients at once. It is used unless `fit` is overridden."""
        return (yield Training(cohort.received))

    def aggregate(self, server_state: Weights, report: Weights, share: float) -> Weights:
        """The next server state. `report` is the mean by examples, over `share` of all examples."""
        return server_state

    def server_update(self, server: ServerView) -> Weights:
        """What the strategy takes for the clients' mean. FedAvg makes it the next model."""
        return server.mean

    def total_steps(self, steps: int, epoch: int) -> int:
        """Of all a client's trainings in a round, given those of a default one and of an epoch.

        Sample-level privacy charges so many beforehand, and allows no more.
        """
        return steps

    def personalize(self, client: ClientView) -> Steps | Weights:
        """Return the weights that score this client's held-out rows."""
        return client.received


def weights_of(model: nn.Module) -> Weights:
    """A copy of its trainable parameters and its buffers, by name."""
    return ModelState.of(model).named(model)


def layer_of(model: nn.Module, name: str | None) -> str:
    """That name, if the model has it. For none, that of the last layer that trains."""
    if name is None:
        return list(trainable(model))[-1].rpartition(".")[0]
    if name not in (known := dict(model.named_modules(remove_duplicate=False))):
        hint = suggestion(str(name), filter(None, known)).rstrip(".")
        raise InputError(f"the model has no layer {name!r}. {hint}")
    return name


def checked_total_steps(method: Method, steps: int, epoch: int) -> int:
    try:
        return count("its result", method.total_steps(steps, epoch))
    except Exception as error:
        cause = error if isinstance(error, InputError) else describe_located(error)
        raise InputError(f"client.method: total_steps: {cause}") from error


def updates_server(method: Method) -> bool:
    return type(method).server_update is not Method.server_update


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
