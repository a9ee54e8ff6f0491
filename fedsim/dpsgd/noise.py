"""The randomness that privacy rests on: seeded for simulation, or secure."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fedsim.randomness import torch_streams
from fedsim.tensors import sent


class NoiseSource(ABC):
    @abstractmethod
    def uniform(self, count: int) -> np.ndarray:
        """float64 values in [0, 1)."""

    @abstractmethod
    def normal(self, like: Tensor, deviation: float) -> Tensor:
        """Gaussian noise with the shape of `like`. Add it by `with_noise`."""

    @classmethod
    def normal_rows(
        cls, sources: Sequence[Self], deviations: Sequence[float], like: Tensor
    ) -> Tensor:
        """`normal` from each of these, stacked."""
        return torch.stack([s.normal(like, d) for s, d in zip(sources, deviations, strict=True)])

    def spacing(self, deviation: float) -> float:
        """Of the grid to which a noised sum is rounded. Zero for none."""
        return 0.0

    def noised(self, total: Tensor, deviation: float) -> Tensor:
        return with_noise(total, self.normal(total, deviation), self.spacing(deviation))

    def integers(self, bound: int, count: int) -> np.ndarray:
        return (self.uniform(count) * bound).astype(np.int64)

    def poisson_sample(self, size: int, rate: float) -> np.ndarray:
        """Each of `range(size)`, independently with probability `rate`."""
        if rate >= 1:
            return np.arange(size)
        # The gaps between picks are geometric, so the cost follows the picks and not the size.
        found, last = [np.empty(0)], -1.0
        while last < size:
            uniform = self.uniform(math.ceil(1.1 * rate * (size - last)) + 16)
            found.append(last + np.cumsum(1 + np.floor(np.log1p(-uniform) / math.log1p(-rate))))
            last = found[-1][-1]
        picks = np.concatenate(found)
        return picks[picks < size].astype(np.int64)


class SeededNoise(NoiseSource):
    """Whoever knows the seed can subtract this noise. Use one for `uniform` or for `normal`."""

    def __init__(self, make_source: Callable[[], np.random.Generator]) -> None:
        self._make_source = make_source  # on first use, since many are never drawn from
        self._source: np.random.Generator | None = None
        self._generator: torch.Generator | None = None

    def uniform(self, count: int) -> np.ndarray:
        self._source = self._source or self._make_source()
        return self._source.random(count)

    def normal(self, like: Tensor, deviation: float) -> Tensor:
        return self.normal_rows([self], [deviation], like)[0]

    @classmethod
    def normal_rows(
        cls, sources: Sequence[Self], deviations: Sequence[float], like: Tensor
    ) -> Tensor:
        new = [source for source in sources if source._generator is None]
        made = torch_streams((source._make_source() for source in new), like.device)
        for source, generator in zip(new, made, strict=True):
            source._generator = generator
        rows = like.new_empty(len(sources), *like.shape)
        for row, source, deviation in zip(rows.unbind(), sources, deviations, strict=True):
            row.normal_(0, deviation, generator=source._generator)
        return rows


class SecureNoise(NoiseSource):
    """AES-256 in counter mode, with a key from the operating system that is never stored."""

    # A sum of draws fills the gaps that one floating-point draw leaves, and that an attacker
    # could otherwise read (Holohan and Braghin, arXiv 2107.10138).
    _DRAWS = 4

    def __init__(self, key: bytes | None = None) -> None:
        self._key = key or os.urandom(32)

    def rewound(self) -> "SecureNoise":
        return SecureNoise(self._key)

    @cached_property
    def _stream(self) -> Any:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        return Cipher(algorithms.AES256(self._key), modes.CTR(bytes(16))).encryptor()

    def uniform(self, count: int) -> np.ndarray:
        words = np.frombuffer(self._stream.update(bytes(8 * count)), dtype=np.uint64)
        return ((words >> 12) + 0.5) / 2**52  # never 0 or 1, whose quantiles are infinite

    def normal(self, like: Tensor, deviation: float) -> Tensor:
        total = torch.zeros(like.shape, dtype=torch.float64)
        for _ in range(self._DRAWS):
            uniform = torch.from_numpy(self.uniform(like.numel()))
            total += torch.special.ndtri(uniform).view_as(total)
        total.mul_(deviation / math.sqrt(self._DRAWS))
        return total if like.is_mps else sent(total, like.device)  # MPS has no float64

    def spacing(self, deviation: float) -> float:
        """A power of two, about a millionth of the deviation."""
        return 2.0 ** (math.frexp(deviation)[1] - 21) if deviation else 0.0


def with_noise(total: Tensor, noise: Tensor, spacing: float | list[float] = 0.0) -> Tensor:
    """Their sum, in the type of `total`, rounded only once it is whole.

    Noise that was rounded first would leave low bits that tell what it was added to. So would
    float64's own rounding, where the two nearly cancel. On a coarse grid, neither shows.
    Rows have a `spacing` each: a shared one would tell which others they were computed with.
    """
    exact = total.cpu() + noise.cpu() if total.is_mps else total + noise.to(total.device)
    if np.any(spacing):
        grid: Any = (
            sent(spacing, exact.device, exact.dtype)[..., None] if np.ndim(spacing) else spacing
        )
        exact = exact.div_(grid).round_().mul_(grid).add_(0.0)  # which has no -0
    return exact.to(total)
