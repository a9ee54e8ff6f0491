"""From a source to a federation: who owns each row, and which rows are held out."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import Dataset

from fedsim.data.datasets import stack_datasets
from fedsim.data.federation import ClientData, Federation, Indices
from fedsim.data.partitions import PARTITIONS, Division, deal, rows_by_class, shuffled_ranks
from fedsim.data.sources import Source
from fedsim.errors import InputError, suggestion
from fedsim.randomness import stream

logger = logging.getLogger(__name__)


def federate(
    source: Source,
    *,
    clients: int,
    partition: str,
    alpha: float,
    shards_per_client: int,
    test_fraction: float,
    validation_fraction: float,
    seed: int,
    device: torch.device,
    normalize: bool = False,
) -> Federation:
    """Divide `source` among clients. `test_fraction` applies if it has no shared test set."""
    if partition not in PARTITIONS:
        raise InputError(
            f"data.partition {partition!r} is unknown. {suggestion(partition, PARTITIONS)}"
        )
    if clients > source.train_rows:
        raise InputError(
            f"data.clients is {clients:,}, but there are only {source.train_rows:,} rows to "
            "divide among them. Lower data.clients."
        )
    labels = source.y[: source.train_rows].numpy()
    division = Division(clients, alpha, shards_per_client)
    owners = PARTITIONS[partition](labels, division, stream(seed, "partition"))
    split = _split(source, owners, clients, test_fraction, validation_fraction, seed)
    return _place(source, split, device, normalize)


def federate_datasets(
    clients: Sequence[Dataset],
    test: Dataset | None,
    *,
    test_fraction: float,
    validation_fraction: float,
    seed: int,
    device: torch.device,
) -> Federation:
    """A client for each data set of (input, label) pairs. `test_fraction` applies if no `test`."""
    source, owners = stack_datasets(clients, test, seed)
    split = _split(source, owners, len(clients), test_fraction, validation_fraction, seed)
    return _place(source, split, device, normalize=False)


@dataclass(frozen=True)
class _Split:
    clients: int
    owners: Indices  # for every row of the source; the number `clients` stands for nobody
    train: Indices
    test: Indices
    validation: Indices


def _split(
    source: Source,
    owners: Indices,
    clients: int,
    test_fraction: float,
    validation_fraction: float,
    seed: int,
) -> _Split:
    train, test = np.split(np.arange(len(source.y)), [source.train_rows])
    if source.test_rows:
        test_owners = _deal_test_set(source, owners, clients, stream(seed, "deal test set"))
        owners = np.concatenate([owners, test_owners])
    else:
        train, test = _hold_out(train, owners, test_fraction, "test_fraction", seed)
    train, validation = _hold_out(train, owners, validation_fraction, "validation_fraction", seed)
    if empty := clients - len(np.unique(owners[train])):
        logger.info("%d of the %d clients have no rows to train on.", empty, clients)
    return _Split(clients, owners, train, test, validation)


def _deal_test_set(source: Source, owners: Indices, clients: int, rng: Generator) -> Indices:
    """Owners for the shared test rows: a client's part of a class is its part in training."""
    train_labels, test_labels = np.split(source.y.numpy(), [source.train_rows])
    train_rows = rows_by_class(train_labels)
    test_owners = np.full(source.test_rows, clients)
    for label, rows in rows_by_class(test_labels).items():
        if label in train_rows:
            test_owners[rows] = deal(len(rows), np.bincount(owners[train_rows[label]]), rng)
    if unowned := np.count_nonzero(test_owners == clients):
        logger.warning(
            "%d test rows are of classes that no client holds. They count in the overall score.",
            unowned,
        )
    return test_owners


def _hold_out(
    rows: Indices, owners: Indices, fraction: float, key: str, seed: int
) -> tuple[Indices, Indices]:
    """The rows kept and the rows held out: `fraction` of each client's, but never its last."""
    rng = stream(seed, key)
    owners = owners[rows]
    sizes = np.bincount(owners)
    # Rounding at random keeps the fraction right over many small clients.
    counts = np.minimum(np.floor(sizes * fraction + rng.random(len(sizes))), sizes - 1)
    starts = np.cumsum(sizes) - sizes
    held = shuffled_ranks(owners, rng) - starts[owners] < counts[owners]
    if fraction and not held.any():
        logger.warning("data.%s = %g holds out no rows: the clients are too small.", key, fraction)
    return rows[~held], rows[held]


def _place(source: Source, split: _Split, device: torch.device, normalize: bool) -> Federation:
    x = _standardize(source.x, split.train) if normalize else source.x
    x, y = x.to(device), source.y.to(device)

    def by_client(rows: Indices) -> ClientData:
        rows = rows[np.argsort(split.owners[rows], kind="stable")]
        offsets = np.searchsorted(split.owners[rows], np.arange(split.clients + 1))
        return ClientData(x, y, rows, offsets)

    return Federation(
        train=by_client(split.train),
        test=by_client(split.test) if len(split.test) else None,
        validation=by_client(split.validation) if len(split.validation) else None,
        classes=source.classes,
        fingerprint=_fingerprint(source, split, normalize),
    )


def _standardize(x: Tensor, train: Indices) -> Tensor:
    """Give each channel of `x` [rows, channels, ...] mean 0 and variance 1 over `train`."""
    pixels = x.reshape(*x.shape[:2], -1)
    # Pooling the moments of each row avoids a copy of the training rows.
    variances, means = (m[train].double() for m in torch.var_mean(pixels, dim=2, correction=0))
    mean = means.mean(0)
    deviation = (variances.mean(0) + means.var(0, correction=0)).sqrt()
    deviation[deviation == 0] = 1
    return (pixels - mean.to(x.dtype)[:, None]).div_(deviation.to(x.dtype)[:, None]).view_as(x)


def _fingerprint(source: Source, split: _Split, normalize: bool) -> str:
    arrays = source.y.numpy(), split.owners, split.train, split.test, split.validation
    layout = tuple(source.x.shape), source.x.dtype, split.clients, normalize, *map(len, arrays)
    digest = hashlib.sha256(repr(layout).encode())
    # As bytes, since numpy lacks some of torch's types.
    for array in (source.x.flatten().view(torch.uint8).numpy(), *arrays):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
