"""The arithmetic of one DP-SGD step: how a batch is cut, its sensitivity, and its divisor."""

import math
from dataclasses import dataclass

import numpy as np

from fedsim.privacy.chance import Chance

PADDING = -1


@dataclass(frozen=True)
class Clipping:
    clip: float
    batch_size: float  # expected, never as drawn
    microbatch_size: int = 1

    def __post_init__(self) -> None:
        if not (self.clip > 0 and 0 < self.batch_size < math.inf):
            raise ValueError(f"clip and batch_size must be above 0, not as in {self}.")
        if not (isinstance(self.microbatch_size, int) and self.microbatch_size >= 1):
            raise ValueError(f"microbatch_size must be 1 or more, not {self.microbatch_size!r}.")

    @property
    def sensitivity(self) -> float:
        """An example that joins a slot replaces one clipped vector by another, which is twice."""
        return self.clip if self.microbatch_size == 1 else 2 * self.clip

    @property
    def divisor(self) -> float:
        if self.microbatch_size == 1:
            return self.batch_size
        return math.ceil(self.batch_size / self.microbatch_size)

    def microbatches(self, drawn: int, chance: Chance) -> np.ndarray:
        """Places in the batch, `[microbatches, rows]`, filled out with PADDING.

        Each example picks its slot on its own. Cutting the batch in order would let one added
        example shift every later one, and so change every slot.
        """
        if self.microbatch_size == 1 or not drawn:
            return np.arange(drawn)[:, None]
        _, slots = np.unique(chance.integers(int(self.divisor), drawn), return_inverse=True)
        sizes, order = np.bincount(slots), np.argsort(slots, kind="stable")
        table = np.full((len(sizes), sizes.max()), PADDING)
        table[np.arange(sizes.max()) < sizes[:, None]] = order
        return table


def without_padding(table: np.ndarray) -> np.ndarray:
    """Padding repeats its microbatch's first row, so that it brings in nothing from another."""
    return np.where(table == PADDING, np.maximum(table[..., :1], 0), table)
