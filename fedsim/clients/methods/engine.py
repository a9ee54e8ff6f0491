"""An engine that runs a client method on top of another engine."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.clients.engine import Change, DenseChange, Engine, Failure, NoChange, Updates
from fedsim.clients.extra_loss import recording
from fedsim.clients.loop import holding_frozen
from fedsim.clients.methods.method import (
    ClientView,
    CohortView,
    Method,
    Training,
    fits_cohorts,
    layer_of,
    require_shapes,
)
from fedsim.clients.methods.requests import joined
from fedsim.clients.methods.routines import Routine, SideBySide, own_part
from fedsim.clients.methods.server_side import initial_state
from fedsim.clients.methods.step_budget import StepBudget, refuse
from fedsim.clients.states import ClientStates
from fedsim.clients.task import Task, batch_sizes, needs_two_rows
from fedsim.data.federation import ClientData
from fedsim.dpsgd.steps import Planner
from fedsim.errors import RunError
from fedsim.learning.batches import Criterion, example_losses
from fedsim.learning.optimizers import by_parameter
from fedsim.learning.reported import check_names
from fedsim.learning.state import ModelState, Weights, trainable
from fedsim.tensors import Downloads, row_index, sent
from fedsim.user_code import Raised
from fedsim.vmap.program import reparametrized

_OWNER = "method"
_COPIES = 6  # of the model, that a method and the engine are taken to hold for a client
_BATCH_SIZE = 500
_REFUSED = partial(refuse, "it reads the losses or features of a client's rows")
_CPU = torch.device("cpu")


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
        is_private: bool,
        dp_sgd: Planner | None,
    ) -> None:
        """`engine` trains `model` on `data`. `server_model` is as it starts, and after that only
        its names and shapes are read.
        """
        self.name = engine.name
        self._method, self._engine, self._dp_sgd = method, engine, dp_sgd
        self._model, self._data, self._criterion = model, data, criterion
        self._layout, self._states, self._room = server_model, states, chunk_bytes
        is_built_in = type(method).__module__.startswith(f"{__package__}.")
        self._exposed_models = () if is_built_in else (server_model, model)
        self._is_built_in, self._first_model = is_built_in, (initial := ModelState.of(server_model))
        self._initial = initial.named(server_model)
        self._chunk_size = max(1, chunk_bytes // (_COPIES * initial.parameters.nbytes))
        self._fits_cohorts = fits_cohorts(method)
        if is_built_in and not inspect.isgeneratorfunction(method.fit_cohort):
            self._chunk_size = data.num_clients  # it gets no weights back, so it holds none
        self._first_state: Weights = {}
        if self._fits_cohorts:
            self._first_state = initial_state(method.client_state, server_model, data.device)
        # Code that sees several clients at once could let one change another's update.
        self._cohort_size = 1 if is_private and not is_built_in else self._chunk_size

    def train(self, task: Task, clients: Sequence[int]) -> Iterator[Updates | Failure]:
        downloads = Downloads[tuple[int, Weights]](task.start.parameters)
        task, check = self._lent(task)
        for chunk in self._chunks(clients):
            if self._fits_cohorts:
                views = self._cohort_views(task, chunk)
                routines = [Routine(self._method.fit_cohort, view) for view in views]
            else:
                routines = [Routine(self._method.fit, each) for each in self._views(task, chunk)]
            runner = self._run(task, routines, in_round=True)
            check()
            done = [each for each in routines if self._is_usable(each, task, runner.failures)]
            yield from (Failure(*entry) for entry in runner.failures.items())
            if done:
                yield from self._finish(task, done, runner, downloads)
        self._keep(downloads.rest())

    def personalize(
        self, task: Task, clients: Sequence[int]
    ) -> Iterator[tuple[int, Weights] | Failure]:
        """For each client, the entries in which its own model differs. Its state stays as it is."""
        task, check = self._lent(task)
        for chunk in self._chunks(clients):
            received = task.start.named(self._layout)
            views = self._views(task, chunk, received)
            routines = [Routine(self._method.personalize, view) for view in views]
            failures = self._run(task, routines, in_round=False).failures
            check()
            for routine in routines:
                if self._is_usable(routine, None, failures):
                    weights = routine.result.items()
                    yield routine.ids[0], {n: t for n, t in weights if t is not received[n]}
            yield from (Failure(*entry) for entry in failures.items())

    def _lent(self, task: Task) -> tuple[Task, Callable[[], None]]:
        """A user's method gets copies, and a check that it has left them alone. An edit would
        reach the server's model with no clip or noise, and the other clients too.
        """
        if self._is_built_in:
            return task, lambda: None
        originals = task.start, self._first_model
        start, initial = copies = copy.deepcopy(originals)
        self._initial = initial.named(self._layout)

        def check() -> None:
            if not all(map(ModelState.is_identical, copies, originals)):
                raise RunError(
                    "client.method: it changed client.received, initial or server_state in place, "
                    "and all clients share those. Clone a tensor before you change it."
                )

        return replace(task, start=start), check

    def _chunks(self, clients: Sequence[int]) -> Iterator[list[int]]:
        if self._fits_cohorts:
            self._states.move_to_table(_OWNER)
        sizes = dict(zip(clients, self._data.units[list(clients)].tolist(), strict=True))
        by_size = sorted(sorted(clients), key=sizes.__getitem__, reverse=True)
        for first in range(0, len(by_size), self._chunk_size):
            yield by_size[first : first + self._chunk_size]

    def _run(self, task: Task, routines: list[Routine], in_round: bool) -> SideBySide:
        budget = StepBudget(self._dp_sgd, is_charged=in_round) if self._dp_sgd else None
        runner = SideBySide(self._engine, self._model, self._data, task, routines, budget)
        with holding_frozen("client.method", *self._exposed_models):
            runner.run(may_return_training=in_round)
        return runner

    def _views(
        self, task: Task, chunk: list[int], received: Weights | None = None
    ) -> Iterator[ClientView]:
        received, device = received or task.start.named(self._layout), self._data.device
        optimizers = by_parameter(task.recipe.optimizer, self._model)
        for id, examples, steps in zip(chunk, *self._sizes(task, chunk), strict=True):
            if not self._fits_cohorts:
                state = self._states.get(id, _OWNER, device)
            elif id in self._states.table.places:
                state = {n: sent(t[0], device) for n, t in self._states.table.get([id]).items()}
            else:
                state = {name: tensor.clone() for name, tensor in self._first_state.items()}
            yield ClientView(
                id=id,
                round=task.round,
                examples=examples,
                steps=steps,
                optimizers=dict(optimizers),
                initial=dict(self._initial),
                received=dict(received),
                server_state=dict(task.start.method),
                state=state,
                losses=_REFUSED if self._dp_sgd else partial(self._losses, id),
                features=_REFUSED if self._dp_sgd else partial(self._features, id),
            )

    def _cohort_views(self, task: Task, chunk: list[int]) -> Iterator[CohortView]:
        received, states = task.start.named(self._layout), self._stacked_states(chunk)
        optimizers = by_parameter(task.recipe.optimizer, self._model)
        examples, steps = self._sizes(task, chunk)
        for first in range(0, len(chunk), self._cohort_size):
            part = slice(first, first + self._cohort_size)
            yield CohortView(
                ids=chunk[part],
                round=task.round,
                examples=examples[part],
                steps=steps[part],
                optimizers=dict(optimizers),
                initial=dict(self._initial),
                received=dict(received),
                server_state=dict(task.start.method),
                state=own_part(states, part, is_shared=len(chunk) > self._cohort_size),
            )

    def _sizes(self, task: Task, chunk: list[int]) -> tuple[list[int], list[int]]:
        """Each client's examples, and the steps that a training takes."""
        examples, fold = self._data.units[chunk].tolist(), needs_two_rows(self._model)
        if self._dp_sgd:
            return examples, [self._dp_sgd.steps(client, task.recipe) for client in chunk]
        steps = {count: len(batch_sizes(count, task.recipe, fold)) for count in set(examples)}
        return examples, [steps[count] for count in examples]

    def _stacked_states(self, chunk: list[int]) -> Weights:
        if not (first := self._first_state):
            return {}
        table, device = self._states.table, self._data.device
        new = [client for client in chunk if client not in table.places]
        size = (len(table.places) + len(new)) * sum(tensor.nbytes for tensor in first.values())
        table.move(place := device if size <= self._room else _CPU)
        table.put(new, {n: t.to(place).expand(len(new), *t.shape) for n, t in first.items()})
        return {name: sent(stack, device) for name, stack in table.get(chunk).items()}

    def _is_usable(self, routine: Routine, task: Task | None, failures: dict[int, str]) -> bool:
        """With a `task`, what is sent and kept is checked too."""
        view, count = routine.view, routine.stacked
        if all(id in failures for id in routine.ids):
            return False
        try:
            is_training = task and isinstance(routine.result, Training)
            weights = routine.result.start if is_training else routine.result
            require_shapes("what the method returns", weights, self._initial, count)
            if task is None:
                return True
            require_shapes("client.report", view.report, task.start.method, count)
            view.metrics = _checked_metrics(view.metrics, len(routine.ids), task.start.parameters)
            if count:
                require_shapes("cohort.state", view.state, self._first_state, count)
            elif not all(type(n) is str and torch.is_tensor(t) for n, t in view.state.items()):
                raise TypeError("client.state may hold only named tensors")
        except (TypeError, ValueError) as error:
            failures |= dict.fromkeys(routine.ids, Raised.of(error))
            return False
        return True

    def _finish(
        self, task: Task, done: list[Routine], runner: SideBySide, downloads: Downloads
    ) -> Iterator[Updates | Failure]:
        """A client's state is kept only once its update is there."""
        routine_of = {id: routine for routine in done for id in routine.ids}
        views, places = [each.view for each in done], {id: at for at, id in enumerate(routine_of)}

        def stacked(parts: list[Weights], like: Weights) -> Weights:
            return {n: joined(done, [part[n] for part in parts], t) for n, t in like.items()}

        reports = stacked([view.report for view in views], task.start.method)
        states = stacked([view.state for view in views], self._first_state)
        nothing = task.start.parameters.new_full((), math.nan)
        names = {name: nothing for view in views for name in view.metrics}
        metrics = stacked([names | view.metrics for view in views], names)

        for result in chain(self._written_out(task, done, runner), runner.train_returned(done)):
            if isinstance(result, Updates):
                clients = result.clients
                index = row_index([places[id] for id in clients], self._data.device)
                own = partial(_rows, index=index)
                if self._fits_cohorts:
                    self._keep_stacked(clients, own(states))
                else:
                    for id in clients:
                        self._keep(downloads.add((id, routine_of[id].view.state)))
                told = runner.metrics(clients) | own(metrics)
                result = replace(result, reports=own(reports), metrics=told)
            yield result
            del result

    def _written_out(
        self, task: Task, done: list[Routine], runner: SideBySide
    ) -> Iterator[Updates]:
        """Of the routines that returned weights, but for clients that failed inside a cohort."""
        if not (routines := [each for each in done if not isinstance(each.result, Training)]):
            return
        ids = [id for routine in routines for id in routine.ids]
        kept = [place for place, id in enumerate(ids) if id not in runner.failures]
        index, clients = row_index(kept, self._data.device), [ids[place] for place in kept]
        start = task.start.named(self._layout)

        def ends(name: str) -> Tensor:
            values = [each.result[name] for each in routines]
            return joined(routines, values, start[name])[index]

        changes: list[Change] = [
            NoChange(start[name], len(clients))
            if all(each.result[name].is_set_to(start[name]) for each in routines)
            else DenseChange((ends(name) - start[name]).reshape(len(clients), -1))
            for name in trainable(self._layout)
        ]
        buffers = {name: ends(name) for name, _ in self._layout.named_buffers()}
        yield Updates(clients, changes, buffers, runner.losses(clients))

    # The server sets aside an update that is not finite, and such a state would never recover.

    def _keep(self, states: Iterable[tuple[int, Weights]]) -> None:
        for client, state in states:
            if not any(tensor.sum().isnan() for tensor in state.values()):
                self._states.put(client, _OWNER, state)

    def _keep_stacked(self, clients: list[int], states: Weights) -> None:
        if not states:
            return
        sums = [stack.reshape(len(stack), -1).sum(dim=1).isnan() for stack in states.values()]
        is_bad = torch.stack(sums).any(dim=0)
        if not is_bad.is_cpu or is_bad.any():
            for name, old in self._states.table.get(clients).items():
                wanted = is_bad.view(-1, *[1] * (old.ndim - 1))
                states[name] = torch.where(wanted, sent(old, wanted.device), states[name])
        self._states.table.put(clients, states)

    @torch.no_grad()
    def _losses(self, client: int, weights: Weights) -> Tensor:
        batches = self._predictions(client, weights)
        return torch.cat([example_losses(self._criterion, *batch) for batch in batches])

    @torch.no_grad()
    def _features(
        self, client: int, weights: Weights, layer: str | None = None
    ) -> tuple[Tensor, Tensor]:
        with recording(self._model, layer_of(self._model, layer)) as take:
            features, labels = zip(
                *((take(), y) for _, y in self._predictions(client, weights)), strict=True
            )
        return torch.cat(features), torch.cat(labels)

    def _predictions(self, client: int, weights: Weights) -> Iterator[tuple[Any, Tensor]]:
        rows, model = self._data.rows_of(client), self._model.eval()
        for first in range(0, len(rows), _BATCH_SIZE):
            x, y = self._data.read(rows[first : first + _BATCH_SIZE])
            with reparametrized(model, dict(weights)):
                prediction = model(x)
            yield prediction, y


def _rows(stacks: Weights, index: slice | Tensor) -> Weights:
    return {name: stack[index] for name, stack in stacks.items()}


def _checked_metrics(metrics: dict[str, Any], clients: int, like: Tensor) -> Weights:
    """Each as one value, or as one for each of several clients."""
    check_names(metrics)
    found = {}
    for name, value in metrics.items():
        try:
            values = sent(value, like.device, like.dtype).detach().squeeze()
        except (TypeError, ValueError):
            values = None
        if values is None or values.shape not in ((), (clients,)):
            raise ValueError(f"metrics[{name!r}] should be a number, or one for each client")
        found[name] = values
    return found
