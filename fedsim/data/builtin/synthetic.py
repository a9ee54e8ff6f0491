"""Synthetic(alpha, beta) of Li et al., arXiv 1812.06127: a linear rule for each client."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch

from fedsim.data.examples import Block, Moment, OnDemand, Resident
from fedsim.data.federation import Indices, Target
from fedsim.data.source import Source
from fedsim.errors import InputError
from fedsim.randomness import stream

NAME = "synthetic"
DEFAULT_CLIENTS = 30  # the paper's
MAX_CLIENTS = 100_000_000
MAX_ROWS = 10_000  # among a million clients, the paper's longest tail would be a million rows
FEATURES, CLASSES = 60, 10
HELD_CLIENTS = 1000  # more are made on demand
_DEVIATIONS = np.arange(1, FEATURES + 1, dtype=np.float32) ** -0.6
# 16 random bits pick one of the normal's quantiles, which is far quicker than a normal draw.
_QUANTILES = torch.special.ndtri((torch.arange(2**16) + 0.5).double() / 2**16).float().numpy()


def synthetic(clients: int, alpha: float, beta: float, rows: int | None, seed: int) -> Source:
    if clients > MAX_CLIENTS:
        raise InputError(f"data.clients: {NAME} has {MAX_CLIENTS:,} at most. Lower it.")
    sizes = np.full(clients, rows) if rows else _draw_sizes(clients, seed)
    population = _Population(np.concatenate([[0], sizes.cumsum()]), alpha, beta, seed)
    target = Target.numbered(CLASSES)
    if clients <= HELD_CLIENTS:
        numbers = np.arange(clients)
        names, owners = tuple(map(str, range(clients))), np.repeat(numbers, sizes)
        return Source(population.make(numbers).examples, target, client_names=names, owners=owners)
    signature = hashlib.sha256(repr((NAME, alpha, beta, seed)).encode()).digest()
    return Source(OnDemand(population.read, int(sizes.sum()), None, signature), target, sizes=sizes)


def _draw_sizes(clients: int, seed: int) -> Indices:
    """From one stream, in order, so a client's size does not depend on how many follow it."""
    sizes = stream(seed, "synthetic sizes").lognormal(4, 2, clients).astype(np.int64) + 50
    return np.minimum(sizes, MAX_ROWS)


@dataclass(frozen=True)
class _Made:
    firsts: Indices  # each client's first row in the population, in order
    sizes: Indices
    starts: Indices  # of each one's rows in `examples`
    examples: Resident

    def find(self, rows: Indices) -> Indices | None:
        """Their places in `examples`, if all are there. A million offsets are slow to search."""
        owners = np.searchsorted(self.firsts, rows, side="right") - 1
        own_rows = rows - self.firsts[owners]
        is_held = (own_rows >= 0) & (own_rows < self.sizes[owners])
        return self.starts[owners] + own_rows if is_held.all() else None


class _Population:
    """Keeps only the clients that were last made together: those of the chunk in training."""

    def __init__(self, offsets: Indices, alpha: float, beta: float, seed: int) -> None:
        self._offsets, self._alpha, self._beta, self._seed = offsets, alpha, beta, seed
        self._made = self.make(np.arange(1))

    def read(self, rows: Indices, moment: Moment | None) -> Block:
        if (found := self._made.find(rows)) is None:
            self._made = self.make(np.unique(np.searchsorted(self._offsets, rows, "right") - 1))
            found = self._made.find(rows)
        return self._made.examples.take(torch.from_numpy(found))

    def make(self, clients: Indices) -> _Made:
        sizes = self._offsets[clients + 1] - self._offsets[clients]
        ends = sizes.cumsum()
        x, y = np.empty((ends[-1], FEATURES), np.float32), np.empty(ends[-1], np.int64)
        for client, size, end in zip(clients.tolist(), sizes.tolist(), ends.tolist(), strict=True):
            self._fill(client, x[end - size : end], y[end - size : end])
        return _Made(
            self._offsets[clients],
            sizes,
            ends - sizes,
            Resident(torch.from_numpy(x), torch.from_numpy(y)),
        )

    def _fill(self, client: int, x: np.ndarray, y: np.ndarray) -> None:
        rng = stream(self._seed, NAME, client=client)
        rule_mean, input_mean = rng.standard_normal(2).tolist()
        centre = rng.standard_normal(FEATURES, np.float32) + self._beta * input_mean
        rule = rng.standard_normal((FEATURES + 1, CLASSES)) + self._alpha * rule_mean
        picks = rng.bit_generator.random_raw(x.size // 4).view(np.uint16).reshape(x.shape)
        _QUANTILES.take(picks, out=x, mode="wrap")  # the mode spares a check and a copy
        x *= _DEVIATIONS
        x += centre
        (x @ rule[:-1] + rule[-1]).argmax(axis=1, out=y)
