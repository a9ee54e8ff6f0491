"""Where clients train. Here that is an engine; `distributed` and `deploy` have other backends."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Protocol

from fedsim.clients.engine import Engine, Failure, Updates
from fedsim.clients.faults import draw_present
from fedsim.clients.task import Recipe, Task
from fedsim.data.federation import Indices
from fedsim.randomness import seeded_globals, stream
from fedsim.rounds.clock import Clock
from fedsim.rounds.records import Assignment
from fedsim.rounds.transforms import Transform


class Backend(Protocol):
    dropped: int  # from the last round

    @property
    def ranks(self) -> int:
        """How many processes add up a round, which decides its rounding."""

    def present(self, round: int, clients: list[int]) -> list[int]:
        """Those of `clients` that turn up. Nobody has trained yet."""

    def train(self, assignments: Sequence[Assignment]) -> Iterator[Updates | Failure]:
        """A chunk at a time. No chunk spans two assignments."""


@dataclass
class EngineBackend:
    engine: Engine
    recipe: Recipe
    sizes: Indices
    seed: int
    transforms: Sequence[Transform] = ()
    dropout: float = 0.0  # the chance that a picked client misses its round
    # Dropout masks are dealt out in order, and shuffles and dropouts by a client's number. So one
    # more row or client changes everyone else's, which is harmless only while they are secret.
    secure: bool = False
    clock: Clock | None = None
    ranks: int = 1
    dropped: int = 0

    def present(self, round: int, clients: list[int]) -> list[int]:
        present = draw_present(self._seed(), self.dropout, round, clients)
        if self.clock:
            present = sorted(self.clock.in_time(round, clients).intersection(present))
        self.dropped = len(clients) - len(present)
        return present

    def train(self, assignments: Sequence[Assignment]) -> Iterator[Updates | Failure]:
        for assignment in assignments:
            round, start = assignment.round, assignment.start
            recipe = self.recipe.with_lr(assignment.lr).in_round(round)
            recipe = replace(recipe, proximal_mu=assignment.proximal_mu)
            task = Task(self._seed(), round, start, recipe)
            secret = seeded_globals(stream(task.seed, "globals"), start.parameters.device)
            with secret if self.secure else nullcontext():
                results = self.engine.train(task, [c for c in assignment.clients if self.sizes[c]])
                for transform in self.transforms:
                    results = transform(assignment, results)
                yield from results

    def _seed(self) -> int:
        return secrets.randbits(256) if self.secure else self.seed
