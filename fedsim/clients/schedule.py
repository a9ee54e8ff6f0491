"""Which rows a client trains on at each step. Both engines follow the same schedule."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle, islice

import numpy as np
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedsim.clients.task import Recipe, Task
from fedsim.data.federation import Indices
from fedsim.randomness import stream


@dataclass(frozen=True)
class Schedule:
    client: int
    rows: Indices  # batch after batch
    batch_sizes: tuple[int, ...]


def draw_schedule(task: Task, client: int, rows: Indices, fold_single: bool) -> Schedule:
    """Shuffle the client's rows anew for each epoch."""
    sizes = batch_sizes(len(rows), task.recipe, fold_single)
    total = sum(sizes)
    generator = stream(task.seed, "batches", task.round, client)
    epochs = [generator.permutation(rows) for _ in range(0, total, len(rows))]
    return Schedule(client, np.concatenate(epochs)[:total], sizes)


def batch_sizes(examples: int, recipe: Recipe, fold_single: bool) -> tuple[int, ...]:
    """With `fold_single`, an epoch's last batch of one row joins the batch before it."""
    return _batch_sizes(examples, recipe.batch_size, recipe.epochs, recipe.steps, fold_single)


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
