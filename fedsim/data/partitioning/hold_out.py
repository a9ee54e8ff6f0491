"""Which of the clients' rows are held out, where the source has no separate set.

A row's lot is a keyed hash of its own inputs, or of its person. So no other row, and no client's
name, number or size, can move it in or out of training, which privacy needs. `DataRules` has the
exceptions.
"""

import logging
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from fedsim.data.examples import SAME_DRAWS, Examples, Resident, at
from fedsim.data.federation import Indices
from fedsim.data.rules import DataRules
from fedsim.data.source import Source
from fedsim.errors import InputError
from fedsim.inputs import input_tensors
from fedsim.randomness import stream

logger = logging.getLogger(__name__)

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]

_BLOCK_VALUES = 2**20
_UNREADABLE = np.uint64(2**64 - 1)


class HoldOut:
    def __init__(self, source: Source, owners: Indices, rules: DataRules, seed: int) -> None:
        self._source, self._owners, self._rules, self._seed = source, owners, rules, seed

    def __call__(self, rows: Indices, fraction: float, key: str) -> tuple[Indices, Indices]:
        """The rows kept, and the rows held out."""
        if not (fraction and len(rows)):
            return rows, rows[:0]
        held = self._by_content(rows, fraction, key)
        if held is None:
            held = _by_position(self._owners[rows], fraction, key, self._seed)
        if not held.any():
            logger.warning("data.%s = %g holds out no rows: there are too few.", key, fraction)
        return rows[~held], rows[held]

    def _by_content(self, rows: Indices, fraction: float, key: str) -> Mask | None:
        """None where only privacy would justify it: a pass over the rows, or a poor split."""
        if (persons := self._source.persons) is not None:
            lots = _mixed(persons[rows].astype(np.uint64), stream(self._seed, f"{key} persons"))
            return lots < fraction * 2.0**64
        is_cheap = self._rules == DataRules.PLAIN and isinstance(self._source.examples, Resident)
        if not (is_cheap or self._rules == DataRules.PRIVATE):
            return None
        hashes = self._hashes[rows]
        lots = _mixed(hashes, stream(self._seed, f"{key} rows"))
        held = (lots < fraction * 2.0**64) & (hashes != _UNREADABLE)  # which could not be scored
        distinct = 1 + np.count_nonzero(np.diff(np.sort(hashes)))  # np.unique is far slower
        repeat = 2 * distinct < len(rows)
        if is_cheap:
            owners = self._owners[rows]
            if repeat or not held.any() or not np.isin(owners[held], owners[~held]).all():
                return None
        if repeat:
            logger.warning(
                "data.%s: the %s rows have only %s different inputs. Under privacy, like ones are "
                "held out together, which can skew the scores. Give a separate set.",
                *(key, f"{len(rows):,}", f"{distinct:,}"),
            )
        return held

    @cached_property
    def _hashes(self) -> Hashes:
        source = self._source
        return (
            source.hashes() if source.hashes else _hash_examples(source.examples, source.train_rows)
        )


def _by_position(owners: Indices, fraction: float, key: str, seed: int) -> Mask:
    """`fraction` of each client's rows, but never its last."""
    order = np.argsort(owners, kind="stable")
    clients = owners[order]
    sizes = np.bincount(clients)
    places = np.arange(len(owners)) - (np.cumsum(sizes) - sizes)[clients]
    mixed = _mixed((clients << 32 | places).astype(np.uint64), stream(seed, f"{key} rows"))
    lots = (mixed >> np.uint64(32)).astype(np.int64)
    counts = held_counts(sizes, fraction, stream(seed, key))
    held = np.empty(len(owners), dtype=bool)
    held[order[np.argsort(clients << 32 | lots, kind="stable")]] = places < counts[clients]
    return held


def held_counts(sizes: Indices, fraction: float, rng: Generator) -> Indices:
    """`fraction` of each client's rows, but never its last. Client c takes the c-th draw."""
    # Rounding at random keeps the fraction right over many small clients.
    counts = np.floor(sizes * fraction + rng.random(len(sizes))).astype(np.int64)
    return np.minimum(counts, sizes - 1)


def _mixed(bits: Hashes, rng: Generator) -> Hashes:
    for key in rng.integers(2**64, size=3, dtype=np.uint64):
        bits = (bits ^ key) * np.uint64(0x9E3779B97F4A7C15)
        bits ^= bits >> np.uint64(32)
    return bits


def hash_rows(parts: Iterable[np.ndarray]) -> Hashes:
    """Each part is `[rows, ...]`. Floats count as float32, so that a wider copy hashes alike."""
    total = np.zeros(1, np.uint64)
    for number, part in enumerate(parts):
        values = part.reshape(len(part), -1)
        if values.dtype.kind == "f":
            with np.errstate(over="ignore"):
                values = (values.astype(np.float32) + np.float32(0)).view(np.uint32)  # without -0
        factors = stream(0, "row hashes", number).integers(2**64, size=values.shape[1], dtype="u8")
        total = total + np.einsum("rv,v->r", values.astype(np.uint64), factors | np.uint64(1))
    return total


def _hash_examples(examples: Examples, count: int) -> Hashes:
    if not isinstance(examples, Resident):
        logger.info(
            "Under privacy a row is held out by its inputs, so each is read once first. A separate "
            "test set would spare that."
        )
    examples, hashes, first, step = at(examples, SAME_DRAWS), np.zeros(count, np.uint64), 0, 1
    while first < count:
        rows = np.arange(first, min(first + step, count))
        hashes[rows], width = _hash_block(examples, rows)
        first, step = first + step, max(1, _BLOCK_VALUES // width)
    return hashes


def _hash_block(examples: Examples, rows: Indices) -> tuple[Hashes, int]:
    """Also how many values a row has. One that cannot be read fails later, as any such does."""
    try:
        x, _ = examples.take(torch.from_numpy(rows))
    except InputError:
        if len(rows) == 1:
            return np.full(1, _UNREADABLE), _BLOCK_VALUES
        halves = [_hash_block(examples, half)[0] for half in np.array_split(rows, 2)]
        return np.concatenate(halves), _BLOCK_VALUES
    tensors = input_tensors(x if isinstance(x, torch.Tensor) else dict(sorted(x.items())))
    arrays = [t.float().numpy() for t in tensors]  # one fraction can turn all integers to floats
    least = getattr(examples, "longest", None) or 1  # the next texts may be longer than these
    return hash_rows(arrays), max(least, sum(array[0].size for array in arrays))
