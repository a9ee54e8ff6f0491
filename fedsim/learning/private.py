"""The Learner's private path: a batch's microbatches, clipped into its private optimiser."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.errors import describe
from fedsim.lanes.trace import trace
from fedsim.learning.batches import Batch, map_tensors
from fedsim.learning.state import trainable
from fedsim.privacy.chance import SecureChance
from fedsim.privacy.clipping import PADDING, Clipping, without_padding
from fedsim.privacy.one_pass import Microbatches, OnePass
from fedsim.privacy.optimizer import PrivateOptimizer

logger = logging.getLogger(__name__)

NoiseSource = Callable[[], Tensor] | Iterator[Tensor]
# (predictions, labels) -> a loss for each example, or the total of the metric
Measure = Callable[[Any, Tensor], Any]


def is_private(optimizer: object) -> bool:
    return hasattr(optimizer, "microbatch_step")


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


@contextmanager
def training_only(model: nn.Module, optimizer: Any, frozen: list[nn.Parameter]) -> Iterator[None]:
    """What will not be stepped takes no part in any norm, and gets no noise."""
    groups = getattr(optimizer, "param_groups", [{"params": model.parameters()}])
    stepped = {parameter for group in groups for parameter in group["params"]} - set(frozen)
    idle = [parameter for parameter in trainable(model).values() if parameter not in stepped]
    for parameter in idle:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in idle:
            parameter.requires_grad_(True)


class PrivateBackward:
    """Serves one epoch, so what it finds out about the model holds while it lives."""

    def __init__(self, model: nn.Module, optimizer: Any, losses: Measure, metric: Measure) -> None:
        self._model = model
        self._optimizer = optimizer
        self._losses = losses
        self._metric = metric
        self._one_pass: OnePass | None = None

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """Clip and accumulate a batch. Returns its mean loss, and its total of the metric."""
        optimizer, size = self._optimizer, len(batch.y)
        is_ours = isinstance(optimizer, PrivateOptimizer)
        if is_ours:
            optimizer.zero_grad()
            table = optimizer._microbatches(size)
        elif optimizer.microbatch_size == 1:
            table = np.arange(size)[:, None]
        else:
            clipping = Clipping(1.0, optimizer.batch_size, optimizer.microbatch_size)
            table = clipping.microbatches(size, SecureChance())

        if type(optimizer) is PrivateOptimizer and optimizer.one_pass:
            try:
                return self._in_one_pass(batch, table)
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                cause = describe(error)
            optimizer.zero_grad()
            result = self._one_by_one(batch, table)  # raises if the fault was in the batch
            optimizer.one_pass = False
            if cause not in _explained:
                _explained.add(cause)
                logger.warning("Clipping one microbatch at a time, which is slow: %s.", cause)
            return result
        return self._one_by_one(batch, table)

    def _one_by_one(self, batch: Batch, table: np.ndarray) -> tuple[Tensor, Tensor | float]:
        """The reference."""
        total: Any = 0.0
        metric: Tensor | float = 0.0
        for places in table:
            rows = torch.from_numpy(places[places != PADDING]).to(batch.y.device)
            x, y = map_tensors(lambda t, rows=rows: t[rows], batch.x), batch.y[rows]  # type: ignore[misc]
            self._optimizer.zero_microbatch_grad()
            prediction = self._model(x)
            losses = self._losses(prediction, y)
            loss = (losses if batch.weights is None else losses * batch.weights[rows]).sum()
            (loss / self._optimizer.microbatch_size).backward()
            self._optimizer.microbatch_step()
            total, metric = total + loss.detach(), metric + self._metric(prediction, y)
        return total / len(batch.y), metric

    def _in_one_pass(self, batch: Batch, table: np.ndarray) -> tuple[Tensor, Tensor | float]:
        optimizer, parameters = self._optimizer, trainable(self._model)
        if not isinstance(batch.x, Tensor):
            raise NotImplementedError("the input is not one tensor")
        if sum(p.requires_grad for p in optimizer._parameters()) != len(parameters):
            raise NotImplementedError("the optimizer trains parameters outside the model")
        if self._one_pass is None:
            self._one_pass = OnePass(self._model, self._losses, trace(self._model, batch.x[:1]))

        def sent(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(batch.y.device, non_blocking=batch.y.is_cuda)

        rows, is_real = sent(without_padding(table)), table != PADDING
        weights = sent(is_real).to(next(iter(parameters.values())).dtype)
        if batch.weights is not None:
            weights *= batch.weights[rows]
        x = batch.x.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        pieces = Microbatches(
            x[None], batch.y[rows][None], weights[None] / optimizer.microbatch_size
        )
        values = {name: parameter[None] for name, parameter in parameters.items()}
        clipped = self._one_pass.clip(values, pieces, optimizer._clipping.clip)

        real = sent(np.flatnonzero(is_real))
        metric = self._metric(clipped.predictions.flatten(0, 2)[real], pieces.y.flatten(0, 2)[real])
        optimizer._add(
            ((parameters[n], total[0]) for n, total in clipped.sums.items()), clipped.norms
        )
        return (clipped.losses * weights).sum() / len(batch.y), metric


_explained: set[str] = set()
