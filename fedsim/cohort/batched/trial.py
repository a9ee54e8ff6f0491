"""A short trial of both engines on the user's model, before the batched one is trusted with it.

A model's layers do not tell what its `forward` does, so we try it: four tiny clients, two steps,
in float64 where the model allows.
"""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.cohort.batched.engine import BatchedEngine
from fedsim.cohort.batched.private import PrivateBatchedEngine
from fedsim.cohort.engine import Engine, Failure
from fedsim.cohort.loop import LoopEngine
from fedsim.cohort.task import Recipe, Task
from fedsim.data.examples import Resident
from fedsim.data.federation import ClientData
from fedsim.inputs import floats_as
from fedsim.lanes.probing import draws_random_numbers, probe_copy, without_dropout
from fedsim.learning.flat import flatten
from fedsim.learning.optimizers.configs import SGDConfig
from fedsim.learning.state import ModelState, trainable
from fedsim.privacy.one_pass import Microbatches

_SIZES = (8, 8, 7, 6)  # two that share a chunk in any case, and two that need padding
_RECIPE = Recipe(SGDConfig(lr=0.01), batch_size=4)


class CannotBatch(Exception):
    """The message says why."""


def verified(engine: BatchedEngine) -> BatchedEngine:
    """`engine`, told whether it may pad. Raises CannotBatch if it cannot equal the loop."""
    with without_dropout():
        try:
            may_pad = _may_pad(engine, torch.float64, tolerance=1e-7)
        except (CannotBatch, RuntimeError, TypeError):  # the model or device insists on its type
            dtype = next(iter(trainable(engine.model).values())).dtype
            may_pad = _may_pad(engine, dtype, tolerance=5e-3)
    return replace(engine, may_pad=may_pad)


def try_clipping(engine: PrivateBatchedEngine) -> None:
    """Raises whatever keeps the model from running with a lane for each example."""
    parameters = trainable(engine.model)
    dtype, device = next(iter(parameters.values())).dtype, engine.data.device
    x, y = _few_rows(engine.data, dtype).batch(
        torch.arange(4, device=device).view(2, 2, 1), (0, 0, 0)
    )
    values = {name: p.expand(2, *p.shape) for name, p in parameters.items()}
    engine.one_pass().clip(values, Microbatches(x, y, y.new_ones(2, 2, 1, dtype=dtype)), clip=1.0)


def _may_pad(engine: BatchedEngine, dtype: torch.dtype, tolerance: float) -> bool:
    model, data = probe_copy(engine.model, dtype), _few_rows(engine.data, dtype)
    criterion = engine.criterion
    if isinstance(criterion, nn.Module):
        criterion = copy.deepcopy(criterion).to(dtype)
    task = Task(seed=0, round=0, start=ModelState.of(model), recipe=_RECIPE)
    expected = _outcome(LoopEngine(model, criterion, data), task)
    # Random results cannot be compared. Only padding could skew them, so go without.
    is_random = draws_random_numbers(model, data.sample(4)[0])
    for may_pad in (False,) if is_random else (True, False):
        trial = replace(engine, model=model, criterion=criterion, data=data, may_pad=may_pad)
        pairs = zip(_outcome(trial, task), expected, strict=True)
        if is_random or all((a - b).norm() <= tolerance * b.norm() for a, b in pairs):
            return may_pad
    raise CannotBatch("in a trial, its result differed from the loop's")


def _few_rows(data: ClientData, dtype: torch.dtype) -> ClientData:
    count = sum(_SIZES)
    x, y = data.read(data.rows[np.linspace(0, len(data.rows) - 1, count).astype(int)])
    examples = Resident(floats_as(dtype, x), y.to(dtype) if y.is_floating_point() else y)
    return ClientData(examples, np.arange(count), np.cumsum([0, *_SIZES]))


def _outcome(engine: Engine, task: Task) -> list[Tensor]:
    """Each client's update and buffers."""
    outcome = {}
    for updates in engine.train(task, range(len(_SIZES))):
        if isinstance(updates, Failure):
            raise CannotBatch(f"in a trial, it raised {updates.reason}")
        for index, client in enumerate(updates.clients):
            update = updates.of(index)
            buffers = flatten(stack[index].to(update) for stack in updates.buffers.values())
            outcome[client] = [update, buffers.nan_to_num(0, 0, 0)]
    return [part for client in sorted(outcome) for part in outcome[client]]
