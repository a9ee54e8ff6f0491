"""Which engine a run gets. The choice never depends on timing, so runs repeat."""

import logging
from dataclasses import replace

import numpy as np
from torch import nn

from fedsim.clients.batched.engine import BatchedEngine
from fedsim.clients.batched.private import PrivateBatchedEngine
from fedsim.clients.batched.trial import CannotBatch, try_clipping, verified
from fedsim.clients.engine import Engine
from fedsim.clients.heap import keep_freed_memory
from fedsim.clients.loop import LoopEngine
from fedsim.clients.task import Recipe
from fedsim.data.federation import ClientData
from fedsim.device_errors import raise_device_error
from fedsim.errors import InputError, describe
from fedsim.learning.batches import Criterion
from fedsim.privacy.sample_level import SampleLevel
from fedsim.randomness import seeded_globals, stream
from fedsim.vmap.trace import trace

logger = logging.getLogger(__name__)


def choose_engine(
    setting: str,
    model: nn.Module,
    criterion: Criterion,
    data: ClientData,
    recipe: Recipe,
    cohort_size: int,
    chunk_bytes: int,
    privacy: SampleLevel | None = None,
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
    privacy: SampleLevel | None,
) -> BatchedEngine:
    sample, _ = data.sample(4)
    try:
        found = trace(model.train(), sample)
        engine = verified(BatchedEngine(model, criterion, data, found, False, chunk_bytes))
        if privacy:  # every microbatch has its own lane, so padding is always harmless
            engine = PrivateBatchedEngine(
                model, criterion, data, found, True, chunk_bytes, privacy=privacy
            )
            try_clipping(engine)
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
