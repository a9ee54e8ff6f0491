"""From clients' updates to their mean. Nothing here makes the host wait between chunks."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from fedsim.clients.engine import NOT_FINITE, Failure, Updates
from fedsim.data.federation import Indices
from fedsim.learning.state import ModelState, Weights, all_finite, newly_non_finite
from fedsim.rounds.records import Aggregate, Assignment, EachClient, Reply
from fedsim.tensors import Downloads, sent, silenced

_WIDE_ENOUGH = (torch.float32, torch.float64)  # to add up a chunk's changes in
_MOST_ON_A_DEVICE = 2**30  # bytes of clients' models


class Aggregator(Protocol):
    def add(self, result: Updates | Failure) -> None: ...

    def finish(self) -> Aggregate: ...


class WeightedMean:
    """Of the updates that are finite, in memory that does not grow with their number.

    It averages changes from the start, which keeps precision and leaves a constant buffer exact.
    """

    def __init__(
        self,
        start: ModelState,
        assignments: Sequence[Assignment],
        weights: Indices,
        has_losses: bool,
    ) -> None:
        """`weights` has an entry for every client. An assignment may have its own start."""
        self.start, self.weights, self.has_losses = start, weights, has_losses
        self.starts: dict[int, Tensor] = {}
        for each in assignments:
            self.starts |= dict.fromkeys(each.clients, each.start.parameters)
        self.update = torch.zeros_like(start.parameters)
        self.failures: dict[int, str] = {}
        # Counts and buffers add up in float64, which MPS lacks.
        self._place = torch.device("cpu") if self.update.is_mps else self.update.device
        self._total = torch.zeros((), dtype=torch.float64, device=self._place)
        self._buffers = _NamedSums(start.buffers, self._place)
        self._reports = _NamedSums(start.method, self._place)
        self._clients: list[int] = []
        self._losses: list[Tensor] = []  # NaN for a client that is left out
        self._metrics: list[tuple[list[int], Weights]] = []

    def add(self, result: Updates | Failure) -> None:
        if isinstance(result, Failure):
            self.failures[result.client] = result.reason
            return
        like, is_finite = self.update, result.losses.isfinite()
        for is_bad in *self._buffers.faults(result.buffers), *self._reports.faults(result.reports):
            is_finite &= ~is_bad
        own = self.starts[result.clients[0]]
        if own is not self.start.parameters:
            is_finite &= own.isfinite().all()
        weights = sent(self.weights[result.clients], like.device, like.dtype)

        def mean_by(weights: Tensor) -> Tensor:
            return result.weighted_sum(weights / weights.sum().clamp(min=1))

        # A CPU can look at the sum for free, and a finite one spares it a pass over every update.
        update = mean_by(weights * is_finite) if like.is_cpu else None
        if update is None or not all_finite(update):
            is_finite &= result.magnitudes().isfinite()
            update = mean_by(weights * is_finite)
        if own is not self.start.parameters:
            update = update.add_(own - self.start.parameters).where(is_finite.any(), 0)
        self._accumulate(update, result, weights * is_finite)
        self._metrics.append((result.clients, result.metrics))
        self._clients += result.clients
        self._losses.append(result.losses.where(is_finite, math.nan))

    def _accumulate(self, update: Tensor, result: Updates, weights: Tensor) -> None:
        weights = sent(weights, self._place).double()
        self._total += (total := weights.sum())
        share = (total / self._total.clamp(min=1)).to(self.update)
        self.update.mul_(1 - share).addcmul_(update, share)  # lerp could overflow on the way
        self._buffers.add(result.buffers, weights, total)
        self._reports.add(result.reports, weights, total)

    @cached_property
    def losses(self) -> dict[int, float]:
        """Of each client that is in the mean, once all are added."""
        losses = torch.cat(self._losses).tolist() if self._losses else []
        found = zip(self._clients, losses, strict=True)
        return {client: loss for client, loss in found if math.isfinite(loss)}

    @cached_property
    def metrics(self) -> dict[str, dict[int, float]]:
        """Under each name, the value of each of those clients that gave one."""
        found: dict[str, dict[int, float]] = {}
        for clients, metrics in (each for each in self._metrics if each[1]):
            for name, row in zip(metrics, torch.stack([*metrics.values()]).tolist(), strict=True):
                given = (pair for pair in zip(clients, row, strict=True) if not math.isnan(pair[1]))
                found.setdefault(name, {}).update(pair for pair in given if pair[0] in self.losses)
        return found

    def _mean_of(self, values: dict[int, float]) -> float:
        weights = self.weights[list(values)].tolist()
        return sum(w * v for w, v in zip(weights, values.values(), strict=True)) / sum(weights)

    def finish(self) -> Aggregate:
        losses, mean = self.losses, None
        if losses and (end := self._end()).is_finite(self.start):
            examples = int(self.weights[list(losses)].sum())
            loss = self._mean_of(losses) if self.has_losses else None
            metrics = {name: self._mean_of(each) for name, each in self.metrics.items() if each}
            mean = Reply(sorted(losses), end, examples, loss, metrics)
        left_out = (client for client in self._clients if not (mean and client in losses))
        failures = self.failures | dict.fromkeys(left_out, NOT_FINITE)
        return Aggregate(mean, failures)

    def _end(self) -> ModelState:
        named = self._buffers.mean(self._total), self._reports.mean(self._total)
        return ModelState(self.start.parameters + self.update, *named).to(self.update.device)


class _NamedSums:
    """Weighted sums of how far named tensors are from `starts`."""

    def __init__(self, starts: Weights, place: torch.device) -> None:
        self._starts, self._place = starts, place
        self._sums = {name: torch.zeros((), dtype=torch.float64, device=place) for name in starts}

    def faults(self, stacks: Weights) -> Iterator[Tensor]:
        """For each name, whose tensor is no longer finite."""
        for name, stack in stacks.items():
            yield newly_non_finite(stack, self._starts[name]).reshape(len(stack), -1).any(dim=1)

    def add(self, stacks: Weights, weights: Tensor, total: Tensor) -> None:
        for name, stack in stacks.items():
            ends, start = stack.to(self._place), self._starts[name].to(self._place)
            kind = start.dtype if start.dtype in _WIDE_ENOUGH else torch.float64
            changes = torch.where(ends == start, 0, ends.to(kind) - start.to(kind))
            shares = (weights if len(stack) > 1 else total[None]).to(kind)
            weighted = torch.tensordot(shares, silenced(changes, shares), dims=1)
            self._sums[name] = self._sums[name] + weighted

    def mean(self, total: Tensor) -> Weights:
        starts = self._starts.items()
        return {n: shifted(start.to(self._place), self._sums[n] / total) for n, start in starts}


class AllUpdates:
    """Beside the mean, each client's own model: some strategies compare them."""

    def __init__(self, mean: WeightedMean) -> None:
        like, count = mean.update, len(mean.starts)
        self._mean = mean
        self._places: dict[int, int] = {}
        place = like.device if count * like.nbytes <= _MOST_ON_A_DEVICE else torch.device("cpu")
        self._ends = like.new_empty(count, len(like), device=place)
        self._downloads = Downloads[tuple[int, Tensor]](like)

    def add(self, result: Updates | Failure) -> None:
        self._mean.add(result)
        if isinstance(result, Failure):
            return
        for clients, rows in result.batches(self._mean.update):
            first, ends = len(self._places), rows.add_(self._mean.starts[clients[0]])
            self._places |= zip(clients, range(first, first + len(clients)), strict=True)
            is_there = self._ends.device == ends.device
            self._keep([(first, ends)] if is_there else self._downloads.add((first, ends)))

    def _keep(self, batches: Iterable[tuple[int, Tensor]]) -> None:
        for first, ends in batches:
            self._ends[first : first + len(ends)] = ends

    def finish(self) -> Aggregate:
        self._keep(self._downloads.rest())
        mean, losses, aggregate = self._mean, self._mean.losses, self._mean.finish()
        clients = [client for client in self._places if client in losses]
        ends = self._ends[: len(self._places)]
        if len(clients) < len(ends):
            ends = ends[sent([self._places[c] for c in clients], ends.device, torch.int64)]
        del self._ends
        told = [losses[client] if mean.has_losses else None for client in clients]
        return replace(
            aggregate, each=EachClient(clients, ends, mean.weights[clients].tolist(), told)
        )


def shifted(buffer: Tensor, change: Tensor) -> Tensor:
    """A counter or a flag keeps its type, and takes the nearest value."""
    if buffer.is_floating_point():
        return (buffer.double() + change).to(buffer.dtype)
    return (buffer.long() + change.round().long()).to(buffer.dtype)
