"""Running many clients' generators side by side, so that their requests train together."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.clients.engine import Engine, Failure
from fedsim.clients.methods.method import ClientView, Steps, Training
from fedsim.clients.task import Task
from fedsim.data.federation import ClientData
from fedsim.device_errors import raise_device_error
from fedsim.learning.state import ModelState, Weights, trainable
from fedsim.tensors import sent
from fedsim.user_code import describe_located

Routine = Callable[[ClientView], Steps | Weights]


@dataclass
class Result:
    weights: Weights = field(default_factory=dict)  # what the routine returned
    loss_sum: Tensor | float = 0.0
    weight_sum: Tensor | float = 0.0  # of each training's mean sample weight

    @property
    def loss(self) -> Tensor | float:
        """A weighted mean over all its trainings."""
        return self.loss_sum / self.weight_sum if torch.is_tensor(self.loss_sum) else 0.0


@dataclass(frozen=True)
class Lockstep:
    engine: Engine
    model: nn.Module  # the one that the engine trains
    data: ClientData

    @torch.enable_grad()  # scoring, which turns it off, may ask for fine-tuning
    def run(
        self, routine: Routine, task: Task, clients: Mapping[int, ClientView]
    ) -> dict[int, Result | Failure]:
        results = {id: Result() for id in clients}
        failures: dict[int, Failure] = {}
        running = {id: _as_generator(routine, client) for id, client in clients.items()}
        answers: dict[int, Any] = dict.fromkeys(clients)
        while answers:
            alike: dict[object, dict[int, Training]] = defaultdict(dict)
            for id, answer in sorted(answers.items()):
                try:
                    request = running[id].send(answer)
                    alike[self._kind(request, id)][id] = request
                except StopIteration as end:
                    results[id].weights = end.value
                except Exception as error:
                    raise_device_error(error)
                    failures[id] = Failure(id, describe_located(error))
            answers = {}
            for requests in alike.values():
                for id, outcome in self._train(task, requests, results):
                    (failures if isinstance(outcome, Failure) else answers)[id] = outcome
        return {**results, **failures}

    def _kind(self, request: Training, client: int) -> object:
        """Requests of one kind can share a task. Raises if this one makes no sense."""
        if not isinstance(request, Training):
            raise TypeError(f"a method must yield a Training, not a {type(request).__name__}")
        parameters, correction = trainable(self.model), request.correction or {}
        require_shapes("start", request.start, parameters | dict(self.model.named_buffers()))
        require_shapes(
            "correction", correction, {n: p for n, p in parameters.items() if n in correction}
        )
        weights, rows = request.sample_weights, int(self.data.sizes[client])
        if weights is not None and weights.shape != (rows,):
            raise ValueError(f"sample_weights has shape {tuple(weights.shape)}, not ({rows},)")
        return request.epochs, request.lr, frozenset(correction)

    def _train(
        self, task: Task, requests: dict[int, Training], results: dict[int, Result]
    ) -> Iterator[tuple[int, Any]]:
        """Each client's trained weights, or its failure."""
        for outcome in self.engine.train(self._task(task, requests), list(requests)):
            if isinstance(outcome, Failure):
                yield outcome.client, outcome
                continue
            for index, id in enumerate(outcome.clients):
                request, result = requests[id], results[id]
                buffers = outcome.buffers_of(index)
                change = ModelState(outcome.of(index), buffers).named(self.model)
                trained = {n: change[n] + request.start[n] for n in trainable(self.model)}
                result.loss_sum += outcome.losses[index]
                result.weight_sum += 1 if (w := request.sample_weights) is None else w.mean()
                yield id, trained | buffers

    def _task(self, task: Task, requests: dict[int, Training]) -> Task:
        first, recipe = next(iter(requests.values())), task.recipe
        # What every client passed on untouched stays shared, which the batched engine exploits.
        differing = [
            name
            for name, value in first.start.items()
            if any(request.start[name] is not value for request in requests.values())
        ]
        if first.epochs:
            recipe = replace(recipe, epochs=first.epochs, steps=None)
        return replace(
            task,
            start=ModelState.from_named(self.model, first.start),
            recipe=recipe.with_lr(first.lr),
            own={id: {n: r.start[n].detach() for n in differing} for id, r in requests.items()},
            corrections={id: request.correction or {} for id, request in requests.items()},
            weights=self._sample_weights(requests, task.start.parameters),
        )

    def _sample_weights(self, requests: dict[int, Training], like: Tensor) -> Tensor | None:
        given = {id: w for id, r in requests.items() if (w := r.sample_weights) is not None}
        if not given:
            return None
        own = self.data.weights
        weights = like.new_ones(len(self.data.examples)) if own is None else own.to(like, copy=True)
        for id, values in given.items():
            weights[sent(self.data.rows_of(id), like.device)] *= values.detach()
        return weights


def require_shapes(what: str, given: Any, like: Mapping[str, Tensor]) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} should be a dict of tensors, not a {type(given).__name__}")
    if odd := given.keys() ^ like.keys():
        raise ValueError(f"{what} {'lacks' if min(odd) in like else 'has an unknown'} {min(odd)!r}")
    for name, tensor in like.items():
        if not torch.is_tensor(given[name]) or given[name].shape != tensor.shape:
            raise ValueError(f"{what}[{name!r}] should be a tensor of shape {tuple(tensor.shape)}")


def _as_generator(routine: Routine, client: ClientView) -> Steps:
    steps = routine(client)
    return (yield from steps) if isinstance(steps, Generator) else steps
