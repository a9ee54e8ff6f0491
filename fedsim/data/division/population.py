"""Populations too large to score whole, or to list row by row."""

import hashlib
import logging

import numpy as np
import torch
from numpy.random import Generator

from fedsim.data.federation import ClientData, Federation, Indices, Runs
from fedsim.data.source import Source
from fedsim.randomness import stream

logger = logging.getLogger(__name__)

SCORED_CLIENTS = 10_000
SCORED_CLIENTS_ON_DEMAND = 1000  # whose rows must be made again for each evaluation


def held_counts(sizes: Indices, fraction: float, rng: Generator) -> Indices:
    """`fraction` of each client's rows, but never its last. Client c takes the c-th draw."""
    # Rounding at random keeps the fraction right over many small clients.
    counts = np.floor(sizes * fraction + rng.random(len(sizes))).astype(np.int64)
    return np.minimum(counts, sizes - 1)


def scored_sample(clients: int, cap: int, seed: int) -> Indices:
    """The clients whose held-out rows are scored, in order."""
    logger.info(
        "Held-out rows are scored for a sample of %s of the %s clients.", f"{cap:,}", f"{clients:,}"
    )
    return np.sort(stream(seed, "scored clients").choice(clients, cap, replace=False))


def federate_population(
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
        is_scored[scored_sample(len(sizes), min(len(sizes), SCORED_CLIENTS_ON_DEMAND), seed)] = True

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
