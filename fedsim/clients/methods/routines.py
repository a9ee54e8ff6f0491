"""Advancing a method's generators side by side, so that their requests train together."""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.clients.engine import Engine, Failure, Updates, scaled
from fedsim.clients.methods.method import ClientView, CohortView, Steps, Training
from fedsim.clients.methods.requests import Request, Requests, scales_of
from fedsim.clients.methods.step_budget import NotCovered, StepBudget
from fedsim.clients.task import Task
from fedsim.data.federation import ClientData
from fedsim.device_errors import raise_device_error
from fedsim.learning.state import Weights, trainable
from fedsim.tensors import row_index, sent
from fedsim.user_code import Raised, describe_located


class Routine:
    """One call of a method: for one client, or for several whose tensors are stacked."""

    def __init__(self, call: Callable[[Any], Any], view: ClientView | CohortView) -> None:
        self.view = view
        self.ids = list(view.ids) if isinstance(view, CohortView) else [view.id]
        self.stacked = len(self.ids) if isinstance(view, CohortView) else 0
        self.steps = _as_generator(call, view)
        self.shuffles = 0
        self.result: Any = {}  # weights, or a Training that is still to run


def _as_generator(call: Callable[[Any], Any], view: object) -> Steps:
    steps = call(view)
    return (yield from steps) if isinstance(steps, Generator) else steps


def own_part(stacks: Weights, part: int | slice, is_shared: bool) -> Weights:
    """Views of one stack share autograd's version, so one client's edit would fail another."""
    return {n: stack[part].clone() if is_shared else stack[part] for n, stack in stacks.items()}


class SideBySide:
    def __init__(
        self,
        engine: Engine,
        model: nn.Module,
        data: ClientData,
        task: Task,
        routines: list[Routine],
        budget: StepBudget | None,
    ) -> None:
        self._engine, self._model, self._task, self._device = engine, model, task, data.device
        self._requests = Requests(model, data, task)
        self._routines, self._budget = routines, budget
        ids = [id for routine in routines for id in routine.ids]
        self._places = dict(zip(ids, range(len(ids)), strict=True))
        # Over each client's trainings: their losses, and their mean sample weights.
        self._loss_sums, self._weight_sums = task.start.parameters.new_zeros(2, len(ids))
        self._metrics: Weights = {}  # of client callbacks, from the last training that had any
        self._returned: dict[Routine, tuple[tuple[int, object], Request]] = {}
        self.failures: dict[int, str] = {}

    def losses(self, clients: list[int]) -> Tensor:
        """A weighted mean over each one's trainings, and zero without any."""
        means = torch.where(self._weight_sums == 0, 0, self._loss_sums / self._weight_sums)
        return means[self._indices(clients)]

    def metrics(self, clients: list[int]) -> Weights:
        return {name: values[self._indices(clients)] for name, values in self._metrics.items()}

    @torch.enable_grad()  # scoring, which turns it off, may ask for fine-tuning
    def run(self, may_return_training: bool) -> None:
        answers: dict[Routine, Any] = dict.fromkeys(self._routines)
        for number in count():
            alike: dict[object, dict[Routine, Request]] = defaultdict(dict)
            for routine in sorted(answers, key=lambda routine: routine.ids[0]):
                try:
                    try:
                        asked = routine.steps.send(answers.pop(routine))
                    except StopIteration as end:
                        routine.result = end.value
                        if may_return_training and isinstance(end.value, Training):
                            request, kind = self._checked(routine, end.value)
                            self._returned[routine] = (number, kind), request
                        continue
                    request, kind = self._checked(routine, asked)
                    alike[kind][routine] = request
                except NotCovered:
                    raise
                except Exception as error:
                    raise_device_error(error)
                    self.failures |= dict.fromkeys(routine.ids, Raised.of(error, describe_located))
            if not alike:
                return
            for requests in alike.values():
                answers |= self._answers(number, requests)

    def _checked(self, routine: Routine, training: Training) -> tuple[Request, object]:
        routine.shuffles += not (routine.shuffles and getattr(training, "same_shuffle", False))
        request = Request(routine.ids, routine.stacked, training, routine.shuffles - 1)
        kind = self._requests.kind(request)
        if self._budget:
            self._budget.spend(routine.ids, training, self._requests.recipe(training))
        return request, kind

    def train_returned(self, routines: list[Routine]) -> Iterator[Updates | Failure]:
        """The trainings that these ended with, and the losses over all of their trainings."""
        received, alike = self._task.start.buffers, defaultdict(list)
        for kind, request in (self._returned[each] for each in routines if each in self._returned):
            alike[kind].append(request)
        for (number, _), requests in alike.items():
            frozen = self._requests.frozen(requests[0].training)
            kept = {name: buffer[None] for name, buffer in received.items() if name in frozen}
            for result in self._train(self._task_for(number, requests), requests):
                if isinstance(result, Updates):
                    losses = self.losses(result.clients)
                    result = replace(result, buffers=result.buffers | kept, losses=losses)
                yield result
                del result

    def _task_for(self, number: int, requests: list[Request]) -> Task:
        task = self._requests.task(requests)
        # No run has these seeds, so each training has shuffles and dropout masks of its own.
        seed = task.seed + requests[0].shuffle * 2**256
        return replace(task, seed=seed, recipe=replace(task.recipe, training=number))

    def _train(self, task: Task, requests: list[Request]) -> Iterator[Updates | Failure]:
        like = task.start.parameters
        scales = {id: s for r in requests for id, s in zip(r.ids, scales_of(r), strict=True)}
        is_scaled = any(scale != 1 for scale in scales.values())
        means = {r.ids[0]: w for r in requests if (w := r.training.sample_weights) is not None}
        for result in self._engine.train(task, [id for id in scales if id not in self.failures]):
            if isinstance(result, Failure):
                self.failures[result.client] = result.reason
            else:
                self._note(result, means)
                if is_scaled:
                    factors = [scales[id] for id in result.clients]
                    result = scaled(result, sent(factors, like.device, like.dtype))
            yield result
            del result

    def _note(self, updates: Updates, sample_weights: dict[int, Tensor]) -> None:
        places, weights = self._indices(updates.clients), torch.ones_like(updates.losses)
        for place, id in enumerate(updates.clients if sample_weights else ()):
            if id in sample_weights:
                weights[place] = sample_weights[id].detach().to(weights).mean()
        self._loss_sums[places] += updates.losses
        self._weight_sums[places] += weights
        for name, values in updates.metrics.items():
            self._metrics.setdefault(name, torch.full_like(self._loss_sums, math.nan))[places] = (
                values
            )

    def _answers(self, number: int, requests: dict[Routine, Request]) -> dict[Routine, Weights]:
        """Each routine's trained weights, unless all of its clients have failed."""
        task, ids = (
            self._task_for(number, [*requests.values()]),
            [i for r in requests for i in r.ids],
        )
        moving = {n: p for n, p in trainable(self._model).items() if n not in task.recipe.frozen}
        trained: list[int] = []
        chunks: list[Weights] = []
        for result in self._train(task, [*requests.values()]):
            if isinstance(result, Updates):  # written out at once: the engine reuses its memory
                trained += result.clients
                chunks.append(_written_out(result, trainable(self._model), moving))
            del result
        if not chunks:
            return {}
        places = dict(zip(trained, range(len(trained)), strict=True))
        order = [places.get(id, 0) for id in ids]  # a client that failed has any row
        index = row_index(order, self._device)
        ends = {name: _end_to_end([chunk[name] for chunk in chunks])[index] for name in chunks[0]}
        starts = task.start.named(self._model) | task.own.stacks
        for name in moving:
            ends[name].add_(starts[name])

        answers, first = {}, 0
        for routine, request in requests.items():
            part = slice(first, first + routine.stacked) if routine.stacked else first
            if not all(id in self.failures for id in routine.ids):
                start, frozen = request.training.start, self._requests.frozen(request.training)
                own = own_part(ends, part, is_shared=len(requests) > 1)
                answers[routine] = {
                    name: start[name] if name in frozen else own[name]
                    for name in self._requests.shapes
                }
            first += len(routine.ids)
        return answers

    def _indices(self, clients: list[int]) -> Tensor:
        return sent([self._places[client] for client in clients], self._device)


def _written_out(
    updates: Updates, parameters: Mapping[str, Tensor], wanted: Mapping[str, Tensor]
) -> Weights:
    """The changes of the `wanted` parameters and the ends of all buffers, each `[clients, ...]`."""
    size = len(updates.clients)
    if len(updates.changes) == len(parameters):
        pieces: Sequence[Tensor] = [change.rows(slice(0, size)) for change in updates.changes]
    else:
        pieces = updates.rows().split([each.numel() for each in parameters.values()], dim=1)
    named = dict(zip(parameters, pieces, strict=True))
    buffers = {n: stack.expand(size, *stack.shape[1:]) for n, stack in updates.buffers.items()}
    return {name: named[name].view(size, *each.shape) for name, each in wanted.items()} | buffers


def _end_to_end(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
