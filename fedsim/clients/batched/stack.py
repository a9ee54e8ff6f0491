"""A chunk's copies of the model, each parameter stored in the way that suits it."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsim.clients.batched import low_rank
from fedsim.clients.batched.dense import DenseParameter, Gradient, each_clients
from fedsim.clients.batched.descent import descend
from fedsim.clients.batched.linear import DenseWeight, LinearWeight, linear
from fedsim.clients.batched.scratch import Scratch
from fedsim.clients.batched.steps import Step
from fedsim.clients.engine import Change
from fedsim.clients.task import Recipe, Task
from fedsim.learning.batches import Criterion, example_losses
from fedsim.learning.optimizers.configs import SGDConfig, by_parameter
from fedsim.learning.state import trainable
from fedsim.vmap import program
from fedsim.vmap.losses import lane_losses
from fedsim.vmap.rules import RULES, USER_RULES
from fedsim.vmap.trace import Trace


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
        starts = task.start.named(model)
        personal = {*task.own.get(chunk[0], ()), *task.corrections.get(chunk[0], ())}
        for name, optimizer in by_parameter(task.recipe.optimizer, model).items():
            start, rows = starts[name], _low_rank_rows(trace, name, starts[name], sum(widths))
            if rows and isinstance(optimizer, SGDConfig) and name not in personal:
                table = low_rank.coefficients(optimizer, task.recipe.proximal_mu, len(widths))
                self._stores[name] = low_rank.LowRankWeight(start, len(chunk), rows, table, scratch)
            else:
                kind = DenseWeight if _is_linear(trace, name, start) else DenseParameter
                self._stores[name] = kind(name, start, task, chunk, optimizer)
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
        self.buffers = {
            name: buffer.repeat(len(chunk), *[1] * buffer.ndim)
            if (own := each_clients(task.own, name, chunk)) is None
            else own
            for name, buffer in task.start.buffers.items()
        }

    def train_step(self, step: Step, criterion: Criterion) -> Tensor:
        """Take one step for the first k clients. Returns each one's sum of losses, `[k]`."""
        clients = len(step.y)
        leaves = {n: p.values[:clients].detach().requires_grad_() for n, p in self._dense.items()}
        buffers = {name: buffer[:clients] for name, buffer in self.buffers.items()}
        prediction = program.forward(self._model, leaves, buffers, step.x, self._rules)
        each = partial(example_losses, criterion)
        losses = lane_losses(each, criterion, prediction, step.y, step.host_sizes)
        totals = (losses * step.weights).sum(dim=1)

        inputs = [*leaves.values(), *self._own.values(), self._anchor]
        gradients = torch.autograd.grad((totals / step.sizes).sum(), inputs, allow_unused=True)
        program.refuse_strays(self._own, gradients[len(leaves) : -1])
        found: dict[object, Gradient | None] = {
            **dict(zip(self._dense.values(), gradients, strict=False)),
            **{weight: weight.take_gradient() for weight in self._linear.values()},
        }
        descend({store: each for store, each in found.items() if each is not None}, self._recipe)
        return totals.detach()

    def finish(self) -> list[Change]:
        return [store.finish() for store in self._stores.values()]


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
