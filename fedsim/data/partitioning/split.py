"""From a source to a federation: who owns each row, and which rows are held out."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fedsim.data.examples import Resident
from fedsim.data.federation import ClientData, Federation, Indices, Runs
from fedsim.data.partitioning.hold_out import HoldOut, held_counts
from fedsim.data.partitioning.partitions import (
    PARTITIONS,
    PartitionOptions,
    deal,
    rows_by_class,
    topped_up,
)
from fedsim.data.rules import DataRules
from fedsim.data.source import UNASSIGNED, Source
from fedsim.errors import InputError, suggestion
from fedsim.randomness import stream

logger = logging.getLogger(__name__)

NATURAL = "natural"
SCORED_CLIENTS = 10_000
SCORED_CLIENTS_ON_DEMAND = 1000  # whose rows must be made again for each evaluation
_QUANTILES = 10
_BY_PLACE = {"tokens": "token", "pixels": "pixel", "image": "pixel"}
_BY_LABEL = ("dirichlet", "shards")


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
    min_examples: int | None = None,
    normalize: bool = False,
    rules: DataRules = DataRules.PLAIN,
    may_be_empty: bool = False,
    hides_test: bool = False,
) -> Federation:
    """Divide `source` among clients. A fraction applies if it has no separate set of that kind.

    With `hides_test`, the test rows are set aside as always, and then bear on nothing.
    """
    if source.sizes is not None:
        if partition != NATURAL or normalize:
            raise InputError(
                f"data.{'normalize' if normalize else 'partition'}: these clients are made on "
                "demand, so their rows are never all at hand. Remove it, or lower data.clients."
            )
        federation = _federate_population(source, test_fraction, validation_fraction, seed, device)
        _check_sizes(federation.train.sizes, min_examples, may_be_empty)
        return replace(federation, test=None) if hides_test else federation
    if partition != NATURAL:
        options = PartitionOptions(clients, alpha, shards_per_client)
        source = replace(
            source, client_names=None, owners=_partition(source, partition, options, seed)
        )
    elif source.client_names is None:
        raise InputError(
            f"data.partition: this source has no clients of its own. {suggestion('', PARTITIONS)}"
        )
    else:
        clients = len(source.client_names)
    least = None if partition == NATURAL else min_examples
    if least and source.persons is not None:
        raise InputError(
            "data.min_examples: it moves single rows, and data.person_column keeps a person's "
            "together. Remove it."
        )
    top_up = partial(_top_up, source, partition, clients, least, stream(seed, "min_examples"))
    fractions = test_fraction, validation_fraction
    split = _split(source, clients, *fractions, seed, rules, top_up, hides_test)
    if not len(split.train) and (normalize or not may_be_empty):
        raise InputError(
            "data.test_fraction: every row is held out, so none is left to train on. Lower it or "
            "data.validation_fraction, or add rows that differ."
        )
    _check_sizes(
        np.bincount(split.owners[split.train], minlength=clients), min_examples, may_be_empty
    )
    if source.fit:
        source = replace(source.fit(split.train), client_names=source.client_names)
    return _place(source, split, device, normalize)


def _partition(source: Source, partition: str, options: PartitionOptions, seed: int) -> Indices:
    if partition not in PARTITIONS:
        raise InputError(
            f"data.partition {partition!r} is unknown. {suggestion(partition, PARTITIONS)}"
        )
    firsts: Any = slice(source.train_rows)
    places, count, what = firsts, source.train_rows, "rows"
    if source.persons is not None:  # who go where their first row would
        _, firsts, places = np.unique(
            source.persons[firsts], return_index=True, return_inverse=True
        )
        count, what = len(firsts), "persons"
    if options.clients > count:
        raise InputError(
            f"data.clients is {options.clients:,}, but there are only {count:,} {what} "
            "to divide among them. Lower data.clients."
        )
    if partition in _BY_LABEL:
        _require_strata(source, partition)
    strata = _strata(source)[firsts]
    return PARTITIONS[partition](strata, options, stream(seed, "partition"))[places]


def _top_up(
    source: Source,
    partition: str,
    clients: int,
    least: int | None,
    rng: Generator,
    owners: Indices,
    rows: Indices,
) -> None:
    """Move some of `rows` to other `owners`, so that each client has `least` of them."""
    if least is None:
        return
    if clients * least > len(rows):
        raise InputError(
            f"data.min_examples: {clients:,} clients with {least:,} rows each need "
            f"{clients * least:,}, but only {len(rows):,} are there to train on. Lower it or "
            "data.clients."
        )
    labels = _strata(source)[rows] if partition in _BY_LABEL else np.zeros_like(rows)
    owners[rows] = topped_up(owners[rows], labels, clients, least, rng)


def _check_sizes(sizes: Indices, least: int | None, may_be_empty: bool) -> None:
    if least and (short := np.count_nonzero(sizes < least)):
        raise InputError(
            f"data.min_examples: {short:,} of the {len(sizes):,} clients have fewer than {least:,} "
            "training rows, and only a built-in partition moves rows. The smallest has "
            f"{sizes.min():,}. Lower it, or remove it."
        )
    if not may_be_empty and (empty := np.count_nonzero(sizes == 0)):
        logger.warning(
            "%s of the %s clients have no rows to train on. They still take places in a cohort, "
            "%.1f%% of them on average. With a built-in partition, data.min_examples prevents it.",
            *(f"{empty:,}", f"{len(sizes):,}", 100 * empty / len(sizes)),
        )


def _require_strata(source: Source, partition: str) -> None:
    skews = f"data.partition: {partition!r} divides rows by their label"
    if place := _BY_PLACE.get(source.target.kind):
        raise InputError(f'{skews}, but these have one for each {place}. Use "iid" or "quantity".')
    if source.examples.labels is None:
        raise InputError(
            f"{skews}, but finding those would mean reading every row. List them in the data "
            'set\'s `targets`, or use "iid" or "quantity".'
        )


def _strata(source: Source) -> Indices:
    """What rows are skewed and dealt by: their class, or the tenth in which their number falls."""
    labels = source.examples.labels
    if labels is None or source.target.kind in _BY_PLACE:
        return np.zeros(len(source.examples), dtype=np.int64)
    if source.target.kind == "class":
        return labels.numpy()
    if source.target.kind == "labels":  # the first that it has; those with none come last
        return np.pad(labels.numpy() >= 0.5, [(0, 0), (0, 1)], constant_values=True).argmax(axis=1)
    values = labels.reshape(len(labels), -1)[:, 0].numpy()
    edges = np.quantile(values[: source.train_rows], np.arange(1, _QUANTILES) / _QUANTILES)
    return np.searchsorted(edges, values)


@dataclass(frozen=True)
class _Split:
    clients: int
    owners: Indices  # for every row of the source; the number `clients` stands for nobody
    train: Indices
    test: Indices
    validation: Indices
    scored_clients: int | None


def _split(
    source: Source,
    clients: int,
    test_fraction: float,
    validation_fraction: float,
    seed: int,
    rules: DataRules,
    top_up: Callable[[Indices, Indices], None],
    hides_test: bool,
) -> _Split:
    assert source.owners is not None
    owners, ends = source.owners, np.cumsum([source.train_rows, source.validation_rows])
    train, validation, test = np.split(np.arange(len(source.examples)), ends)
    owners = np.pad(owners, (0, len(source.examples) - len(owners)), constant_values=UNASSIGNED)
    train = train[owners[train] < clients]  # a partitioner may leave rows out
    top_up(owners, train)  # first, so that such a client gets its part of the held-out rows
    if hides_test:  # or their labels would decide who is dealt which validation row
        owners[test] = clients
    if len(shared := np.flatnonzero(owners == UNASSIGNED)):
        if source.client_names is not None:
            logger.info(
                "Held-out rows that name no client are dealt out for per-client figures: %s.",
                f"{len(shared):,}",
            )
        strata, rng = _strata(source), stream(seed, "deal test set")
        owners[shared] = _deal_shared(strata[shared], strata[train], owners[train], clients, rng)
    holding_out = HoldOut(source, owners, rules, seed)
    if not source.test_rows:
        train, test = holding_out(train, test_fraction, "test_fraction")
    if not source.validation_rows:
        train, validation = holding_out(train, validation_fraction, "validation_fraction")
    top_up(owners, train)
    test = test[:0] if hides_test else test
    cap = SCORED_CLIENTS
    if clients <= cap or not any(r[0] < source.train_rows for r in (test, validation) if len(r)):
        return _Split(clients, owners, train, test, validation, None)
    is_scored = np.isin(owners, _scored_sample(clients, cap, seed))
    is_scored[source.train_rows :] = True  # a separate set is scored whole
    test, validation = test[is_scored[test]], validation[is_scored[validation]]
    return _Split(clients, owners, train, test, validation, cap)


def _deal_shared(
    labels: Indices, train_labels: Indices, owners: Indices, clients: int, rng: Generator
) -> Indices:
    """Owners for the shared rows: a client's part of a class is its part in training."""
    train_rows = rows_by_class(train_labels)
    dealt = np.full(len(labels), clients)
    for label, rows in rows_by_class(labels).items():
        if label in train_rows:
            dealt[rows] = deal(len(rows), np.bincount(owners[train_rows[label]]), rng)
    if unowned := np.count_nonzero(dealt == clients):
        logger.warning(
            "%d held-out rows are of classes that no client holds. They count only overall.",
            unowned,
        )
    return dealt


def _place(source: Source, split: _Split, device: torch.device, normalize: bool) -> Federation:
    examples = source.examples
    if normalize:
        x = examples.x if isinstance(examples, Resident) else None
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1):
            raise InputError(
                "data.normalize: it needs inputs that are one tensor of floats, held in memory. "
                "Remove the key, and scale the inputs where they are made."
            )
        examples = Resident(_standardize(x, split.train), cast(Resident, examples).y)
    examples = examples.to(device)
    owners = split.owners.astype(np.min_scalar_type(-1 - split.clients))  # for a radix sort

    def by_client(rows: Indices) -> ClientData:
        rows = rows[np.argsort(owners[rows], kind="stable")]
        offsets = np.searchsorted(owners[rows], np.arange(split.clients + 1))
        return ClientData(examples, rows, offsets)

    weights = None if source.weights is None else source.weights.to(device)
    separate = {"test": source.test_rows, "validation": source.validation_rows}
    return Federation(
        train=replace(by_client(split.train), weights=weights),
        test=by_client(split.test) if len(split.test) else None,
        validation=by_client(split.validation) if len(split.validation) else None,
        target=source.target,
        fingerprint=_fingerprint(source, split, normalize),
        client_names=source.client_names,
        separate=frozenset(name for name, rows in separate.items() if rows),
        schema=source.schema,
        inferred=source.inferred,
        scored_clients=split.scored_clients,
        persons=source.persons,
        open_scales=source.open_scales,
        owned=source.owned_splits,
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
    arrays = [split.owners, split.train, split.test, split.validation]
    if source.weights is not None:
        arrays.append(source.weights.numpy())
    if source.persons is not None:
        arrays.append(source.persons)
    digest = hashlib.sha256(repr((split.clients, normalize, *map(len, arrays))).encode())
    digest.update(source.examples.digest())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _scored_sample(clients: int, cap: int, seed: int) -> Indices:
    """The clients whose held-out rows are scored, in order."""
    logger.info(
        "Held-out rows are scored for a sample of %s of the %s clients.", f"{cap:,}", f"{clients:,}"
    )
    return np.sort(stream(seed, "scored clients").choice(clients, cap, replace=False))


def _federate_population(
    source: Source,
    test_fraction: float,
    validation_fraction: float,
    seed: int,
    device: torch.device,
) -> Federation:
    """A client's rows are alike, so its last ones are held out. No array has an entry per row."""
    sizes = source.sizes
    assert sizes is not None
    starts, examples = sizes.cumsum() - sizes, source.examples.to(device)
    digest = hashlib.sha256(source.examples.digest() + sizes.tobytes())
    is_scored = np.zeros(len(sizes), dtype=bool)
    if test_fraction or validation_fraction:
        is_scored[_scored_sample(len(sizes), min(len(sizes), SCORED_CLIENTS_ON_DEMAND), seed)] = (
            True
        )

    def by_client(starts: Indices, sizes: Indices) -> ClientData | None:
        runs = Runs(starts, np.concatenate([[0], sizes.cumsum()]))
        digest.update(runs.offsets.data)
        return ClientData(examples, runs, runs.offsets) if len(runs) else None

    held = {}
    for split, fraction in {"test": test_fraction, "validation": validation_fraction}.items():
        counts = held_counts(sizes, fraction, stream(seed, f"{split}_fraction"))
        sizes = sizes - counts
        held[split] = by_client(starts + sizes, counts * is_scored) if fraction else None
    train = by_client(starts, sizes)
    assert train is not None
    return Federation(
        *(train, held["test"], held["validation"], source.target, digest.hexdigest()),
        scored_clients=int(is_scored.sum()) or None,
    )
