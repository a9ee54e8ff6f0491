"""The sum of every client's reply, as integers modulo 2^64.

Deployed sites mask their integers, and the masks cancel in the sum. So a simulation leaves the
masks out, and has the same sum.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedsim.clients.engine import NOT_FINITE, Failure, Updates, describe_failures, row_of
from fedsim.data.federation import Indices
from fedsim.errors import RunError
from fedsim.learning.state import ModelState, Weights
from fedsim.rounds.aggregators import shifted
from fedsim.rounds.records import Aggregate, Reply

logger = logging.getLogger(__name__)

OUT_OF_RANGE = "its update or loss is too large for secure aggregation's integers"

_UNIT, _LOSS_UNIT = 2.0**-30, 2.0**-20
_LARGEST = 2.0**62  # in units. The clients' shares add up to 1, so their sum cannot wrap round


class Encoding(Protocol):
    @property
    def length(self) -> int: ...

    def encode(self, updates: Updates, index: int) -> np.ndarray | str:
        """One client's int64 values, or why it has none."""

    def decode(self, total: np.ndarray) -> Reply: ...


@dataclass(frozen=True)
class FixedPoint:
    """A client's changes to parameters, buffers and method state, and its loss, by its weight."""

    start: ModelState
    weights: Indices
    total_weight: int
    has_losses: bool

    @property
    def length(self) -> int:
        return sum(tensor.numel() for tensor in self.start.tensors()) + 1

    def encode(self, updates: Updates, index: int) -> np.ndarray | str:
        changes = [
            _flat(updates.of(index)),
            *_changes(self.start.buffers, row_of(updates.buffers, index)),
            *_changes(self.start.method, row_of(updates.reports, index)),
            _flat(updates.losses[index]) * (_UNIT / _LOSS_UNIT),
        ]
        units = np.concatenate(changes) / _UNIT
        if not np.isfinite(units).all():
            return NOT_FINITE
        if np.abs(units).max() >= _LARGEST:
            return OUT_OF_RANGE
        share = self.weights[updates.clients[index]] / self.total_weight
        return np.rint(units * share).astype(np.int64)

    def decode(self, total: np.ndarray) -> Reply:
        starts = self.start.tensors()
        changes = torch.from_numpy(total[:-1] * _UNIT).split([t.numel() for t in starts])
        ends = (
            shifted(start.cpu(), change.view(start.shape)).to(start.device)
            for start, change in zip(starts, changes, strict=True)
        )
        end = ModelState(
            next(ends),
            {name: next(ends) for name in self.start.buffers},
            {name: next(ends) for name in self.start.method},
        )
        loss = float(total[-1] * _LOSS_UNIT) if self.has_losses else None
        return Reply(list(range(len(self.weights))), end, self.total_weight, loss)


def _flat(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().double().reshape(-1).numpy()


def _changes(starts: Weights, ends: Weights) -> list[np.ndarray]:
    """A constant has none, even if it is infinite."""
    pairs = ((_flat(start), _flat(ends.get(name, start))) for name, start in starts.items())
    with np.errstate(invalid="ignore"):
        return [np.where(np.isclose(a, b, 0, 0, equal_nan=True), 0, b - a) for a, b in pairs]


@dataclass(frozen=True)
class Masked(Updates):
    """A deployed site's reply. It has no changes to read."""

    words: np.ndarray = field(kw_only=True)

    @classmethod
    def of_site(cls, client: int, words: np.ndarray) -> "Masked":
        return cls([client], [], {}, torch.zeros(1), words=words)


class SecureSum:
    """Of all clients or of none: the sum without one, and its late reply, would give it away."""

    def __init__(self, encoding: Encoding, clients: int) -> None:
        self._encoding = encoding
        # The last word is the sum of the others. It shows whether the masks have cancelled.
        self.words = np.zeros(encoding.length + 1, np.uint64)
        self.failures: dict[int, str] = {}
        self._missing = set(range(clients))

    def add(self, result: Updates | Failure) -> None:
        if isinstance(result, Failure):
            self.failures[result.client] = result.reason
            return
        if result.metrics:
            _warn_of_metrics()
        for index, client in enumerate(result.clients):
            if isinstance(result, Masked):
                self.words += result.words
            elif isinstance(values := self._encoding.encode(result, index), str):
                self.failures[client] = values
            else:
                words = values.view(np.uint64)
                self.words += np.append(words, words.sum())
            self._missing.remove(client)

    def finish(self) -> Aggregate:
        if failures := dict.fromkeys(self._missing, "it was not asked") | self.failures:
            raise lost_round(failures)
        if self.words[:-1].sum() != self.words[-1]:
            raise RunError(
                "The round is lost: the sites' masks do not cancel, so a reply was changed on "
                "its way or belongs to another round. The model is as it was."
            )
        return Aggregate(self._encoding.decode(self.words[:-1].view(np.int64)), {})


def lost_round(failures: dict[int, str], names: Sequence[str] | None = None) -> RunError:
    return RunError(
        "The round is lost, as secure aggregation cannot go on without "
        f"{describe_failures(failures, names)}. Mend that, and resume."
    )


@cache
def _warn_of_metrics() -> None:
    logger.warning("The numbers that clients report are left out under secure aggregation.")
