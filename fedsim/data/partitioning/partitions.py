"""Ways to divide rows among clients: the built-in ones, and Flower Datasets' partitioners.

A partition returns the owner of each row, so it can neither drop a row nor double one.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fedsim.data.federation import Indices
from fedsim.data.source import Source
from fedsim.errors import InputError
from fedsim.user_code import describe_located

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PartitionOptions:
    clients: int
    alpha: float
    shards_per_client: int


def iid(labels: Indices, options: PartitionOptions, rng: Generator) -> Indices:
    """Random rows, in sizes that differ by one at most."""
    return rng.permutation(len(labels)) % options.clients


def dirichlet(labels: Indices, options: PartitionOptions, rng: Generator) -> Indices:
    """Each class goes to the clients in shares of its own (Li et al., arXiv 2102.02079)."""
    owners = np.empty_like(labels)
    for rows in rows_by_class(labels).values():
        owners[rows] = deal(len(rows), _draw_shares(options, rng), rng)
    return owners


def shards(labels: Indices, options: PartitionOptions, rng: Generator) -> Indices:
    """Rows sorted by label are cut into equal shards (McMahan et al., arXiv 1602.05629)."""
    count = options.clients * options.shards_per_client
    if count > len(labels):
        raise InputError(
            f"data.clients times data.shards_per_client is {count:,} shards, but there are only "
            f"{len(labels):,} rows. Lower one of them."
        )
    shard_owners = rng.permutation(count) % options.clients
    return shard_owners[shuffled_ranks(labels, rng) * count // len(labels)]


def quantity(labels: Indices, options: PartitionOptions, rng: Generator) -> Indices:
    """Random rows, in sizes drawn from a Dirichlet distribution."""
    return deal(len(labels), _draw_shares(options, rng), rng)


PARTITIONS: dict[str, Callable[[Indices, PartitionOptions, Generator], Indices]] = {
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


def topped_up(
    owners: Indices, labels: Indices, clients: int, least: int, rng: Generator
) -> Indices:
    """`owners`, with just enough rows moved that every client has `least`. There are enough.

    The rows come from the others in proportion to what they can spare. They are handed out in the
    order of their labels, so that a client that was empty holds few classes, as its peers do.
    """
    sizes = np.bincount(owners, minlength=clients)
    places = shuffled_ranks(owners, rng) - (sizes.cumsum() - sizes)[owners]
    order = rng.permutation(clients)
    takers = np.repeat(order, (least - sizes[order]).clip(0))
    moved = rng.choice(np.flatnonzero(places >= least), len(takers), replace=False)
    owners = owners.copy()
    owners[moved[np.argsort(labels[moved], kind="stable")]] = takers
    return owners


def rows_by_class(labels: Indices) -> dict[int, Indices]:
    order = np.argsort(labels, kind="stable")
    classes, starts = np.unique(labels[order], return_index=True)
    return dict(zip(classes.tolist(), np.split(order, starts[1:]), strict=True))


def shuffled_ranks(keys: Indices, rng: Generator) -> Indices:
    """Each row's place when sorted by key, with ties in random order."""
    ranks = np.empty_like(keys)
    ranks[np.lexsort((rng.permutation(len(keys)), keys))] = np.arange(len(keys))
    return ranks


def _draw_shares(options: PartitionOptions, rng: Generator) -> NDArray[np.float64]:
    # Shares are equal to the last bit long before the cap, and numpy's sum overflows above it.
    return rng.dirichlet(np.full(options.clients, min(options.alpha, 1e100)))


def require_flower_datasets() -> None:
    try:
        import flwr_datasets  # noqa: F401
    except ImportError as error:
        raise InputError(
            "data.partition: a partitioner needs Flower Datasets. "
            "Install it: pip install flwr-datasets"
        ) from error


def partitioned(source: Source, partitioner: Any, rng: np.random.Generator) -> Source:
    """`source`, with the partitions as its clients. The partitioner never sees the inputs."""
    from datasets import Dataset
    from flwr_datasets.partitioner import Partitioner

    if source.sizes is not None:
        raise InputError("data.partition: these clients are made on demand. Remove the key.")
    if not isinstance(partitioner, Partitioner):
        raise InputError(
            f"data.partition: it returned a {type(partitioner).__name__}. "
            "Return one of flwr_datasets.partitioner's."
        )
    # Shuffled as FederatedDataset would, since IidPartitioner only cuts the rows into runs.
    columns = _columns(source, rng.permutation(source.train_rows))
    try:
        partitioner.dataset = Dataset.from_dict(columns)
        shares = [
            np.array(partitioner.load_partition(client)[:]["row"], dtype=np.int64)
            for client in range(partitioner.num_partitions)
        ]
    except Exception as error:
        raise InputError(
            f"data.partition: the partitioner raised {describe_located(error)}. "
            f"The columns that it can use are {', '.join(columns)}."
        ) from error
    names = tuple(map(str, range(len(shares))))
    return replace(source, client_names=names, owners=_owners(shares, source.train_rows))


def _columns(source: Source, rows: Indices) -> dict[str, np.ndarray]:
    columns = {"row": rows}
    if (labels := source.examples.labels) is not None and source.target.kind in ("class", "number"):
        columns["label"] = labels.reshape(len(labels), -1)[:, 0].numpy()[rows]
    if source.owners is not None and source.client_names is not None:
        columns["client"] = np.array(source.client_names)[source.owners[rows]]
    return columns


def _owners(shares: list[Indices], rows: int) -> Indices:
    """A row has one owner at most, which every privacy guarantee assumes."""
    owners, copies = np.full(rows, len(shares)), np.zeros(rows, dtype=np.int64)
    for client in reversed(range(len(shares))):
        owners[shares[client]] = client
        np.add.at(copies, shares[client], 1)
    if not copies.any():
        raise InputError("data.partition: the partitioner gave no client any rows.")
    for faults, fate in (
        (copies == 0, "to no client. They are left out"),
        (copies > 1, "more than once. Each goes to its first client only"),
    ):
        if count := np.count_nonzero(faults):
            logger.warning(
                "The partitioner gave %s of %s rows %s.", f"{count:,}", f"{rows:,}", fate
            )
    return owners
