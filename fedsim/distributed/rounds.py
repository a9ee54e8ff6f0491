"""A round's work, dealt out by rank 0 and done by all. Tensors travel on the CPU."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fedsim.clients.states import ClientStates
from fedsim.clients.task import Recipe, Task
from fedsim.distributed import group
from fedsim.preparation.setup import Setup
from fedsim.randomness import seeded_globals, stream
from fedsim.rounds.records import Reply
from fedsim.rounds.simulated_grid import SimulatedGrid

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Order:
    task: Task
    clients: list[int]
    states: ClientStates  # theirs
    briefing: Any  # what the rank's grid needs to know


class Leader:
    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.states = ClientStates()  # the run's own, once it is prepared
        self.is_between_rounds = True

    def spread(self, grid: SimulatedGrid, task: Task, clients: list[int]) -> list[Any]:
        own, *shares = split_by_work(clients, grid.sizes[clients], task.recipe, self.ranks)
        sent = replace(task, start=task.start.to(_CPU))
        orders = [_Order(sent, s, self.states.of_clients(s), grid.briefing(s)) for s in shares]
        self.is_between_rounds = False
        group.scatter([None, *orders])
        results = list(grid.work(task, own))
        for theirs, states, findings in group.gather(None)[1:]:
            results += theirs
            self.states.update(states)
            grid.take_findings(findings)
        self.is_between_rounds = True
        return results

    def dismiss(self) -> None:
        """In the middle of a round, the others learn it from this process's end."""
        if self.is_between_rounds:
            group.scatter([None] * self.ranks)


def follow(setup: Setup) -> None:
    """Work until rank 0 says that the run is over."""
    grid, states, device = setup.grid, setup.clients.states, setup.server.learner.device
    while order := group.scatter(None):
        task = replace(order.task, start=order.task.start.to(device))
        states.load_state_dict(order.states.state_dict())
        grid.take_briefing(order.clients, order.briefing)
        with seeded_globals(stream(task.seed, "globals", task.round), device):
            results = [_on_cpu(result) for result in grid.work(task, order.clients)]
        group.gather((results, states, grid.findings()))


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


def _on_cpu(result: Any) -> Any:
    if isinstance(result, Reply):
        # Cloned, since a view would take all of its chunk along.
        state = result.state.to(_CPU)
        buffers = {name: buffer.clone() for name, buffer in state.buffers.items()}
        return replace(result, state=replace(state, buffers=buffers))
    return result.cpu() if torch.is_tensor(result) else result
