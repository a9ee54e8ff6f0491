"""What clients are asked to do in a round."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from fedsim.clients.callbacks import ClientCallbacks
from fedsim.learning.optimizers.configs import OptimizerConfig, scaled
from fedsim.learning.state import ModelState, Weights


@dataclass(frozen=True)
class Recipe:
    """How a client trains: for `steps` batches if that is set, else for `epochs`.

    The optimiser starts afresh in every round. Before it sees a gradient, that is clipped by each
    of `clippings`, and then gets the proximal term and any correction.
    """

    optimizer: OptimizerConfig
    batch_size: int
    epochs: int = 1
    steps: int | None = None
    proximal_mu: float = 0.0  # adds mu/2 times the squared distance from the client's start
    clippings: tuple[tuple[float, float], ...] = ()  # the largest norm, and its type
    rate_schedule: Callable[[int], float] | None = None  # a factor for each round
    callbacks: ClientCallbacks | None = None  # only the loop engine calls them

    def with_lr(self, lr: float | None) -> "Recipe":
        """The rates of parameter groups move in step."""
        if lr is None:
            return self
        factor = lr / self.optimizer.lr if self.optimizer.lr else 1
        return replace(self, optimizer=replace(scaled(self.optimizer, factor), lr=lr))

    def in_round(self, round: int) -> "Recipe":
        if self.rate_schedule is None:
            return self
        optimizer = scaled(self.optimizer, self.rate_schedule(round))
        return replace(self, optimizer=optimizer, rate_schedule=None)


@dataclass(frozen=True)
class Task:
    seed: int
    round: int
    start: ModelState
    recipe: Recipe
    # By client. Where one of these is used, every client has an entry, with the same names.
    own: Mapping[int, Weights] = field(default_factory=dict)  # values that replace the start's
    corrections: Mapping[int, Weights] = field(default_factory=dict)  # added to each gradient
    weights: Tensor | None = None  # sample weights, in place of the data's
