"""What the parts of a round hand each other, beside the engines' `Updates`."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from fedsim.learning.state import ModelState


@dataclass(frozen=True)
class Assignment:
    """What the strategy asks of some clients. Most ask the same of the whole cohort."""

    round: int
    clients: list[int]
    start: ModelState
    lr: float | None = None  # in place of the recipe's
    proximal_mu: float = 0.0

    def among(self, clients: set[int]) -> "Assignment":
        return replace(self, clients=[client for client in self.clients if client in clients])


@dataclass(frozen=True)
class Reply:
    clients: list[int]  # several, if this is their weighted mean
    state: ModelState
    examples: int
    loss: float | None  # none under privacy, which does not cover it
    metrics: dict[str, float] = field(default_factory=dict)  # a method's, likewise


@dataclass
class EachClient:
    """Every client's own result, in the order in which they came."""

    clients: list[int]
    ends: Tensor  # [clients, parameters]
    examples: list[int]
    losses: list[float | None]

    def take_replies(self) -> list[Reply]:
        """On the host, and in the clients' order. Their memory goes when they do."""
        ends, self.ends = self.ends.cpu().unbind(), self.ends.new_empty(0)
        each = zip(self.clients, ends, self.examples, self.losses, strict=True)
        replies = [
            Reply([c], ModelState(end, {}), examples, loss) for c, end, examples, loss in each
        ]
        return sorted(replies, key=lambda reply: reply.clients)


@dataclass(frozen=True)
class Aggregate:
    mean: Reply | None  # none if no update can be used
    failures: dict[int, str]  # the reason for each client
    each: EachClient | None = None  # if the strategy needs more than the mean, and may have it


@dataclass(frozen=True)
class Outcome:
    """A round, for the record."""

    clients: list[int] = field(default_factory=list)  # whose updates were used
    examples: int = 0
    train_loss: float | None = None
    failures: dict[int, str] = field(default_factory=dict)  # the reason for each client
    dropped: int = 0
    moved: bool = False  # whether there is a new model
    setback: str | None = None  # why not, though clients tried
    diverging: bool = False
    hidden_failures: dict[int, str] | None = None  # where noise moves the model whoever fails
    clipped_share: float | None = None
    signal_to_noise: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # a method's

    @property
    def failed(self) -> int:
        return len(self.failures)
