"""Simulated time: how long each client takes, and rounds that wait for the slowest."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fedsim.clients.task import Recipe
from fedsim.randomness import stream
from fedsim.rounds.samplers import Sampler

_STEPS_PER_SECOND = 10


class Clock(Protocol):
    def in_time(self, round: int, clients: list[int]) -> set[int]:
        """Those of a round's clients whose updates will not be lost."""

    def columns(self) -> dict[str, Any]:
        """For the row of the round that has just ended."""


def draw_durations(seed: int, population: int, slowness: float, recipe: Recipe) -> np.ndarray:
    """Each client's seconds for a turn, which are log-normal. No rows decide them, so who is late
    says nothing about anyone's data.
    """
    median = recipe.steps / _STEPS_PER_SECOND if recipe.steps else recipe.epochs
    return median * np.exp(slowness * stream(seed, "speeds").standard_normal(population))


@dataclass
class SynchronousClock:
    durations: np.ndarray
    deadline: float = math.inf
    # A round's length names its slowest client. So where cohorts are secret, others are timed.
    public_cohorts: Sampler | None = None
    now: float = 0.0

    def in_time(self, round: int, clients: list[int]) -> set[int]:
        timed = self.public_cohorts.draw(round).clients if self.public_cohorts else clients
        self.now += min(float(self.durations[timed].max(initial=0)), self.deadline)
        return set(np.compress(self.durations[clients] <= self.deadline, clients).tolist())

    def columns(self) -> dict[str, Any]:
        return {"simulated_seconds": self.now}

    def state_dict(self) -> dict[str, Any]:
        return {"now": self.now}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.now = state["now"]
