"""Random streams keyed by seed, purpose, round and client.

No draw depends on an earlier one, so neither a restart nor the order of clients changes a result.
"""

import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.random.bit_generator import ISeedSequence

_NEWLY_SEEDED = torch.Generator().manual_seed(0).get_state().numpy().view(np.uint64)


def stream(seed: int, purpose: str, round: int = 0, client: int = 0) -> np.random.Generator:
    key: Any = _HashedKey(f"{seed} {purpose} {round} {client}")
    return np.random.Generator(np.random.PCG64(key))


class _HashedKey(ISeedSequence):
    """Seeds a generator several times as fast as numpy's SeedSequence: each client needs one."""

    def __init__(self, key: str) -> None:
        self._hash = hashlib.shake_128(key.encode())

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.frombuffer(self._hash.digest(n_words * np.dtype(dtype).itemsize), dtype)


def torch_stream(source: np.random.Generator, device: torch.device) -> torch.Generator:
    return next(torch_streams([source], device))


def torch_streams(
    sources: Iterable[np.random.Generator], device: torch.device
) -> Iterator[torch.Generator]:
    if device.type != "cpu":
        yield from (torch.Generator(device).manual_seed(int(s.integers(2**63))) for s in sources)
        return
    # The CPU's generator keeps only 32 bits of a seed, so among many clients and rounds two would
    # draw the same noise. Fill the 624 words of its Mersenne Twister instead.
    state = _NEWLY_SEEDED.copy()
    words, as_tensor = state[3 : 3 + 624], torch.from_numpy(state.view(np.uint8))
    for source in sources:
        bits = source.bit_generator.random_raw(1 + 624 // 2)
        state[0], words[:] = bits.item(0) >> 1, bits[1:].view(np.uint32)
        yield torch.Generator().set_state(as_tensor)


def torch_generators(device: torch.device) -> list[torch.Generator]:
    """The global generators that layers such as dropout draw from."""
    if device.type == "cuda" and torch.cuda.is_initialized():
        index = torch.cuda.current_device() if device.index is None else device.index
        return [torch.default_generator, torch.cuda.default_generators[index]]
    if device.type == "mps":
        return [torch.default_generator, torch.mps._get_default_mps_generator()]
    return [torch.default_generator]


@contextmanager
def seeded_torch(source: np.random.Generator, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators, then put them back as they were."""
    generators = torch_generators(device)
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.set_state(torch_stream(source, generator.device).get_state())
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def seeded_globals(source: np.random.Generator, device: torch.device) -> Iterator[None]:
    """The same for Python's and numpy's too: Flower and users' code draw from them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(source.bytes(32))
    np.random.seed(source.integers(2**32, size=8))
    try:
        with seeded_torch(source, device):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
