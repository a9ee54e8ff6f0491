"""An engine that runs a client method on top of another engine.

The clients' generators advance side by side, so that their requests train together.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.clients.engine import DenseChange, Engine, Failure, Updates
from fedsim.clients.loop import holding_frozen
from fedsim.clients.methods.method import ClientView, Method, Steps, Training, require_shapes
from fedsim.clients.methods.server_side import as_buffers, server_state_in
from fedsim.clients.states import ClientStates
from fedsim.clients.task import Task, batch_sizes, needs_two_rows
from fedsim.data.federation import ClientData
from fedsim.device_errors import raise_device_error
from fedsim.errors import describe
from fedsim.learning.batches import Criterion, example_losses
from fedsim.learning.optimizers import by_parameter
from fedsim.learning.state import ModelState, Weights, trainable
from fedsim.tensors import Downloads, sent
from fedsim.user_code import describe_located
from fedsim.vmap.program import reparametrized

_OWNER = "method"
_COPIES = 6  # of the model, that a method and the engine are taken to hold for a client
_BATCH_SIZE = 500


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


class MethodEngine:
    def __init__(
        self,
        method: Method,
        engine: Engine,
        model: nn.Module,
        data: ClientData,
        server_model: nn.Module,
        criterion: Criterion,
        states: ClientStates,
        chunk_bytes: int,
    ) -> None:
        """`engine` trains `model` on `data`. `server_model` is as it starts, and after that only
        its names and shapes are read.
        """
        self.name = engine.name
        self._method = method
        self._engine = engine
        self._model = model
        self._data = data
        self._layout = server_model
        self._criterion = criterion
        self._states = states
        is_built_in = type(method).__module__.startswith(f"{__package__}.")
        self._exposed_models = () if is_built_in else (server_model, model)
        initial = ModelState.of(server_model)
        self._initial = initial.named(server_model)
        self._chunk_size = max(1, chunk_bytes // (_COPIES * initial.parameters.nbytes))

    def train(self, task: Task, clients: Sequence[int]) -> Iterator[Updates | Failure]:
        states = Downloads[tuple[int, Weights]](task.start.parameters)
        for client, result in self._run(self._method.fit, task, clients):
            outcome = result if isinstance(result, Failure) else self._finish(task, client, result)
            if isinstance(outcome, Updates):
                self._keep(states.add((client.id, client.state)))
            yield outcome
        self._keep(states.rest())

    def personalize(
        self, task: Task, clients: Sequence[int]
    ) -> Iterator[tuple[int, Weights] | Failure]:
        """For each client, the entries in which its own model differs. Its state stays as it is."""
        for client, result in self._run(self._method.personalize, task, clients):
            if isinstance(result, Failure):
                yield result
            else:
                weights = result.weights.items()
                yield client.id, {n: t for n, t in weights if t is not client.received[n]}

    def _run(
        self, routine: Routine, task: Task, clients: Sequence[int]
    ) -> Iterator[tuple[ClientView, Result | Failure]]:
        data, model = self._data, self._model
        received, fold = task.start.named(self._layout), needs_two_rows(model)
        optimizers = by_parameter(task.recipe.optimizer, model)
        by_size = sorted(clients, key=lambda client: (-data.sizes[client], client))
        for first in range(0, len(by_size), self._chunk_size):
            views = {
                id: ClientView(
                    id=id,
                    round=task.round,
                    examples=int(data.sizes[id]),
                    steps=len(batch_sizes(int(data.sizes[id]), task.recipe, fold)),
                    optimizers=dict(optimizers),
                    initial=dict(self._initial),
                    received=dict(received),
                    server_state=server_state_in(task.start.buffers),
                    state=self._states.get(id, _OWNER, data.device),
                    losses=partial(self._losses, id),
                )
                for id in by_size[first : first + self._chunk_size]
            }
            with holding_frozen("client.method", *self._exposed_models):
                results = self._side_by_side(routine, task, views)
            for id, result in results.items():
                views[id].received = received  # in case the method changed its dict
                yield views[id], self._checked(id, result)

    def _checked(self, id: int, result: Result | Failure) -> Result | Failure:
        try:
            if isinstance(result, Result):
                require_shapes("what the method returns", result.weights, self._initial)
        except (TypeError, ValueError) as error:
            return Failure(id, describe(error))
        return result

    def _finish(self, task: Task, client: ClientView, result: Result) -> Updates | Failure:
        shapes = server_state_in(task.start.buffers)
        try:
            require_shapes("client.report", client.report, shapes)
            if not all(type(n) is str and torch.is_tensor(t) for n, t in client.state.items()):
                raise TypeError("client.state may hold only named tensors")
        except (TypeError, ValueError) as error:
            return Failure(client.id, describe(error))
        end = ModelState.from_named(self._layout, result.weights)
        update = end.parameters - task.start.parameters
        buffers = {n: b[None] for n, b in (end.buffers | as_buffers(client.report)).items()}
        losses = update.new_zeros(1) + result.loss
        return Updates([client.id], [DenseChange(update[None])], buffers, losses)

    def _keep(self, states: Iterable[tuple[int, Weights]]) -> None:
        # The server sets aside an update that is not finite, and such a state would never recover.
        for client, state in states:
            if not any(tensor.sum().isnan() for tensor in state.values()):
                self._states.put(client, _OWNER, state)

    @torch.no_grad()
    def _losses(self, client: int, weights: Weights) -> Tensor:
        data, model = self._data, self._model.eval()
        rows, losses = data.rows_of(client), []
        with reparametrized(model, dict(weights)):
            for first in range(0, len(rows), _BATCH_SIZE):
                x, y = data.read(rows[first : first + _BATCH_SIZE])
                losses.append(example_losses(self._criterion, model(x), y))
        return torch.cat(losses)

    @torch.enable_grad()  # scoring, which turns it off, may ask for fine-tuning
    def _side_by_side(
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
        parameters, correction = trainable(self._model), request.correction or {}
        require_shapes("start", request.start, parameters | dict(self._model.named_buffers()))
        require_shapes(
            "correction", correction, {n: p for n, p in parameters.items() if n in correction}
        )
        weights, rows = request.sample_weights, int(self._data.sizes[client])
        if weights is not None and weights.shape != (rows,):
            raise ValueError(f"sample_weights has shape {tuple(weights.shape)}, not ({rows},)")
        return request.epochs, request.lr, frozenset(correction)

    def _train(
        self, task: Task, requests: dict[int, Training], results: dict[int, Result]
    ) -> Iterator[tuple[int, Any]]:
        """Each client's trained weights, or its failure."""
        for outcome in self._engine.train(self._task(task, requests), list(requests)):
            if isinstance(outcome, Failure):
                yield outcome.client, outcome
                continue
            for index, id in enumerate(outcome.clients):
                request, result = requests[id], results[id]
                buffers = outcome.buffers_of(index)
                change = ModelState(outcome.of(index), buffers).named(self._model)
                trained = {n: change[n] + request.start[n] for n in trainable(self._model)}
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
            start=ModelState.from_named(self._model, first.start),
            recipe=recipe.with_lr(first.lr),
            own={id: {n: r.start[n].detach() for n in differing} for id, r in requests.items()},
            corrections={id: request.correction or {} for id, request in requests.items()},
            weights=self._sample_weights(requests, task.start.parameters),
        )

    def _sample_weights(self, requests: dict[int, Training], like: Tensor) -> Tensor | None:
        given = {id: w for id, r in requests.items() if (w := r.sample_weights) is not None}
        if not given:
            return None
        own = self._data.weights
        weights = (
            like.new_ones(len(self._data.examples)) if own is None else own.to(like, copy=True)
        )
        for id, values in given.items():
            weights[sent(self._data.rows_of(id), like.device)] *= values.detach()
        return weights


def _as_generator(routine: Routine, client: ClientView) -> Steps:
    steps = routine(client)
    return (yield from steps) if isinstance(steps, Generator) else steps
