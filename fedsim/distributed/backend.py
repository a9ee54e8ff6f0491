"""A round's training, dealt out by rank 0 and done by all. Tensors travel on the CPU."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.clients.engine import Failure, Updates, row_of, shared
from fedsim.clients.task import Recipe
from fedsim.distributed import group
from fedsim.dpsgd.norms import squared_norms
from fedsim.learning.state import ModelState
from fedsim.preparation.clients import Clients
from fedsim.randomness import seeded_globals, stream
from fedsim.rounds.aggregators import WeightedMean
from fedsim.rounds.records import Assignment

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Order:
    assignment: Assignment
    states: dict[str, Any]  # its clients'
    privacy: dict[str, Any]  # the plan's state. Its arrays are sent only once
    may_merge: bool


@dataclass(frozen=True)
class _Share:
    """One update that stands for each of some clients: their mean, or the only one's own."""

    clients: list[int]
    update: ModelState  # whose parameters are changes, and whose other tensors are ends
    losses: list[float]
    metrics: dict[str, list[float]]

    def on(self, device: torch.device) -> Updates:
        update = self.update.to(device)
        new = update.parameters.new_tensor
        return Updates(
            self.clients,
            [_SharedChange(update.parameters, len(self.clients))],
            shared(update.buffers),
            new(self.losses),
            shared(update.method),
            {name: new(values) for name, values in self.metrics.items()},
        )


@dataclass(frozen=True)
class _SharedChange:
    values: Tensor
    count: int

    def rows(self, part: slice) -> Tensor:
        return self.values.expand(self.count, -1)[part]

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self.values.where(weights.any(), 0) * weights.sum()

    def magnitudes(self) -> Tensor:
        return self.values.norm(1).expand(self.count)

    def squared_norms(self) -> Tensor:
        return squared_norms(self.values[None]).expand(self.count)


class RanksBackend:
    """Rank 0's. The other ranks `follow`."""

    def __init__(self, clients: Clients, ranks: int, may_merge: bool) -> None:
        self.ranks, self.dropped = ranks, 0
        self.is_between_rounds = True
        self._clients, self._may_merge = clients, may_merge
        self._has_sent_arrays = False

    def present(self, round: int, clients: list[int]) -> list[int]:
        present = self._clients.backend.present(round, clients)
        self.dropped = len(clients) - len(present)
        return present

    def train(self, assignments: Sequence[Assignment]) -> Iterator[Updates | Failure]:
        local, states = self._clients.backend, self._clients.plan.states
        for whole in assignments:
            sizes, device = local.sizes[whole.clients], whole.start.parameters.device
            own, *others = split_by_work(whole.clients, sizes, local.recipe, self.ranks)
            sent, plan = replace(whole, start=whole.start.to(_CPU)), self._plan_state()
            orders = [
                _Order(replace(sent, clients=each), states.of_clients(each), plan, self._may_merge)
                for each in others
            ]
            self.is_between_rounds = False
            group.scatter([None, *orders])
            yield from local.train([replace(whole, clients=own)])
            answers = group.gather(None)[1:]
            self.is_between_rounds = True
            for results, their_states, diagnostics in answers:
                states.update(their_states)
                self._clients.privacy.add_diagnostics(diagnostics)
                yield from (r if isinstance(r, Failure) else r.on(device) for r in results)

    def _plan_state(self) -> dict[str, Any]:
        state = self._clients.privacy.state_dict()
        if self._has_sent_arrays:
            state = {k: v for k, v in state.items() if not isinstance(v, np.ndarray)}
        self._has_sent_arrays = True
        return state


def follow(clients: Clients) -> None:
    """Work until rank 0 says that the run is over."""
    states, privacy, device = clients.plan.states, clients.privacy, clients.start.parameters.device
    plan: dict[str, Any] = {}
    while order := group.scatter(None):
        assignment = replace(order.assignment, start=order.assignment.start.to(device))
        states.load_state_dict(order.states)
        privacy.load_state_dict(plan := plan | order.privacy)
        with seeded_globals(stream(clients.backend.seed, "globals", assignment.round), device):
            results = list((_merged if order.may_merge else _one_each)(clients, assignment))
        group.gather((results, states.state_dict(), privacy.take_diagnostics()))


def _merged(clients: Clients, assignment: Assignment) -> Iterator[_Share | Failure]:
    mean = WeightedMean(assignment.start, [assignment], clients.privacy.weights, has_losses=True)
    for result in clients.backend.train([assignment]):
        mean.add(result)
        del result
    aggregate, losses = mean.finish(), mean.losses
    yield from (Failure(*entry) for entry in aggregate.failures.items())
    if aggregate.mean:
        update = replace(aggregate.mean.state, parameters=mean.update).to(_CPU)
        metrics = {n: [each.get(c, math.nan) for c in losses] for n, each in mean.metrics.items()}
        yield _Share(list(losses), update, list(losses.values()), metrics)


def _one_each(clients: Clients, assignment: Assignment) -> Iterator[_Share | Failure]:
    for result in clients.backend.train([assignment]):
        if isinstance(result, Failure):
            yield result
            continue
        for index, client in enumerate(result.clients):
            # Copied, since a view would take all of its chunk along.
            buffers, report = (
                {name: t.to(_CPU, copy=True) for name, t in row_of(stacks, index).items()}
                for stacks in (result.buffers, result.reports)
            )
            update = ModelState(result.of(index).cpu(), buffers, report)
            metrics = {name: [float(values[index])] for name, values in result.metrics.items()}
            yield _Share([client], update, [float(result.losses[index])], metrics)
        del result


def split_by_work(
    clients: Sequence[int], sizes: np.ndarray, recipe: Recipe, ranks: int
) -> list[list[int]]:
    """The largest client left goes to the rank with the least so far. Rank 0 is filled last."""
    rows = np.minimum(sizes, recipe.batch_size) if recipe.steps else sizes
    loads = [(0, -rank) for rank in range(ranks)]
    heapq.heapify(loads)
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for work, client in sorted(zip(rows.tolist(), clients, strict=True), reverse=True):
        load, key = loads[0]
        heapq.heapreplace(loads, (load + work + 1, key))
        shares[-key].append(client)
    return [sorted(share) for share in shares]
