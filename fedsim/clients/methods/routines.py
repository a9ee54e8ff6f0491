"""Advancing a method's generators side by side, so that their requests train together."""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.clients.engine import Engine, Failure, Updates
from fedsim.clients.methods.method import ClientView, CohortView, Steps, Training, require_shapes
from fedsim.clients.task import PerClient, Task
from fedsim.data.federation import ClientData
from fedsim.device_errors import raise_device_error
from fedsim.learning.state import ModelState, Weights, trainable
from fedsim.tensors import sent
from fedsim.user_code import Raised, describe_located


class Routine:
    """One call of a method: for one client, or for several whose tensors are stacked."""

    def __init__(self, call: Callable[[Any], Any], view: ClientView | CohortView) -> None:
        self.view = view
        self.ids = list(view.ids) if isinstance(view, CohortView) else [view.id]
        self.stacked = len(self.ids) if isinstance(view, CohortView) else 0
        self.steps = _as_generator(call, view)
        self.result: Weights = {}


def _as_generator(call: Callable[[Any], Any], view: object) -> Steps:
    steps = call(view)
    return (yield from steps) if isinstance(steps, Generator) else steps


def joined(routines: Sequence[Routine], values: Sequence[Tensor], like: Tensor) -> Tensor:
    """`[clients, ...]`, from each routine's value: a stack, or one that its clients share."""
    if not routines[0].stacked:
        return torch.stack([value.detach() for value in values])
    pairs = zip(routines, values, strict=True)
    stacks = [value.detach().expand(routine.stacked, *like.shape) for routine, value in pairs]
    return stacks[0] if len(stacks) == 1 else torch.cat(stacks)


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
    ) -> None:
        self._engine, self._model, self._data, self._task = engine, model, data, task
        self._routines = routines
        self._shapes: Weights = trainable(model) | dict(model.named_buffers())
        ids = [id for routine in routines for id in routine.ids]
        self._places = dict(zip(ids, range(len(ids)), strict=True))
        # Over each client's trainings: their losses, and their mean sample weights.
        self._loss_sums, self._weight_sums = task.start.parameters.new_zeros(2, len(ids))
        self.failures: dict[int, str] = {}

    def losses(self, clients: list[int]) -> Tensor:
        """A weighted mean over each one's trainings, and zero without any."""
        means = torch.where(self._weight_sums == 0, 0, self._loss_sums / self._weight_sums)
        return means[self._indices(clients)]

    @torch.enable_grad()  # scoring, which turns it off, may ask for fine-tuning
    def run(self) -> None:
        answers: dict[Routine, Any] = dict.fromkeys(self._routines)
        while answers:
            alike: dict[object, dict[Routine, Training]] = defaultdict(dict)
            for routine in sorted(answers, key=lambda routine: routine.ids[0]):
                try:
                    request = routine.steps.send(answers.pop(routine))
                    alike[self._kind(request, routine)][routine] = request
                except StopIteration as end:
                    routine.result = end.value
                except Exception as error:
                    raise_device_error(error)
                    self.failures |= dict.fromkeys(routine.ids, Raised.of(error, describe_located))
            for requests in alike.values():
                answers |= self._train(requests)

    def _kind(self, request: Training, routine: Routine) -> object:
        """Requests of one kind can share a task. Raises if this one makes no sense."""
        if not isinstance(request, Training):
            raise TypeError(f"a method must yield a Training, not a {type(request).__name__}")
        correction, parameters = request.correction or {}, trainable(self._model)
        require_shapes("start", request.start, self._shapes, routine.stacked)
        named = {name: p for name, p in parameters.items() if name in correction}
        require_shapes("correction", correction, named, routine.stacked)
        if (weights := request.sample_weights) is not None:
            if routine.stacked:
                raise ValueError("sample_weights are one client's. Write fit, not fit_cohort")
            if weights.shape != ((rows := int(self._data.sizes[routine.ids[0]])),):
                raise ValueError(f"sample_weights has shape {tuple(weights.shape)}, not ({rows},)")
        return request.epochs, request.lr, frozenset(correction)

    def _train(self, requests: dict[Routine, Training]) -> dict[Routine, Weights]:
        """Each routine's trained weights, unless all of its clients have failed."""
        ids = [id for routine in requests for id in routine.ids]
        task = self._task_for(requests, dict(zip(ids, range(len(ids)), strict=True)))
        chunks = []
        for result in self._engine.train(task, [id for id in ids if id not in self.failures]):
            if isinstance(result, Failure):
                self.failures[result.client] = result.reason
            else:  # written out at once, since the engine reuses a chunk's memory
                chunks.append((result.clients, result.rows(), _each(result), result.losses))
            del result
        if not chunks:
            return {}
        trained, rows, buffers, losses = zip(*chunks, strict=True)
        places = {id: place for place, id in enumerate(id for part in trained for id in part)}
        order = [places.get(id, 0) for id in ids]  # a client that failed has any row
        is_in_order = order == list(range(len(places)))
        index = slice(None) if is_in_order else sent(order, self._data.device)

        def in_order(parts: Sequence[Tensor]) -> Tensor:
            return (parts[0] if len(parts) == 1 else torch.cat(list(parts)))[index]

        starts, parameters = task.start.named(self._model) | task.own.stacks, trainable(self._model)
        pieces = in_order(rows).split([p.numel() for p in parameters.values()], dim=1)
        ends = {
            name: piece.view(len(ids), *p.shape) + starts[name]
            for (name, p), piece in zip(parameters.items(), pieces, strict=True)
        } | {name: in_order([part[name] for part in buffers]) for name in buffers[0]}
        self._add_losses(requests, ids, in_order(losses))

        answers, first = {}, 0
        for routine in requests:
            part = slice(first, first + routine.stacked) if routine.stacked else first
            if not all(id in self.failures for id in routine.ids):
                answers[routine] = own_part(ends, part, is_shared=len(requests) > 1)
            first += len(routine.ids)
        return answers

    def _add_losses(
        self, requests: dict[Routine, Training], ids: list[int], losses: Tensor
    ) -> None:
        places, weights = self._indices(ids), torch.ones_like(losses)
        for place, request in enumerate(requests.values()):
            if request.sample_weights is not None:
                weights[place] = request.sample_weights.detach().mean()
        self._loss_sums.index_add_(0, places, losses)
        self._weight_sums.index_add_(0, places, weights)

    def _indices(self, clients: list[int]) -> Tensor:
        return sent([self._places[client] for client in clients], self._data.device)

    def _task_for(self, requests: dict[Routine, Training], places: dict[int, int]) -> Task:
        routines, first, recipe = list(requests), next(iter(requests.values())), self._task.recipe

        def stacks(entries: list[Weights], names: list[str]) -> PerClient:
            values = {name: [each[name] for each in entries] for name in names}
            return PerClient(
                places, {n: joined(routines, values[n], self._shapes[n]) for n in names}
            )

        # What every client passed on untouched stays shared, which the batched engine exploits.
        starts = [request.start for request in requests.values()]
        differing = [
            name
            for name, value in first.start.items()
            if value.shape != self._shapes[name].shape or any(s[name] is not value for s in starts)
        ]
        own = stacks(starts, differing)
        start = first.start | {name: stack[0] for name, stack in own.stacks.items()}
        corrections = [request.correction or {} for request in requests.values()]
        if first.epochs:
            recipe = replace(recipe, epochs=first.epochs, steps=None)
        return replace(
            self._task,
            start=ModelState.from_named(self._model, start),
            recipe=recipe.with_lr(first.lr),
            own=own,
            corrections=stacks(corrections, list(corrections[0])),
            weights=self._sample_weights(requests),
        )

    def _sample_weights(self, requests: dict[Routine, Training]) -> Tensor | None:
        given = {
            r.ids[0]: w for r, each in requests.items() if (w := each.sample_weights) is not None
        }
        if not given:
            return None
        own, like = self._data.weights, self._task.start.parameters
        weights = (
            like.new_ones(len(self._data.examples)) if own is None else own.to(like, copy=True)
        )
        for id, values in given.items():
            weights[sent(self._data.rows_of(id), like.device)] *= values.detach()
        return weights


def _each(updates: Updates) -> Weights:
    count = len(updates.clients)
    return {name: stack.expand(count, *stack.shape[1:]) for name, stack in updates.buffers.items()}
