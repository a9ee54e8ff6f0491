"""What the parts of a round hand each other, beside the engines' `Updates`."""

from dataclasses import dataclass, field, replace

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


@dataclass(frozen=True)
class Aggregate:
    mean: Reply | None  # none if no update can be used
    replies: list[Reply]  # what a strategy is shown: each client's, or just the mean
    failures: dict[int, str]  # the reason for each client


@dataclass(frozen=True)
class Outcome:
    """A round, for the record."""

    clients: list[int] = field(default_factory=list)  # whose updates were used
    examples: int = 0
    train_loss: float | None = None
    failed: int = 0
    moved: bool = False  # whether there is a new model
    setback: str | None = None  # why not, though clients tried
    diverging: bool = False
    hidden_failures: dict[int, str] | None = None  # where noise moves the model whoever fails
