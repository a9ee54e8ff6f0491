"""The batched engine under sample-level privacy. Noise has full rank, so all weights are dense."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from fedsim.clients.batched.engine import BatchedEngine
from fedsim.clients.batched.parameters import DenseParameter, stacked_starts
from fedsim.clients.batched.stack import changes_of, optimizer_step
from fedsim.clients.engine import Failure, Updates
from fedsim.clients.loop import LoopEngine
from fedsim.clients.task import Recipe, Task
from fedsim.data.federation import ClientData
from fedsim.dpsgd.ghost_clipping import GhostClipping, Microbatches
from fedsim.dpsgd.noise import with_noise
from fedsim.dpsgd.optimizer import PADDING, without_padding
from fedsim.dpsgd.statistics import ClipStatistics
from fedsim.dpsgd.steps import KeptDraws, Planner, PrivateRound
from fedsim.learning.batches import example_losses
from fedsim.learning.optimizers import by_parameter
from fedsim.learning.state import trainable
from fedsim.randomness import seeded_torch, stream
from fedsim.tensors import sent

_FILLS_CACHE = 2**24  # bytes


@dataclass
class PrivateBatchedEngine(BatchedEngine):
    privacy: Planner = field(kw_only=True)
    _planner: KeptDraws = field(init=False)

    def train(self, task: Task, clients: Sequence[int]) -> Iterator[Updates | Failure]:
        self._planner = KeptDraws(self.privacy)
        return super().train(task, clients)

    def ghost_clipping(self) -> GhostClipping:
        losses = partial(example_losses, self.criterion)
        return GhostClipping(self.model.train(), losses, self.criterion, self.trace)

    def _batch_sizes(self, recipe: Recipe, client: int, fold: bool) -> tuple[int, ...]:
        return (self.privacy.expected_batch(client),) * self.privacy.steps(client, recipe)

    def _client_bytes(self, recipe: Recipe, widths: Sequence[int]) -> int:
        parameters = sum(parameter.nbytes for parameter in trainable(self.model).values())
        copies = DenseParameter.copies(recipe) + 1  # for the noise
        activations = 3 * self.trace.example_bytes * max(widths)
        if self.data.device.type == "cpu" and activations > _FILLS_CACHE:
            return self.chunk_bytes  # company would only add padding and copying
        return copies * parameters + activations

    def _last_resort(self, task: Task, client: int, reason: str) -> Iterator[Updates | Failure]:
        """The loop can leave out just the examples that raise."""
        return LoopEngine(self.model, self.criterion, self.data, self._planner).train(
            task, [client]
        )

    def _train_chunk(self, task: Task, chunk: list[int]) -> Updates:
        start, own, ghost = task.start.parameters, trainable(self.model), self.ghost_clipping()
        plans = [
            self._planner.plan(task.round, c, self.data.rows_of(c), task.recipe) for c in chunk
        ]
        clipping = plans[0].clipping  # but for the divisor, it is the same for all
        divisors = sent([plan.clipping.divisor for plan in plans], start.device, start.dtype)[
            :, None
        ]
        frozen = task.recipe.frozen
        size = sum(p.numel() for name, p in own.items() if name not in frozen)
        lengths = [parameter.numel() for parameter in own.values()]
        sources, deviations = [p.source for p in plans], [p.deviation for p in plans]
        spacings = [plan.spacing for plan in plans]
        starts, corrections = stacked_starts(self.model, task, chunk), task.corrections.among(chunk)
        stores = {
            name: DenseParameter(starts[name], corrections.get(name), task.recipe, optimizer)
            for name, optimizer in by_parameter(task.recipe.optimizer, self.model).items()
            if name not in frozen
        }
        losses, statistics = start.new_zeros(len(chunk)), ClipStatistics()
        with seeded_torch(stream(task.seed, "model", task.round, chunk[0]), start.device):
            for batch, units in _steps(task, plans, self.data):
                active = len(batch.y)
                values = {n: (starts[n] if n in frozen else stores[n].values)[:active] for n in own}
                clipped = ghost.clip(values, batch, clipping.clip, frozen)
                noise = sources[0].normal_rows(sources[:active], deviations[:active], start)
                pieces = dict(zip(own, noise.split(lengths, dim=1), strict=True))
                means = {}
                for name, store in stores.items():
                    total = clipped.sums[name] if name in clipped.sums else start.new_zeros(active)
                    noised = with_noise(total.reshape(active, -1), pieces[name], spacings[:active])
                    means[store] = noised.div_(divisors[:active]).view(values[name].shape)
                optimizer_step(means, task.recipe)

                is_real = batch.weights != 0
                weighted = torch.where(is_real, clipped.losses * batch.weights, 0)
                losses[:active] += weighted.sum(dim=(1, 2)) * clipping.microbatch_size
                over = ~(clipped.norms <= clipping.clip) & is_real.any(dim=2)
                norms = [total.reshape(active, -1).norm(dim=1) for total in clipped.sums.values()]
                statistics.add(
                    ClipStatistics(units, over.sum(), torch.stack(norms).norm(dim=0).sum())
                )

        statistics.noise = sum(plan.expected_noise(size) for plan in plans)
        self.privacy.statistics.add(statistics)
        drawn = sent([sum(map(len, plan.batches)) for plan in plans], start.device, start.dtype)
        buffers = {name: starts[name] for name, _ in self.model.named_buffers()}
        return Updates(chunk, changes_of(stores, starts, own), buffers, losses / drawn)


def _steps(
    task: Task, plans: Sequence[PrivateRound], data: ClientData
) -> Iterator[tuple[Microbatches, int]]:
    """Each step's padded microbatches, and how many are real. `plans` come longest first."""
    dtype = task.start.parameters.dtype
    shapes, cells = _microbatches(plans)
    units, exact = shapes[..., 0].sum(axis=1), shapes.transpose(1, 0, 2).copy()
    # Each new shape costs a convolution library some set-up, so large counts are rounded up.
    shapes[..., 0] += np.where(shapes[..., 0] > 128, -shapes[..., 0] % 8, 0)
    layout = np.full((*shapes.shape[:2], *shapes.max(axis=(0, 1)).clip(1)), PADDING)
    down, across = (np.arange(layout.shape[2 + i]) < exact[..., i, None] for i in (0, 1))
    layout.transpose(1, 0, 2, 3)[down[..., None] & across[..., None, :]] = cells

    all_rows = data.placed(without_padding(layout))
    all_weights = sent(layout != PADDING, data.device).to(dtype) / plans[0].clipping.microbatch_size
    if data.weights is not None:
        own = data.weights[sent(all_rows, data.device)]
        all_weights = torch.where(all_weights != 0, all_weights * own, 0).to(dtype)
    for step, step_shapes in enumerate(shapes):
        active = int(np.count_nonzero(step_shapes[:, 1]))
        count, width = step_shapes.max(axis=0).clip(1).tolist()
        rows, weights = (t[step, :active, :count, :width] for t in (all_rows, all_weights))
        x, y = data.batch(rows, (task.seed, task.round, step))
        sizes = (layout[step, :active, :count] != PADDING).sum(axis=2)
        yield Microbatches(x, y, weights, sizes), int(units[step])


def _microbatches(plans: Sequence[PrivateRound]) -> tuple[np.ndarray, np.ndarray]:
    """Each batch is a table with a microbatch in each line. Returns their shapes,
    `[steps, clients, 2]`, and all their cells, client by client.
    """
    steps = np.array([len(plan.batches) for plan in plans])
    shapes = np.zeros((len(plans), steps[0], 2), dtype=np.int64)
    is_taken = np.arange(steps[0]) < steps[:, None]
    if plans[0].clipping.microbatch_size == 1:
        tables = [batch for plan in plans for batch in plan.batches]
        shapes[is_taken, 0], shapes[is_taken, 1] = list(map(len, tables)), 1
    else:
        tables = [_row_table(plan, batch) for plan in plans for batch in plan.batches]
        shapes[is_taken] = [table.shape for table in tables]
    return shapes.transpose(1, 0, 2), np.concatenate(tables, axis=None)


def _row_table(plan: PrivateRound, batch: np.ndarray) -> np.ndarray:
    places = plan.clipping.microbatches(len(batch), plan.slots)
    return np.where(places == PADDING, PADDING, batch[places])
