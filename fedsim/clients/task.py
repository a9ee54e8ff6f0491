"""What clients are asked to do in a round, and the batches that follow from it in either engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import cycle, islice
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedsim.clients.callbacks import ClientCallbacks
from fedsim.data.federation import Indices
from fedsim.learning.optimizers import OptimizerConfig, scaled
from fedsim.learning.state import ModelState, Weights
from fedsim.randomness import stream
from fedsim.tensors import row_index


@dataclass(frozen=True)
class Recipe:
    """How a client trains: for `steps` batches if that is set, else for `epochs`.

    The optimiser starts afresh in every round. Before it sees a gradient, that is clipped by each
    of `clippings`, and then gets the proximal term, the decay and any correction.
    """

    optimizer: OptimizerConfig
    batch_size: int
    epochs: int = 1
    steps: int | None = None
    proximal_mu: float = 0.0  # adds mu/2 times the squared distance from the client's start
    clippings: tuple[tuple[float, float], ...] = ()  # the largest norm, and its type
    rate_schedule: Callable[[int], float] | None = None  # a factor for each round
    callbacks: ClientCallbacks | None = None  # only the loop engine calls them
    # The rest is for client methods.
    training: int = 0  # how many came before it in the client's round
    decay: float = 0.0  # adds decay/2 times the squared distance from zero
    frozen: frozenset[str] = frozenset()  # parameters that take no step
    same_batch: bool = False  # whether every step takes the first batch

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
class PerClient:
    """Named tensors that differ between clients."""

    places: Mapping[int, int] = field(default_factory=dict)  # each client's, in the stacks
    stacks: Weights = field(default_factory=dict)  # each [clients, ...]

    def of(self, client: int) -> Weights:
        return {name: stack[self.places[client]] for name, stack in self.stacks.items()}

    def among(self, clients: Sequence[int]) -> Weights:
        """Stacks of theirs alone, in their order. They may be views."""
        if not self.stacks:
            return {}
        places = [self.places[client] for client in clients]
        index = row_index(places, next(iter(self.stacks.values())).device)
        return {name: stack[index] for name, stack in self.stacks.items()}


@dataclass(frozen=True)
class StackedLoss:
    """A method's `ExtraLoss`, for the clients of a task."""

    function: Callable[[Any], Tensor]
    layer: str
    models: list[tuple[Weights, PerClient]]  # what the clients share of each, and what they do not
    constants: PerClient


@dataclass(frozen=True)
class Task:
    seed: int
    round: int
    start: ModelState
    recipe: Recipe
    own: PerClient = field(default_factory=PerClient)  # values that replace the start's
    corrections: PerClient = field(default_factory=PerClient)  # added to each gradient
    weights: Tensor | None = None  # sample weights, in place of the data's
    extra_loss: StackedLoss | None = None


@dataclass(frozen=True)
class Schedule:
    rows: Indices  # batch after batch
    batch_sizes: tuple[int, ...]


def draw_schedule(task: Task, client: int, rows: Indices, fold_single: bool) -> Schedule:
    """Shuffle the client's rows anew for each epoch."""
    sizes = batch_sizes(len(rows), task.recipe, fold_single)
    total = sum(sizes)
    generator = stream(task.seed, "batches", task.round, client)
    if task.recipe.same_batch:
        return Schedule(np.tile(generator.permutation(rows)[: sizes[0]], len(sizes)), sizes)
    epochs = [generator.permutation(rows) for _ in range(0, total, len(rows))]
    return Schedule(np.concatenate(epochs)[:total], sizes)


def batch_sizes(examples: int, recipe: Recipe, fold_single: bool) -> tuple[int, ...]:
    """With `fold_single`, an epoch's last batch of one row joins the batch before it."""
    sizes = _batch_sizes(examples, recipe.batch_size, recipe.epochs, recipe.steps, fold_single)
    return sizes[:1] * len(sizes) if recipe.same_batch else sizes


@lru_cache(maxsize=4096)
def _batch_sizes(
    examples: int, batch_size: int, epochs: int, steps: int | None, fold_single: bool
) -> tuple[int, ...]:
    full, rest = divmod(examples, batch_size)
    epoch = [batch_size] * full
    if rest == 1 and full and fold_single:
        epoch[-1] += 1
    elif rest:
        epoch.append(rest)
    return tuple(islice(cycle(epoch), steps or epochs * len(epoch)))


def needs_two_rows(model: nn.Module) -> bool:
    """Batch normalisation cannot take the statistics of one row."""
    return any(isinstance(module, _BatchNorm) for module in model.modules())
