"""Dividing rows by one of Flower Datasets' partitioners."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from fedsim.data.federation import Indices
from fedsim.data.source import Source
from fedsim.errors import InputError
from fedsim.user_code import describe_located

logger = logging.getLogger(__name__)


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
    if (labels := source.examples.labels) is not None and source.target.kind != "tokens":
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
