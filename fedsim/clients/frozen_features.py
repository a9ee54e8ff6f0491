"""The output of a model's frozen prefix, computed once for each row and not at every step."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import vmap

from fedsim.clients.frozen_prefix import Split, split_model
from fedsim.data.examples import Block, Examples, Indices, Resident
from fedsim.data.federation import ClientData, Federation
from fedsim.device_errors import raise_device_error
from fedsim.errors import describe
from fedsim.inputs import Inputs, cloned, each_input, input_tensors, made_up, pick
from fedsim.kernels import uncompiled
from fedsim.randomness import seeded_globals, stream
from fedsim.tensors import sent
from fedsim.vmap.program import vmap_fallbacks

logger = logging.getLogger(__name__)

_LEAST_ROOM = 2**31  # bytes, for all splits' features
_BATCH_SIZE = 256
_BATCH_BYTES = 2**26
_TRIAL_ROWS = 6


@dataclass
class FeatureCache:
    split: Split
    is_isolated: bool  # each row runs alone, so that it cannot change another's features
    like: Inputs  # the features of a few rows
    is_trying: bool = False

    def of(self, data: ClientData) -> ClientData:
        """`data` with features for inputs. None is computed until one is read."""
        return replace(data, examples=_Features(self, data.examples, data))

    @contextmanager
    def trials(self) -> Iterator[None]:
        """Reads inside compute just their own rows, so that preparing a run fills no table."""
        self.is_trying = True
        try:
            yield
        finally:
            self.is_trying = False

    @torch.no_grad()
    def compute(self, x: Inputs) -> Inputs:
        prefix = self.split.prefix
        if not self.is_isolated:
            return prefix(x)
        with uncompiled(), vmap_fallbacks():
            alone = vmap(prefix)(each_input(lambda t: t.unsqueeze(1), x))
        return each_input(lambda t: t.squeeze(1), alone)


def plan_cache(
    model: nn.Module,
    federation: Federation,
    chunk_bytes: int,
    *,
    is_private: bool,
    may_read_buffers: bool,
) -> FeatureCache | None:
    """None where caching would not pay, or might change the result."""
    train = federation.train
    if not isinstance(train.examples, Resident) or train.augment:
        return None
    x, _ = train.read(train.rows[np.linspace(0, len(train.rows) - 1, _TRIAL_ROWS).astype(int)])
    try:
        with seeded_globals(stream(0, "trial"), train.device):
            # The choice holds for every client, so under privacy no client's rows may make it.
            x = each_input(made_up, x) if is_private else x
            if (split := split_model(model, x, may_read_buffers)) is None:
                return None
            cache = FeatureCache(split, is_private, like=x)
            cache.like = cache.compute(cloned(x))
    except Exception as error:
        raise_device_error(error)
        logger.debug("No features are cached: a trial raised %s.", describe(error))
        return None
    rows = sum(len(data.rows) for data in (train, federation.test, federation.validation) if data)
    size = rows * sum(tensor[0].nbytes for tensor in input_tensors(cache.like))
    if size > max(_LEAST_ROOM, chunk_bytes):
        return None
    logger.info("The model's frozen part runs once for each row, into %.1f MiB.", size / 2**20)
    return cache


@dataclass(frozen=True)
class _Table:
    features: Inputs
    places: Tensor  # of each example in `features`; 0 for other splits' rows, which only pad
    errors: dict[int, str]  # by row


@dataclass(frozen=True)
class _Features:
    cache: FeatureCache
    source: Examples
    data: ClientData  # whose rows are cached

    def __len__(self) -> int:
        return len(self.source)

    @property
    def device(self) -> torch.device:
        return self.source.device

    @cached_property
    def labels(self) -> Tensor:
        assert self.source.labels is not None
        return self.source.labels

    def take(self, rows: Tensor) -> Block:
        if self.cache.is_trying:
            x, y = self.source.take(rows)
            return cloned(self.cache.compute(x)), y
        table = self._table
        # As an unreadable row does, it fails its client, or counts as zero at the sample level.
        if table.errors and (failed := table.errors.keys() & rows.tolist()):
            raise RuntimeError(f"the model's frozen part raised {table.errors[min(failed)]}")
        rows = sent(rows, self.device)
        places = table.places.index_select(0, rows)
        return pick(table.features, places), self.labels.index_select(0, rows)

    def to(self, device: torch.device) -> Examples:
        raise NotImplementedError("features are made for one device")

    def widened(self) -> Examples:
        raise NotImplementedError("features are made in the model's type")

    def digest(self) -> bytes:
        return self.source.digest()

    @cached_property
    def _table(self) -> _Table:
        """All at once, in fixed batches, so that a resumed run computes the same bits."""
        rows, errors = np.unique(self.data.rows[:]), dict[int, str]()
        features = each_input(lambda t: t.new_zeros(len(rows), *t.shape[1:]), self.cache.like)

        def fill(part: Indices, first: int) -> None:
            try:
                found = self.cache.compute(self.source.take(torch.from_numpy(part))[0])
                for table, block in zip(input_tensors(features), input_tensors(found), strict=True):
                    if block.shape != (len(part), *table.shape[1:]):
                        raise ValueError(f"it gave features of shape {tuple(block.shape)}")
                    table[first : first + len(part)] = block
                return
            except Exception as error:
                raise_device_error(error)
                reason = describe(error)
            if half := len(part) // 2:
                fill(part[:half], first)
                fill(part[half:], first + half)
            else:
                errors[int(part[0])] = reason

        size = min(_BATCH_SIZE, max(1, _BATCH_BYTES // self.cache.split.work_bytes))
        for first in range(0, len(rows), size):
            fill(rows[first : first + size], first)
        places = np.zeros(len(self), dtype=np.int64)
        places[rows] = np.arange(len(rows))
        return _Table(features, sent(places, self.device), errors)
