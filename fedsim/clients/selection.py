"""Selecting a run's engine. The choice never depends on timing, so runs repeat.

A model's layers do not tell what its `forward` does, so the batched engine is first tried against
the loop: four tiny clients, two steps, in float64 where the model allows. A device has other
kernels for the model's own type, so that is tried too.
"""

import copy
import logging
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.clients.batched.engine import BatchedEngine
from fedsim.clients.batched.private import PrivateBatchedEngine
from fedsim.clients.engine import Engine, Failure
from fedsim.clients.loop import LoopEngine
from fedsim.clients.memory import keep_freed_memory
from fedsim.clients.task import Recipe, Task
from fedsim.data.examples import Resident
from fedsim.data.federation import ClientData
from fedsim.device_errors import raise_device_error
from fedsim.dpsgd.ghost_clipping import Microbatches
from fedsim.dpsgd.steps import Planner
from fedsim.errors import InputError, describe
from fedsim.inputs import floats_as
from fedsim.kernels import float32_products
from fedsim.learning.batches import Criterion
from fedsim.learning.flat import flatten
from fedsim.learning.optimizers import SGDConfig, can_stack
from fedsim.learning.state import ModelState, trainable
from fedsim.randomness import seeded_globals, stream
from fedsim.vmap.inspection import draws_random_numbers, trace, trial_copy, without_dropout

logger = logging.getLogger(__name__)


_SIZES = (8, 8, 7, 6)  # two that share a chunk in any case, and two that need padding


class _TrialSGD(SGDConfig):
    """The first of torch's optimisers to be made imports its compiler, which takes a second."""

    def _optimizer(self, groups: list[dict[str, Any]]) -> Any:
        parameters = [parameter for group in groups for parameter in group["params"]]

        def step() -> None:
            for parameter in (each for each in parameters if each.grad is not None):
                parameter.detach().add_(parameter.grad, alpha=-self.lr)

        def zero_grad(set_to_none: bool = True) -> None:
            for parameter in parameters:
                parameter.grad = None

        return SimpleNamespace(param_groups=groups, step=step, zero_grad=zero_grad)


_RECIPE = Recipe(_TrialSGD(lr=0.01), batch_size=4)


class CannotBatch(Exception):
    """The message says why."""


def choose_engine(
    setting: str,
    model: nn.Module,
    criterion: Criterion,
    data: ClientData,
    recipe: Recipe,
    cohort_size: int,
    chunk_bytes: int,
    privacy: Planner | None = None,
    is_private: bool = False,
) -> Engine:
    """`setting` is auto, batched or loop. The engine takes `model` as its own scratch copy."""
    if data.device.type == "cpu":
        keep_freed_memory()
    if setting == "loop":
        return LoopEngine(model, criterion, data, privacy)
    try:
        if recipe.callbacks:
            names = ", ".join(type(each).__name__ for each in recipe.callbacks.originals)
            raise CannotBatch(f"its callbacks ({names}) run on one client at a time")
        if data.longest and (privacy or is_private):
            raise CannotBatch("under privacy, no text may be padded to the length of another's")
        if data.persons is not None:
            raise CannotBatch("persons differ in their rows, and each is clipped as one")
        if not can_stack(recipe.optimizer):
            raise CannotBatch(f"{recipe.optimizer.name} may not treat each weight by itself")
        with seeded_globals(stream(0, "trial"), data.device):
            engine = _batched(model, criterion, data, chunk_bytes, privacy)
    except CannotBatch as cause:
        reason = f"the batched engine cannot train this model: {cause}"
        if setting == "batched":
            raise InputError(f'engine: {reason}. Use engine = "loop" or "auto".') from cause
    else:
        slower = _why_slower(engine, recipe, cohort_size) if setting == "auto" else None
        if slower is None:
            return engine
        reason = slower
    logger.info("Using the loop engine, because %s.", reason)
    return LoopEngine(model, criterion, data, privacy)


def _batched(
    model: nn.Module,
    criterion: Criterion,
    data: ClientData,
    chunk_bytes: int,
    privacy: Planner | None,
) -> BatchedEngine:
    sample, _ = data.sample(4)
    try:
        found = trace(model.train(), sample)
        engine = verified(BatchedEngine(model, criterion, data, found, False, chunk_bytes))
        if privacy:  # every microbatch runs alone, so padding is always harmless
            engine = PrivateBatchedEngine(
                model, criterion, data, found, True, chunk_bytes, privacy=privacy
            )
            _try_clipping(engine)
        return engine
    except CannotBatch:
        raise
    except Exception as error:
        raise_device_error(error)
        raise CannotBatch(f"in a trial, it raised {describe(error)}") from error


def _why_slower(engine: BatchedEngine, recipe: Recipe, cohort_size: int) -> str | None:
    if isinstance(engine, PrivateBatchedEngine):
        return None  # it runs the loop's own clipping, with less to do around it
    holders = np.flatnonzero(engine.data.sizes)
    cohort = stream(0, "trial").choice(holders, min(cohort_size, len(holders)), replace=False)
    if len(cohort) == 1:
        return "a round has only one client"

    def shares_chunks(engine: BatchedEngine) -> bool:
        return 2 * sum(1 for _ in engine.chunks(recipe, cohort.tolist())) <= len(cohort)

    if shares_chunks(engine):
        return None
    if not engine.may_pad and shares_chunks(replace(engine, may_pad=True)):
        return "this model's batches cannot be padded, and too few clients are alike in size"
    return "too few clients of this size fit in a chunk to gain from batching"


def verified(engine: BatchedEngine) -> BatchedEngine:
    """`engine`, told whether it may pad. Raises CannotBatch if it cannot equal the loop."""
    own = next(iter(trainable(engine.model).values())).dtype
    with without_dropout(), float32_products():
        try:
            may_pad = _may_pad(engine, torch.float64, tolerance=1e-7)
        except (CannotBatch, RuntimeError, TypeError):  # the model or device insists on its type
            if engine.trace.is_half:  # too coarse to tell whether padding changes anything
                _try_own_type(engine := replace(engine, may_pad=False), own)
                return engine
            return replace(engine, may_pad=_may_pad(engine, own, tolerance=5e-3))
        if own != torch.float64:
            _try_own_type(replace(engine, may_pad=may_pad), own)
    return replace(engine, may_pad=may_pad)


def _try_clipping(engine: PrivateBatchedEngine) -> None:
    """Raises whatever keeps the model from running under ghost clipping."""
    parameters = trainable(engine.model)
    dtype, device = next(iter(parameters.values())).dtype, engine.data.device
    x, y = _few_rows(engine.data, dtype).batch(
        torch.arange(4, device=device).view(2, 2, 1), (0, 0, 0)
    )
    values = {name: p.expand(2, *p.shape) for name, p in parameters.items()}
    batch = Microbatches(x, y, y.new_ones(2, 2, 1, dtype=dtype), np.ones((2, 2), np.int64))
    engine.ghost_clipping().clip(values, batch, clip=1.0)


def _may_pad(engine: BatchedEngine, dtype: torch.dtype, tolerance: float) -> bool:
    trial, task, expected = _small(engine, dtype, _RECIPE)
    if expected is None:  # random results cannot be compared. Padding could skew them.
        _try_isolation(replace(trial, may_pad=False), task, tolerance)
        return False
    for may_pad in (True, False):
        if _agree(_outcome(replace(trial, may_pad=may_pad), task), expected, tolerance):
            return may_pad
    raise CannotBatch("in a trial, its result differed from the loop's")


def _try_isolation(engine: BatchedEngine, task: Task, tolerance: float) -> None:
    """With other rows at the first client, the rest must end as they did."""
    rows = engine.data.rows.copy()
    rows[: _SIZES[0]] = rows[-_SIZES[0] :]
    changed = replace(engine, data=replace(engine.data, rows=rows))
    if not _agree(_outcome(changed, task)[2:], _outcome(engine, task)[2:], tolerance):
        raise CannotBatch("in a trial, one client's rows changed another's result")


def _try_own_type(engine: BatchedEngine, dtype: torch.dtype) -> None:
    """One step, since a deep model magnifies rounding with each. It finds gross faults only."""
    trial, task, expected = _small(engine, dtype, replace(_RECIPE, steps=1))
    found = _outcome(trial, task)
    rounding = torch.finfo(dtype).eps * float(task.start.parameters.norm())  # of end minus start
    if expected is None and engine.trace.is_half:
        _try_isolation(trial, task, tolerance=5e-2)
    if expected is not None and not _agree(found, expected, 5e-2, rounding):
        raise CannotBatch(f"in a trial in {dtype}, its result differed from the loop's")


def _small(
    engine: BatchedEngine, dtype: torch.dtype, recipe: Recipe
) -> tuple[BatchedEngine, Task, list[Tensor] | None]:
    """The engine on a few rows, its task, and the loop's result unless the model is random."""
    model, data = trial_copy(engine.model, dtype), _few_rows(engine.data, dtype)
    criterion = engine.criterion
    if isinstance(criterion, nn.Module):
        criterion = copy.deepcopy(criterion).to(dtype)
    task = Task(seed=0, round=0, start=ModelState.of(model), recipe=recipe)
    expected = _outcome(LoopEngine(model, criterion, data), task)
    is_random = draws_random_numbers(model, data.sample(4)[0])
    trial = replace(engine, model=model, criterion=criterion, data=data)
    return trial, task, None if is_random else expected


def _agree(found: list[Tensor], expected: list[Tensor], share: float, slack: float = 0.0) -> bool:
    pairs = zip(found, expected, strict=True)
    return all((a - b).norm() <= share * b.norm() + slack for a, b in pairs)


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
