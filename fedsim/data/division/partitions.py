"""Ways to divide rows among clients.

A partition returns the owner of each row, so it can neither drop a row nor double one.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fedsim.data.federation import Indices
from fedsim.errors import InputError


@dataclass(frozen=True)
class Division:
    clients: int
    alpha: float
    shards_per_client: int


def iid(labels: Indices, division: Division, rng: Generator) -> Indices:
    """Random rows, in sizes that differ by one at most."""
    return rng.permutation(len(labels)) % division.clients


def dirichlet(labels: Indices, division: Division, rng: Generator) -> Indices:
    """Each class goes to the clients in shares of its own (Li et al., arXiv 2102.02079)."""
    owners = np.empty_like(labels)
    for rows in rows_by_class(labels).values():
        owners[rows] = deal(len(rows), _draw_shares(division, rng), rng)
    return owners


def shards(labels: Indices, division: Division, rng: Generator) -> Indices:
    """Rows sorted by label are cut into equal shards (McMahan et al., arXiv 1602.05629)."""
    count = division.clients * division.shards_per_client
    if count > len(labels):
        raise InputError(
            f"data.clients times data.shards_per_client is {count:,} shards, but there are only "
            f"{len(labels):,} rows. Lower one of them."
        )
    shard_owners = rng.permutation(count) % division.clients
    return shard_owners[shuffled_ranks(labels, rng) * count // len(labels)]


def quantity(labels: Indices, division: Division, rng: Generator) -> Indices:
    """Random rows, in sizes drawn from a Dirichlet distribution."""
    return deal(len(labels), _draw_shares(division, rng), rng)


PARTITIONS: dict[str, Callable[[Indices, Division, Generator], Indices]] = {
    "iid": iid,
    "dirichlet": dirichlet,
    "shards": shards,
    "quantity": quantity,
}


def deal(count: int, shares: NDArray, rng: Generator) -> Indices:
    """Owners for `count` rows, in random order and in proportion to `shares`.

    The shares lie end to end, and evenly spaced points with one random offset fall on them. So a
    client gets its exact due on average, and always that due rounded down or up.
    """
    ends = np.cumsum(shares)
    points = (np.arange(count) + rng.random()) / count
    return rng.permutation(np.searchsorted(ends[:-1] / ends[-1], points, side="right"))


def rows_by_class(labels: Indices) -> dict[int, Indices]:
    order = np.argsort(labels, kind="stable")
    classes, starts = np.unique(labels[order], return_index=True)
    return dict(zip(classes.tolist(), np.split(order, starts[1:]), strict=True))


def shuffled_ranks(keys: Indices, rng: Generator) -> Indices:
    """Each row's place when sorted by key, with ties in random order."""
    ranks = np.empty_like(keys)
    ranks[np.lexsort((rng.permutation(len(keys)), keys))] = np.arange(len(keys))
    return ranks


def _draw_shares(division: Division, rng: Generator) -> NDArray[np.float64]:
    # Shares are equal to the last bit long before the cap, and numpy's sum overflows above it.
    return rng.dirichlet(np.full(division.clients, min(division.alpha, 1e100)))
