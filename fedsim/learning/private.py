"""The Learner's private path: a batch's microbatches, clipped into its private optimiser."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, reduce
from itertools import chain
from operator import add, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedsim.device_errors import raise_device_error
from fedsim.dpsgd.ghost_clipping import GhostClipping, Microbatches
from fedsim.dpsgd.optimizer import (
    PADDING,
    ClippedSum,
    Clipping,
    PrivateOptimizer,
    clipped_sum_of,
    person_tables,
    without_padding,
)
from fedsim.errors import describe
from fedsim.inputs import pick
from fedsim.learning.batches import Batch, PaddedInputs, Scores, map_tensors
from fedsim.learning.state import trainable
from fedsim.tensors import sent
from fedsim.vmap.inspection import trace

logger = logging.getLogger(__name__)

NoiseSource = Callable[[], Tensor] | Iterator[Tensor]
# (predictions, labels) -> a loss for each example, or the total of the metric
Measure = Callable[[Any, Tensor], Any]

PLATEAU_REFUSAL = "A plateau scheduler reads the private loss. Use one that follows the step count."


def is_private(optimizer: object) -> bool:
    return hasattr(optimizer, "microbatch_step")


def torch_optimizer(optimizer: Any) -> Any:
    """The optimiser that a private one wraps, where it shows it. Otherwise `optimizer` itself."""
    inner = getattr(optimizer, "optimizer", None)
    return inner if is_private(optimizer) and isinstance(inner, Optimizer) else optimizer


@contextmanager
def once_noised(optimizer: Any, action: Callable[[], None]) -> Iterator[None]:
    """Have each private step call `action` when the noised gradient is in `.grad`."""
    if (inner := torch_optimizer(optimizer)) is optimizer:
        yield
        return
    with inner.register_step_pre_hook(lambda *_: action()) as handle:
        # First, as on the plain path, where the optimiser's own hooks are part of its step.
        inner._optimizer_step_pre_hooks.move_to_end(handle.id, last=False)
        yield


def fresh_noise(source: NoiseSource | Tensor | None) -> Iterator[Tensor]:
    """A vector for each step. The same one twice would let anyone subtract it out."""
    if source is None:
        raise ValueError("A private optimizer needs dp_noise. To clip without noise, pass zeros.")
    if not (callable(source) or isinstance(source, Iterator)):
        raise ValueError(
            "An epoch needs fresh noise at every step. Pass dp_noise as a function or an iterator "
            f"that gives new vectors, not a {type(source).__name__}."
        )

    def draws() -> Iterator[Tensor]:
        last = None
        while True:
            noise = source() if callable(source) else next(source, None)
            if noise is None:
                raise ValueError("dp_noise ran out before the batches did.")
            # Only a host tensor is compared, since a step must not wait for a device.
            head = noise.flatten()[:64].clone() if noise.is_cpu else None
            if head is not None and last is not None and head.equal(last) and head.any():
                raise ValueError("dp_noise gave the same vector twice. Draw a new one each time.")
            last = head
            yield noise

    return draws()


class PrivateBackward:
    """Serves one epoch, so what it finds out about the model holds while it lives."""

    def __init__(
        self, model: nn.Module, optimizer: Any, criterion: object, losses: Measure, metric: Measure
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        self._criterion = criterion
        self._losses = losses
        self._metric = metric
        self._ghost: GhostClipping | None = None
        is_ours = isinstance(optimizer, PrivateOptimizer)
        self._sum = clipped_sum_of(optimizer) if is_ours else ClippedSum(_clipping_of(optimizer))

    @property
    def tolerates_errors(self) -> bool:
        """In a federation no row may raise, even in a trial. The model was tried beforehand."""
        return self._sum.errors is not None

    def __call__(self, batch: Batch) -> Scores:
        """Clip and accumulate a batch."""
        if (persons := self._sum.persons) is None:
            tables = [self._sum.clipping.microbatches(len(batch.y), self._sum.slots)]
        else:
            tables = person_tables(persons[batch.indices.cpu().numpy()])
        if isinstance(batch.x, PaddedInputs):
            return self._one_by_one(batch, tables)
        # A subclass may have changed how a microbatch is clipped, so it gets the loop.
        if type(self._optimizer) is not PrivateOptimizer or not self._optimizer.one_pass:
            return self._one_by_one(batch, tables)
        self._sum.clear()
        try:
            losses, metrics = zip(*(self._by_ghost_clipping(batch, t) for t in tables), strict=True)
            return reduce(add, losses), reduce(add, metrics)
        except Exception as error:
            raise_device_error(error)
            cause = describe(error)
        result = self._one_by_one(batch, tables)
        if not self._sum.errors:  # so the fault lay with vmap, and not with the batch
            self._optimizer.one_pass = False
            _warn_of_slow_path(cause)
        return result

    def _one_by_one(self, batch: Batch, tables: list[np.ndarray]) -> Scores:
        """The reference."""
        self._sum.clear()  # also of what ghost clipping added before it raised
        total: Any = 0.0
        metric: Tensor | float = 0.0
        for places in chain(*tables):
            rows = torch.from_numpy(places[places != PADDING]).to(batch.y.device)
            self._optimizer.zero_microbatch_grad()
            try:
                if isinstance(batch.x, PaddedInputs):
                    x, y = batch.x.only(rows)
                else:
                    x, y = map_tensors(itemgetter(rows), batch.x), batch.y[rows]
                prediction = self._model(x)
                losses = self._losses(prediction, y)
                loss = (losses if batch.weights is None else losses * batch.weights[rows]).sum()
                size = self._optimizer.microbatch_size if self._sum.persons is None else len(rows)
                (loss / size).backward()
            except Exception as error:
                if self._sum.errors is None:
                    raise
                raise_device_error(error)
                self._sum.errors.append(describe(error))
                continue
            self._optimizer.microbatch_step()
            total, metric = total + loss.detach(), metric + self._metric(prediction, y)
        return total / len(batch.y), metric

    def _by_ghost_clipping(self, batch: Batch, table: np.ndarray) -> Scores:
        optimizer, parameters = self._optimizer, trainable(self._model)
        if not all(map(torch.is_tensor, batch.x.values() if type(batch.x) is dict else [batch.x])):
            raise NotImplementedError("the input is neither a tensor nor a dict of them")
        stepped = (p for group in optimizer.param_groups for p in group["params"])
        if sum(p.requires_grad for p in stepped) != len(parameters):
            raise NotImplementedError("the optimizer trains parameters outside the model")
        if self._ghost is None:
            found = trace(self._model, map_tensors(itemgetter(slice(1)), batch.x))
            self._ghost = GhostClipping(self._model, self._losses, self._criterion, found)

        rows, is_real = sent(without_padding(table), batch.y.device), table != PADDING
        weights = sent(is_real, batch.y.device).to(next(iter(parameters.values())).dtype)
        if batch.weights is not None:
            weights *= batch.weights[rows]
        divisor = optimizer.microbatch_size
        if self._sum.persons is not None:
            divisor = sent(is_real.sum(axis=1, keepdims=True), batch.y.device)
        pieces = Microbatches(
            pick(batch.x, rows[None]),
            batch.y[rows][None],
            weights[None] / divisor,
            is_real.sum(axis=1)[None],
        )
        values = {name: parameter[None] for name, parameter in parameters.items()}
        clipped = self._ghost.clip(values, pieces, self._sum.clipping.clip)

        real = sent(np.flatnonzero(is_real), batch.y.device)
        metric = self._metric(clipped.predictions.flatten(0, 2)[real], pieces.y.flatten(0, 2)[real])
        self._sum.add({parameters[n]: total[0] for n, total in clipped.sums.items()}, clipped.norms)
        return (clipped.losses * weights).sum() / len(batch.y), metric


def _clipping_of(optimizer: Any) -> Clipping:
    """How to cut batches for a user's own private optimiser, which does its own clipping."""
    if optimizer.microbatch_size != 1 and not hasattr(optimizer, "batch_size"):
        raise ValueError(
            "With a microbatch_size above 1, the optimizer also needs batch_size, as expected. "
            "The number of slots must not depend on the batch that was drawn."
        )
    return Clipping(math.inf, getattr(optimizer, "batch_size", 1), optimizer.microbatch_size)


@cache  # once, and not for each client in each round
def _warn_of_slow_path(cause: str) -> None:
    logger.warning("Clipping one microbatch at a time, which is slow: %s.", cause)
