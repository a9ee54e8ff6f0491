"""Buffered asynchronous training: FedBuff (Nguyen et al., arXiv 2106.06639).

A round is one step of the server. Its cohort is the clients that start before that step. They all
start from one model, so they train together at once, and their updates wait until the simulated
clock says that they arrive.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fedsim.clients.engine import DenseChange, Failure, Updates, batch_length
from fedsim.clients.faults import draw_present
from fedsim.data.federation import Indices
from fedsim.learning.state import ModelState
from fedsim.randomness import stream
from fedsim.rounds.aggregators import AllUpdates, WeightedMean
from fedsim.rounds.records import Aggregate, Assignment
from fedsim.rounds.samplers import Cohort
from fedsim.tensors import sent

_MOST_ON_A_DEVICE = 2**30  # bytes of updates in flight


@dataclass
class AsynchronousSchedule:
    """A sampler and a clock. It follows from the seed alone, so it can be drawn ahead."""

    seed: int
    durations: np.ndarray
    weights: Indices  # a client of weight zero never starts
    concurrency: int
    buffer: int
    deadline: float = math.inf
    dropout: float = 0.0
    now: float = 0.0
    # A heap of those in flight: when each ends, who it is, its first round, and whether it is lost.
    _ends: list[tuple[float, int, int, bool]] = field(default_factory=list)
    staleness: dict[int, int] = field(default_factory=dict)  # of each update in this round's buffer
    _started: dict[int, bool] = field(default_factory=dict)  # in this round; whether each is lost

    def draw(self, round: int) -> Cohort:
        self.staleness, self._started = {}, {}
        busy = {client for _, client, _, _ in self._ends}  # until the step, even if they end sooner
        idle = self._idle(round, busy)
        self._start(round, idle)
        while self._ends:
            self.now, client, first, is_lost = heapq.heappop(self._ends)
            if not is_lost:
                self.staleness[client] = round - first
            if len(self.staleness) == self.buffer:
                break
            if not self._ends or self._ends[0][0] > self.now:  # a tie may yet bring a newer model
                self._start(round, idle)
        return Cohort(sorted(self._started))

    def _idle(self, round: int, busy: set[int]) -> Iterator[int]:
        """In random order, beginning with the uniform sampler's cohort."""
        source, population = stream(self.seed, "cohort", round), len(self.durations)
        for doublings in range(population.bit_length() + 1):
            size = min(self.concurrency << doublings, population)
            for client in source.choice(population, size, replace=False).tolist():
                if client not in busy and self.weights[client]:
                    busy.add(client)
                    yield client
            if size == population:
                return

    def _start(self, round: int, idle: Iterator[int]) -> None:
        for _, client in zip(range(self.concurrency - len(self._ends)), idle, strict=False):
            duration = float(self.durations[client])
            is_present = draw_present(self.seed, self.dropout, round, [client])
            is_lost = self._started[client] = duration > self.deadline or not is_present
            end = self.now + min(duration, self.deadline)
            heapq.heappush(self._ends, (end, client, round, is_lost))

    def in_time(self, round: int, clients: list[int]) -> set[int]:
        return {client for client in clients if not self._started[client]}

    def awaited(self, round: int) -> dict[int, int]:
        """The first round of each client that arrives in this round, or later."""
        later = {client: first for _, client, first, _ in self._ends}
        return later | {client: round - staleness for client, staleness in self.staleness.items()}

    def columns(self) -> dict[str, Any]:
        staleness = np.mean(list(self.staleness.values())).item() if self.staleness else None
        return {"simulated_seconds": self.now, "staleness": staleness}

    def state_dict(self) -> dict[str, Any]:
        return {"now": self.now, "ends": list(self._ends)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.now, self._ends = state["now"], list(state["ends"])


class InFlight:
    """Updates that have been trained and have not arrived, in tables of a fixed number of rows.

    A row that is freed in one round is not written before the next. So a state dict can share the
    tables, and still holds while that next round runs.
    """

    def __init__(self, rows: int, like: Tensor) -> None:
        fits = rows * like.nbytes <= _MOST_ON_A_DEVICE
        self._rows, self._like = rows, like
        self._place = like.device if fits else torch.device("cpu")
        self._tables: dict[tuple[str, str], Tensor] = {}
        self._held: dict[int, tuple[int, int]] = {}  # each client's first round, and its row
        self._free: list[int] = []

    def begin_round(self, awaited: dict[int, int]) -> None:
        """Any others arrived in a round that the strategy skipped."""
        self._held = {c: held for c, held in self._held.items() if awaited.get(c) == held[0]}
        self._free = sorted(set(range(self._rows)) - {row for _, row in self._held.values()})

    def put(self, round: int, updates: Updates) -> None:
        rows = [self._free.pop() for _ in updates.clients]
        self._held |= {c: (round, row) for c, row in zip(updates.clients, rows, strict=True)}
        index, done = sent(rows, self._place), 0
        for clients, changes in updates.batches(self._like):
            self._write(("update", ""), index[done : (done := done + len(clients))], changes)
        self._write(("loss", ""), index, updates.losses)
        for key, table in self._tables.items():
            if key[0] == "metric":
                table.index_fill_(0, index, math.nan)
        for kind, stacks in ("buffer", updates.buffers), ("metric", updates.metrics):
            for name, stack in stacks.items():
                self._write((kind, name), index, stack.expand(len(rows), *stack.shape[1:]))

    def _write(self, key: tuple[str, str], index: Tensor, values: Tensor) -> None:
        if key not in self._tables:
            shape, blank = (self._rows, *values.shape[1:]), math.nan if key[0] == "metric" else 0
            self._tables[key] = values.new_full(shape, blank, device=self._place)
        self._tables[key].index_copy_(0, index, values.to(self._place))

    def holds(self, client: int) -> bool:
        """Not if the client failed, or had no budget left."""
        return client in self._held

    def take(self, clients: list[int], factors: list[float]) -> Updates:
        index, like = sent([self._held.pop(c)[1] for c in clients], self._place), self._like
        found = {key: sent(table[index], like.device) for key, table in self._tables.items()}
        changes = found["update", ""].mul_(sent(factors, like.device, like.dtype)[:, None])
        buffers, metrics = (
            {name: stack for (kind, name), stack in found.items() if kind == wanted}
            for wanted in ("buffer", "metric")
        )
        return Updates(clients, [DenseChange(changes)], buffers, found["loss", ""], {}, metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"held": dict(self._held), "tables": dict(self._tables)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._held = dict(state["held"])
        self._tables = {key: table.to(self._place) for key, table in state["tables"].items()}


class Buffer:
    """Every round's aggregator. It takes in those that start, and averages those that arrive."""

    def __init__(self, schedule: AsynchronousSchedule, like: Tensor, has_losses: bool) -> None:
        self._schedule, self._has_losses = schedule, has_losses
        rows = min(schedule.concurrency + schedule.buffer, len(schedule.weights))
        self.in_flight = InFlight(rows, like)

    def for_round(self, round: int, start: ModelState, needs_only_mean: bool) -> Self:
        self._round, self._start, self._needs_only_mean = round, start, needs_only_mean
        self._failures: list[Failure] = []
        self.in_flight.begin_round(self._schedule.awaited(round))
        return self

    def add(self, result: Updates | Failure) -> None:
        if isinstance(result, Failure):
            self._failures.append(result)
        else:
            self.in_flight.put(self._round, result)

    def finish(self) -> Aggregate:
        round, start, in_flight = self._round, self._start, self.in_flight
        staleness, weights = self._schedule.staleness, self._schedule.weights
        arrived = [c for c in sorted(staleness) if in_flight.holds(c)]
        equal = np.broadcast_to(1, len(weights))
        mean = WeightedMean(start, [Assignment(round, arrived, start)], equal, self._has_losses)
        aggregator = mean if self._needs_only_mean else AllUpdates(mean)
        for failure in self._failures:
            aggregator.add(failure)
        size = batch_length(start.parameters)
        for clients in (arrived[first : first + size] for first in range(0, len(arrived), size)):
            factors = [1 / math.sqrt(1 + staleness[client]) for client in clients]
            aggregator.add(in_flight.take(clients, factors))
        aggregate = aggregator.finish()
        if (reply := aggregate.mean) is None:
            return aggregate
        return replace(aggregate, mean=replace(reply, examples=int(weights[reply.clients].sum())))
