"""An engine that runs a client method on top of another engine."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fedsim.clients.engine import DenseChange, Failure, Updates
from fedsim.clients.frozen import holding_frozen
from fedsim.clients.methods.lockstep import Lockstep, Result, Routine, require_shapes
from fedsim.clients.methods.method import ClientView, Method
from fedsim.clients.methods.server_side import as_buffers, server_state_in
from fedsim.clients.schedule import batch_sizes, needs_two_rows
from fedsim.clients.states import ClientStates
from fedsim.clients.task import Task
from fedsim.errors import describe
from fedsim.learning.batches import Criterion, example_losses
from fedsim.learning.optimizers.configs import by_parameter
from fedsim.learning.state import ModelState, Weights
from fedsim.tensors import Downloads
from fedsim.vmap.swapping import swapped

_KEEPER = "method"
_COPIES = 6  # of the model, that a method and the engine are taken to hold for a client
_BATCH_SIZE = 500


class MethodEngine:
    def __init__(
        self,
        method: Method,
        lockstep: Lockstep,
        server_model: nn.Module,
        criterion: Criterion,
        states: ClientStates,
        chunk_bytes: int,
    ) -> None:
        """`server_model` is as it starts. After that, only its names and shapes are read."""
        self.name = lockstep.engine.name
        self._method = method
        self._lockstep = lockstep
        self._layout = server_model
        self._criterion = criterion
        self._states = states
        is_built_in = type(method).__module__.startswith(f"{__package__}.")
        self._within_reach = () if is_built_in else (server_model, lockstep.model)
        initial = ModelState.of(server_model)
        self._initial = initial.named(server_model)
        self._room = max(1, chunk_bytes // (_COPIES * initial.parameters.nbytes))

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
        data, model = self._lockstep.data, self._lockstep.model
        received, fold = task.start.named(self._layout), needs_two_rows(model)
        optimizers = by_parameter(task.recipe.optimizer, model)
        by_size = sorted(clients, key=lambda client: (-data.sizes[client], client))
        for first in range(0, len(by_size), self._room):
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
                    state=self._states.get(id, _KEEPER, data.device),
                    losses=partial(self._losses, id),
                )
                for id in by_size[first : first + self._room]
            }
            with holding_frozen("client.method", *self._within_reach):
                results = self._lockstep.run(routine, task, views)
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
                self._states.put(client, _KEEPER, state)

    @torch.no_grad()
    def _losses(self, client: int, weights: Weights) -> Tensor:
        data, model = self._lockstep.data, self._lockstep.model.eval()
        rows, losses = data.rows_of(client), []
        with swapped(model, dict(weights)):
            for first in range(0, len(rows), _BATCH_SIZE):
                x, y = data.read(rows[first : first + _BATCH_SIZE])
                losses.append(example_losses(self._criterion, model(x), y))
        return torch.cat(losses)
