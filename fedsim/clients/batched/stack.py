"""A chunk's stacked copies of the model: their padded batches, and one optimiser step for all."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsim.clients.batched import low_rank
from fedsim.clients.batched.parameters import (
    DenseParameter,
    DenseWeight,
    Factors,
    Gradient,
    LinearWeight,
    linear,
    stacked_starts,
    written_out,
)
from fedsim.clients.engine import Change, NoChange
from fedsim.clients.extra_loss import ChunkLoss, as_constants
from fedsim.clients.memory import Scratch
from fedsim.clients.task import Recipe, Task, batch_sizes
from fedsim.data.federation import ClientData, Indices
from fedsim.inputs import Inputs
from fedsim.learning.batches import Criterion, example_losses
from fedsim.learning.optimizers import SGDConfig, by_parameter
from fedsim.learning.state import Weights, trainable
from fedsim.randomness import stream
from fedsim.tensors import sent
from fedsim.vmap import program
from fedsim.vmap.inspection import Trace
from fedsim.vmap.program import stacked_losses
from fedsim.vmap.rules import RULES, USER_RULES

_TORCH_GUARD = 1e-6  # what `clip_grad_norm_` adds to the norm


@dataclass(frozen=True)
class Step:
    """The batches of the k clients that are still training."""

    x: Inputs  # [k, width, ...]
    y: Tensor  # [k, width, ...]
    weights: Tensor  # [k, width]: the sample weights, and zero for padding
    sizes: Tensor  # [k], without padding
    host_sizes: np.ndarray


def batch_size_table(examples: Indices, recipe: Recipe, fold_single: bool) -> np.ndarray:
    """`[steps, clients]`, with zeros once a client has finished."""
    distinct, places = np.unique(examples, return_inverse=True)
    columns = [batch_sizes(count, recipe, fold_single) for count in distinct.tolist()]
    table = np.zeros((max(map(len, columns)), len(columns)), dtype=np.int64)
    for index, column in enumerate(columns):
        table[: len(column), index] = column
    return table[:, places]


def _shuffled_rows(
    task: Task, chunk: list[int], totals: Indices, data: ClientData
) -> tuple[Indices, Indices]:
    """What `draw_schedule` gives each client, end to end, and where each one's begin."""
    examples = data.sizes[chunk]
    lengths = -(-totals // examples) * examples  # whole epochs
    firsts, owners = lengths.cumsum() - lengths, np.repeat(np.arange(len(chunk)), lengths)
    places = (np.arange(len(owners)) - firsts[owners]) % examples[owners]
    rows = data.rows[data.offsets[chunk][owners] + places]
    spans = np.stack([chunk, firsts, firsts + lengths, examples], axis=1)[examples > 1].tolist()
    for client, first, end, size in spans:
        source = stream(task.seed, "batches", task.round, client)
        for start in range(first, end, size):
            source.shuffle(rows[start : start + size])
    return rows, firsts


def steps(task: Task, chunk: list[int], sizes: np.ndarray, data: ClientData) -> Iterator[Step]:
    """`chunk` comes longest first, with its `batch_size_table`. Only rows that are read on demand
    are sent after the first step.
    """
    dtype = task.start.parameters.dtype
    shuffled, firsts = _shuffled_rows(task, chunk, sizes.sum(axis=0), data)
    ends, slots = firsts + sizes.cumsum(axis=0), np.arange(sizes.max())
    if task.recipe.same_batch:
        ends = np.minimum(ends, ends[0])
    # Padding repeats the batch's last row, so it is as valid an input as the client's own data.
    rows = shuffled[np.minimum((ends - sizes)[..., None] + slots, ends[..., None] - 1)]

    all_rows, all_sizes = data.placed(rows), sent(sizes, data.device).to(dtype)
    all_weights = sent(slots < sizes[..., None], data.device).to(dtype)
    if (weights := data.weights if task.weights is None else task.weights) is not None:
        all_weights *= weights[sent(all_rows, data.device)]

    for step, step_sizes in enumerate(sizes):
        clients, width = int(np.count_nonzero(step_sizes)), int(step_sizes.max())
        x, y = data.batch(all_rows[step, :clients, :width], (task.seed, task.round, step))
        own = all_weights[step, :clients, :width]
        yield Step(x, y, own, all_sizes[step, :clients], step_sizes[:clients])


class ModelStack:
    def __init__(
        self,
        model: nn.Module,
        trace: Trace,
        task: Task,
        chunk: Sequence[int],
        widths: Sequence[int],
        scratch: Scratch,
    ) -> None:
        """`widths` has the size of the padded batch at each step."""
        self._model = model
        self._recipe = task.recipe
        self._own = trainable(model)
        self._stores: dict[str, DenseParameter | LinearWeight] = {}
        starts, corrections = stacked_starts(model, task, chunk), task.corrections.among(chunk)
        personal, mu = {*task.own.stacks, *corrections}, task.recipe.proximal_mu
        frozen, self._starts = task.recipe.frozen, starts
        self._shared = as_constants({name: starts[name][0] for name in frozen - personal})
        self._extra = task.extra_loss and ChunkLoss(task.extra_loss, chunk, model)
        for name, optimizer in by_parameter(task.recipe.optimizer, model).items():
            if name in frozen:
                continue
            start = starts[name][0]
            rows = _low_rank_rows(trace, name, start, sum(widths))
            if rows and isinstance(optimizer, SGDConfig) and name not in personal:
                table = low_rank.coefficients(optimizer, mu, len(widths))
                self._stores[name] = low_rank.LowRankWeight(start, len(chunk), rows, table, scratch)
            else:
                kind = DenseWeight if _is_linear(trace, name, start) else DenseParameter
                self._stores[name] = kind(
                    starts[name], corrections.get(name), task.recipe, optimizer
                )
        self._dense = {n: s for n, s in self._stores.items() if not isinstance(s, LinearWeight)}
        self._linear = {
            id(self._own[n]): s for n, s in self._stores.items() if isinstance(s, LinearWeight)
        }
        self._anchor = task.start.parameters.new_zeros(()).requires_grad_()
        self._rules: program.Rules = {
            **RULES,
            **USER_RULES,
            F.linear: partial(linear, self._linear, self._anchor),
        }
        buffers = {name: starts[name] for name, _ in model.named_buffers()}
        self.buffers = {
            n: b.clone(memory_format=torch.contiguous_format) for n, b in buffers.items()
        }

    def train_step(self, step: Step, criterion: Criterion) -> Tensor:
        """Take one step for the first k clients. Returns each one's sum of losses, `[k]`."""
        clients = len(step.y)
        leaves = {n: p.values[:clients].detach().requires_grad_() for n, p in self._dense.items()}
        buffers = {name: buffer[:clients] for name, buffer in self.buffers.items()}
        fixed = {n: self._starts[n][:clients] for n in self._recipe.frozen - self._shared.keys()}

        def forward() -> tuple[Tensor, Tensor]:
            model, each = self._model, partial(example_losses, criterion)
            with program.reparametrized(model, {**self._shared}) if self._shared else nullcontext():
                output = program.forward(model, leaves | fixed, buffers, step.x, self._rules)
            return output, stacked_losses(each, criterion, output, step.y, step.host_sizes)

        extra = self._extra
        losses = extra.add_to(forward, step.x, step.y, step.host_sizes) if extra else forward()[1]
        totals = (losses * step.weights).sum(dim=1)

        inputs = [*leaves.values(), *self._own.values(), self._anchor]
        gradients = torch.autograd.grad((totals / step.sizes).sum(), inputs, allow_unused=True)
        program.refuse_unbatched(self._own, gradients[len(leaves) : -1])
        found: dict[object, Gradient | None] = {
            **dict(zip(self._dense.values(), gradients, strict=False)),
            **{weight: weight.take_gradient() for weight in self._linear.values()},
        }
        optimizer_step(
            {store: each for store, each in found.items() if each is not None}, self._recipe
        )
        return totals.detach()

    def finish(self) -> list[Change]:
        return changes_of(self._stores, self._starts, self._own)


def changes_of(stores: Mapping[str, Any], starts: Weights, names: Iterable[str]) -> list[Change]:
    """A frozen parameter has no store."""
    return [
        stores[n].finish() if n in stores else NoChange(starts[n][0], len(starts[n])) for n in names
    ]


def client_bytes(model: nn.Module, trace: Trace, recipe: Recipe, widths: Sequence[int]) -> int:
    """An estimate of the memory that one client takes in a stack."""
    total = 2 * trace.example_bytes * max(widths)  # activations and their gradients
    total += sum(buffer.nbytes for buffer in model.buffers())
    for name, parameter in trainable(model).items():
        rows = _low_rank_rows(trace, name, parameter, sum(widths))
        if rows and isinstance(recipe.optimizer, SGDConfig):
            total += rows * sum(parameter.shape) * parameter.element_size()
        else:
            total += DenseParameter.copies(recipe) * parameter.nbytes
    return total


def _is_linear(trace: Trace, name: str, parameter: Tensor) -> bool:
    return parameter.ndim == 2 and trace.only_as(name, F.linear, position=1)


def _low_rank_rows(trace: Trace, name: str, parameter: Tensor, examples: int) -> int:
    """The rows that a client would store for this parameter, or 0 if dense suits it better."""
    if not _is_linear(trace, name, parameter):
        return 0
    rows = math.ceil(examples * sum(use.output_size for use in trace.uses[name]) / len(parameter))
    return rows if low_rank.pays(parameter.shape, rows) else 0


def optimizer_step(gradients: Mapping[Any, Gradient], recipe: Recipe) -> None:
    """The clipping that spans all parameters, then each one's step. `gradients` go by store."""
    for max_norm, norm_type in recipe.clippings:
        gradients = _clipped(gradients, max_norm, norm_type, _TORCH_GUARD)
    limit = getattr(recipe.optimizer, "max_norm_clip", math.inf)
    if limit == math.inf:
        for store, gradient in gradients.items():
            store.step(gradient)
    else:  # such an optimiser has dense stores only
        completed = {store: store.completed(gradient) for store, gradient in gradients.items()}
        for store, gradient in _clipped(completed, limit, 2.0, 0.0).items():
            store.apply(gradient)


def _clipped(
    gradients: Mapping[Any, Gradient], max_norm: float, norm_type: float, guard: float
) -> dict[Any, Gradient]:
    parts = torch.stack([_norms(gradient, norm_type) for gradient in gradients.values()])
    scales = (max_norm / (torch.linalg.vector_norm(parts, norm_type, dim=0) + guard)).clamp(max=1)
    return {store: _scaled(gradient, scales) for store, gradient in gradients.items()}


def _norms(gradient: Gradient, norm_type: float) -> Tensor:
    if isinstance(gradient, Factors) and norm_type == 2:
        rows, (width, height) = gradient.inputs.shape[1], (t.shape[2] for t in gradient)
        if rows * (width + height) < width * height:
            grams = [factor @ factor.mT for factor in gradient]
            return (grams[0] * grams[1]).sum(dim=(1, 2)).clamp(min=0).sqrt()
    values = written_out(gradient)
    return torch.linalg.vector_norm(values.reshape(len(values), -1), norm_type, dim=1)


def _scaled(gradient: Gradient, scales: Tensor) -> Gradient:
    if isinstance(gradient, Factors):
        return Factors(gradient.inputs, gradient.gradients * scales[:, None, None])
    return gradient * scales.view(-1, *[1] * (gradient.ndim - 1))
