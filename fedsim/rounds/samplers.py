"""Who trains in a round."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedsim.randomness import stream


@dataclass(frozen=True)
class Cohort:
    clients: list[int]
    placeholders: int | None = None  # if it is secret: how many nodes a strategy is shown instead
    may_be_skipped: bool = True  # by a strategy that sends nothing

    @property
    def nodes(self) -> list[int]:
        """As a strategy may know them."""
        return self.clients if self.placeholders is None else list(range(self.placeholders))


class Sampler(Protocol):
    def draw(self, round: int) -> Cohort: ...


@dataclass(frozen=True)
class UniformSampler:
    """Its cohorts are public. They can be drawn ahead, which is how noise is calibrated."""

    seed: int
    population: int
    size: int

    def draw(self, round: int) -> Cohort:
        source = stream(self.seed, "cohort", round)
        return Cohort(np.sort(source.choice(self.population, self.size, replace=False)).tolist())
