"""The interface of an engine, and what it hands back."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from fedsim.clients.task import Task
from fedsim.dpsgd.norms import squared_norms
from fedsim.kernels import float32_products, without_autocast
from fedsim.learning.state import Buffers, ModelState, Weights
from fedsim.tensors import silenced

NOT_FINITE = "its update or loss is not finite"

_NAMES_SHOWN = 10


class Change(Protocol):
    """How far some of the parameters moved, for each of K clients, however that is stored."""

    def rows(self, part: slice) -> Tensor:
        """Some clients' changes, each flat."""

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """The flat sum of the clients' changes, by `weights` `[K]`. Zero silences even a NaN."""

    def magnitudes(self) -> Tensor:
        """`[K]`: at least the 1-norm of each change, so finite only if all of that change is."""

    def squared_norms(self) -> Tensor:
        """`[K]`. Privacy clips by them, so they must not come out too small."""


@dataclass(frozen=True)
class DenseChange:
    values: Tensor  # [K, parameters]

    def rows(self, part: slice) -> Tensor:
        return self.values[part]

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return weights @ silenced(self.values, weights)

    def magnitudes(self) -> Tensor:
        return self.values.norm(1, dim=1)

    def squared_norms(self) -> Tensor:
        return squared_norms(self.values)


@dataclass(frozen=True)
class NoChange:
    like: Tensor  # one client's parameter
    clients: int

    def rows(self, part: slice) -> Tensor:
        return self.like.new_zeros(()).expand(self.clients, self.like.numel())[part]

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self.like.new_zeros(self.like.numel())

    def magnitudes(self) -> Tensor:
        return self.like.new_zeros(self.clients)

    squared_norms = magnitudes


@dataclass(frozen=True)
class Updates:
    """What K clients made of a task. An update is the end minus the start."""

    clients: list[int]
    changes: list[Change]  # end to end, they cover the flat parameter tensor
    buffers: Buffers  # at the end, each [K, ...], or [1, ...] if all have the same
    losses: Tensor  # [K], the mean over all rows trained on
    reports: Weights = field(default_factory=dict)  # a method's, shaped as `buffers` are
    metrics: Weights = field(default_factory=dict)  # users' own, each [K]; NaN where none is given

    @classmethod
    def dense(cls, clients: list[int], rows: Tensor, rest: ModelState, losses: Tensor) -> "Updates":
        """All with the buffers and the report of `rest`."""
        return cls(clients, [DenseChange(rows)], shared(rest.buffers), losses, shared(rest.method))

    def of(self, index: int) -> Tensor:
        return self.rows(slice(index, index + 1))[0]

    def rows(self, part: slice = slice(None)) -> Tensor:
        """`[clients, parameters]`, in memory of its own."""
        part = slice(*part.indices(len(self.clients)))
        return torch.cat([change.rows(part) for change in self.changes], dim=1)

    def batches(self, like: Tensor) -> Iterator[tuple[list[int], Tensor]]:
        """Clients and their `rows`, a few at a time: written out, a chunk may not fit in memory."""
        size = batch_length(like)
        for part in (slice(first, first + size) for first in range(0, len(self.clients), size)):
            yield self.clients[part], self.rows(part)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return torch.cat([change.weighted_sum(weights) for change in self.changes])

    def magnitudes(self) -> Tensor:
        return torch.stack([change.magnitudes() for change in self.changes]).sum(dim=0)

    def norms(self) -> Tensor:
        return torch.stack([change.squared_norms() for change in self.changes]).sum(dim=0).sqrt()


def scaled(updates: Updates, factors: Tensor) -> Updates:
    """A factor of zero silences even a NaN."""
    return replace(updates, changes=[_Scaled(change, factors) for change in updates.changes])


@dataclass(frozen=True)
class _Scaled:
    change: Change
    factors: Tensor

    def rows(self, part: slice) -> Tensor:
        return self.factors[part, None] * silenced(self.change.rows(part), self.factors[part])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        # In full precision, or a clip's norms would not be those of what is summed.
        with float32_products(), without_autocast(weights.device):
            return self.change.weighted_sum(_times(weights, self.factors))

    def magnitudes(self) -> Tensor:
        return _times(self.factors.abs(), self.change.magnitudes())

    def squared_norms(self) -> Tensor:
        # Not by the factor's square, which may underflow beside a huge change.
        return _times(self.factors, self.change.squared_norms().sqrt()).square()


def _times(factors: Tensor, values: Tensor) -> Tensor:
    return factors * silenced(values, factors)


def batch_length(like: Tensor) -> int:
    """How many such tensors to work on at once. A CPU is best served from its cache."""
    return max(1, (2**23 if like.is_cpu else 2**29) // like.nbytes)


def shared(buffers: Buffers) -> Buffers:
    return {name: buffer[None] for name, buffer in buffers.items()}


def row_of(stacks: Weights, index: int) -> Weights:
    return {name: stack[index % len(stack)] for name, stack in stacks.items()}


@dataclass(frozen=True)
class Failure:
    client: int
    reason: str


class Engine(Protocol):
    @property
    def name(self) -> str: ...

    def train(self, task: Task, clients: Sequence[int]) -> Iterator[Updates | Failure]:
        """Train `clients`, which all hold rows, a few at a time and in any repeatable order."""


def describe_failures(failures: Mapping[int, str], names: Sequence[str] | None = None) -> str:
    clients = defaultdict(list)
    for client, reason in sorted(failures.items()):
        clients[reason].append(names[client] if names else str(client))
    return "; ".join(f"{_names(group)}: {reason}" for reason, group in clients.items())


def _names(clients: list[str]) -> str:
    shown = ", ".join(clients[:_NAMES_SHOWN])
    more = f" and {len(clients) - _NAMES_SHOWN} more" if len(clients) > _NAMES_SHOWN else ""
    return f"client{'s' * (len(clients) > 1)} {shown}{more}"
