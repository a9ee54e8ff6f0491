"""A client: a Learner, and the rows that it may train on."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import islice, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedsim.clients.extra_loss import with_extra_loss
from fedsim.clients.task import Recipe, Task, batch_sizes, draw_schedule, needs_two_rows
from fedsim.data.examples import Moment, join_blocks
from fedsim.data.federation import ClientData, Indices
from fedsim.device_errors import raise_device_error
from fedsim.dpsgd.optimizer import PrivateOptimizer, clipped_sum_of
from fedsim.dpsgd.steps import Planner
from fedsim.errors import describe
from fedsim.learning.batches import PaddedInputs
from fedsim.learning.learner import Learner, RawBatch
from fedsim.learning.loops import fit_client
from fedsim.learning.reported import numbers
from fedsim.learning.state import Buffers, ModelState, Weights, trainable
from fedsim.randomness import seeded_torch, stream

logger = logging.getLogger(__name__)

_LEARNERS_METRICS = ("train_loss", "train_seconds")


@dataclass(frozen=True)
class Client:
    """Clients in one process may share a Learner, since `fit` resets all of it."""

    id: int
    learner: Learner
    data: ClientData
    privacy: Planner | None = None
    metrics: dict[str, Any] = field(default_factory=dict)  # that its callbacks have reported

    def fit(self, task: Task) -> tuple[Tensor, Buffers, float]:
        """Train. Returns the flat update, the buffers at the end, and the mean loss on the way."""
        model, start = self.learner.model, task.start
        if own := task.own.of(self.id):
            start = ModelState.from_named(model, start.named(model) | own)
        start.load_into(model)
        optimizer = task.recipe.optimizer.build(model)
        correction = task.corrections.of(self.id)
        if task.recipe.clippings or task.recipe.proximal_mu or task.recipe.decay or correction:
            parts = model, start.named(model), correction, task.recipe
            optimizer.register_step_pre_hook(lambda *_: _complete_gradients(*parts))
        source = stream(task.seed, "model", task.round, self.id)
        with seeded_torch(source, self.learner.device), self._as_the_method_asks(task):
            if self.privacy:
                loss = self._fit_privately(task, optimizer, self.privacy)
            else:
                loss = self._fit_plainly(task, optimizer)
        end = ModelState.of(model)
        return end.parameters - start.parameters, end.buffers, loss

    @contextmanager
    def _as_the_method_asks(self, task: Task) -> Iterator[None]:
        learner, criterion = self.learner, self.learner.criterion
        with ExitStack() as stack:
            for parameter in map(learner.model.get_parameter, task.recipe.frozen):
                parameter.requires_grad_(False).grad = None
                stack.callback(parameter.requires_grad_, True)
            if task.extra_loss and criterion:
                both = with_extra_loss(task.extra_loss, self.id, learner.model, criterion)
                learner.criterion = stack.enter_context(both)
                stack.callback(setattr, learner, "criterion", criterion)
            yield

    def _fit_plainly(self, task: Task, optimizer: Optimizer) -> float:
        fold = needs_two_rows(self.learner.model)
        plan = draw_schedule(task, self.id, self.data.rows_of(self.id), fold)
        self.learner.optimizer = optimizer
        weights = self.data.weights if task.weights is None else task.weights
        loader = starmap(self._read, self._steps(task, plan.rows, plan.batch_sizes))
        if task.recipe.callbacks is None:
            return self.learner.fit_epoch(loader, weights)[0]
        one_epoch = replace(task.recipe, epochs=1, steps=None)
        length = len(batch_sizes(len(self.data.rows_of(self.id)), one_epoch, fold))
        epochs = (islice(loader, length) for _ in range(0, len(plan.batch_sizes), length))
        with task.recipe.callbacks.of(self.id, task.round, self.learner.model) as hooks:
            loss = fit_client(self.learner, epochs, weights, hooks)
        own = hooks.context.metrics.items()
        self.metrics.update(numbers({n: v for n, v in own if n not in _LEARNERS_METRICS}))
        return loss

    def _fit_privately(self, task: Task, optimizer: Optimizer, privacy: Planner) -> float:
        plan = privacy.plan(task.round, self.id, self.data.rows_of(self.id), task.recipe)
        self.learner.optimizer = private = PrivateOptimizer(optimizer, **asdict(plan.clipping))
        total = clipped_sum_of(private)
        total.slots, total.spacing, total.errors = plan.slots, plan.spacing, []
        total.persons = plan.persons
        unread: list[str] = []
        rows, sizes = np.concatenate(plan.batches), [len(rows) for rows in plan.batches]
        loader = (self._private_batch(*step, unread) for step in self._steps(task, rows, sizes))
        noise = partial(plan.noise, like=task.start.parameters)
        loss, _ = self.learner.fit_epoch(loader, self.data.weights, dp_noise=noise)
        privacy.statistics.add(total.statistics)
        privacy.statistics.noise += plan.expected_noise(
            sum(parameter.numel() for parameter in trainable(self.learner.model).values())
        )
        for what, errors in (("rows", unread), ("microbatches", total.errors)):
            if errors:
                logger.warning(
                    "Round %d, client %d: %d %s raised, and count as zero. The first: %s.",
                    *(task.round, self.id, len(errors), what, errors[0]),
                )
        return loss

    def _steps(
        self, task: Task, rows: Indices, sizes: Sequence[int]
    ) -> Iterator[tuple[Tensor, Moment]]:
        batches = self.data.placed(rows).split(list(sizes))
        return ((batch, (task.seed, task.round, step)) for step, batch in enumerate(batches))

    def _read(self, rows: Tensor, moment: Moment) -> RawBatch:
        return *self.data.batch(rows, moment), rows

    def _private_batch(self, rows: Tensor, moment: Moment, errors: list[str]) -> RawBatch:
        x, y, rows = self._readable_rows(rows, moment, errors)
        if self.data.longest and len(rows):
            x = PaddedInputs(x)
            x.only = lambda places: self.data.batch(rows[places.cpu()], moment)
        return x, y, rows

    def _readable_rows(self, rows: Tensor, moment: Moment, errors: list[str]) -> RawBatch:
        """The batch without the rows that cannot be read. A failed client would give them away."""
        if not len(rows):  # nothing is read, not even for the shapes
            return rows, rows, rows
        try:
            return self._read(rows, moment)
        except Exception as error:
            raise_device_error(error)
            if len(rows) == 1:
                errors.append(describe(error))
                return rows[:0], rows[:0], rows[:0]
        singles = [self._readable_rows(row, moment, errors) for row in rows.split(1)]
        readable = [single for single in singles if len(single[2])] or singles
        x, y = join_blocks([(x, y) for x, y, _ in readable])
        return x, y, torch.cat([row for _, _, row in readable])


@torch.no_grad()
def _complete_gradients(
    model: nn.Module, start: Weights, correction: Weights, recipe: Recipe
) -> None:
    moving: dict[str, Any] = {name: p for name, p in trainable(model).items() if p.grad is not None}
    for parameter in moving.values():
        parameter.grad = parameter.grad.to_dense()
    for max_norm, norm_type in recipe.clippings:
        nn.utils.clip_grad_norm_(moving.values(), max_norm, norm_type)
    for name, parameter in moving.items():
        if recipe.proximal_mu:
            parameter.grad = parameter.grad.add(parameter - start[name], alpha=recipe.proximal_mu)
        if recipe.decay:
            parameter.grad = parameter.grad.add(parameter, alpha=recipe.decay)
        if name in correction:
            parameter.grad = parameter.grad + correction[name]
