"""Samplers that look at the clients before they pick: power of choice, and users' own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fedsim.data.federation import Indices
from fedsim.device_errors import raise_device_error
from fedsim.errors import InputError, RunError
from fedsim.randomness import seeded_globals, stream
from fedsim.rounds.samplers import Cohort
from fedsim.rounds.strategy_state import SavedStrategy
from fedsim.user_code import describe_located

KEY = "server.sampler"


@dataclass(frozen=True)
class Facts:
    """What a sampler may ask about the clients."""

    examples: Indices
    trained: Indices
    seconds: np.ndarray | None
    losses: Callable[[int, list[int]], np.ndarray]  # from the round and the clients
    withheld: dict[str, str] = field(default_factory=dict)  # the reason, by any of those names

    def __deepcopy__(self, memo: object) -> "Facts":
        return self  # a sampler is copied to be drawn ahead, and the federation is not


@dataclass(frozen=True)
class Pool:
    """The clients, as a sampler sees them in one round. An array has an entry for each."""

    round: int
    size: int  # server.clients_per_round
    population: int
    picked: Indices  # in how many rounds
    last_picked: Indices  # in which round, or 0
    random: np.random.Generator
    _facts: Facts

    @property
    def examples(self) -> Indices:
        return _read_only(self._fact("examples"))

    @property
    def trained(self) -> Indices:
        """In how many rounds its update was used."""
        return _read_only(self._fact("trained"))

    @property
    def seconds(self) -> np.ndarray:
        """That a turn takes it, on the simulated clock."""
        return _read_only(self._fact("seconds"))

    def losses(self, candidates: Sequence[int] | Indices) -> np.ndarray:
        """Each one's mean loss on its training rows. It is NaN for a client that has none."""
        ask = self._fact("losses")
        return ask(self.round, _checked(candidates, self.population, "losses takes"))

    def _fact(self, name: str) -> Any:
        if reason := self._facts.withheld.get(name):
            raise InputError(f"{KEY}: it reads pool.{name}, but {reason}")
        return getattr(self._facts, name)


@dataclass(frozen=True)
class PowerOfChoice:
    """Cho et al., arXiv 2010.01243: of candidates drawn by size, those with the highest loss."""

    candidates: int | None = None  # by default, twice the cohort

    def __post_init__(self) -> None:
        if not (self.candidates is None or type(self.candidates) is int):
            raise InputError(f"candidates should be a whole number, not {self.candidates!r}.")

    def draw(self, pool: Pool) -> Indices:
        count = min(self.candidates or 2 * pool.size, int(np.count_nonzero(pool.examples)))
        shares = pool.examples / pool.examples.sum()
        candidates = pool.random.choice(pool.population, count, replace=False, p=shares)
        return candidates[np.argsort(-pool.losses(candidates), kind="stable")[: pool.size]]


class AdaptiveSampler:
    """Shows the pool to anything with a method `draw`, and checks what that picks."""

    def __init__(self, own: Any, seed: int, size: int, facts: Facts) -> None:
        if not callable(getattr(own, "draw", None)):
            raise InputError(f"{KEY}: {type(own).__name__} has no method draw.")
        self._own, self._seed, self._size, self.facts = own, seed, size, facts
        self._history = np.zeros((2, len(facts.examples)), np.int32)  # picked, and last picked

    def draw(self, round: int) -> Cohort:
        population, random = self._history.shape[1], stream(self._seed, "cohort", round)
        picked, last_picked = _read_only(self._history)
        pool = Pool(round, self._size, population, picked, last_picked, random, self.facts)
        try:
            # Seeded here, so that a cohort that is drawn ahead is the one that trains.
            with seeded_globals(stream(self._seed, "sampler", round), torch.device("cpu")):
                clients = _checked(self._own.draw(pool), population, "draw should return")
        except InputError:
            raise
        except Exception as error:
            raise_device_error(error)
            name, cause = type(self._own).__name__, describe_located(error)
            raise RunError(f"{name} failed in round {round}: {cause}") from error
        self._history = self._history.copy()  # the last checkpoint holds the old one
        self._history[0, clients] += 1
        self._history[1, clients] = round
        return Cohort(sorted(clients))

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history, **SavedStrategy.of(self._own, "sampler").state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        SavedStrategy.from_state_dict(state).restore(self._own, "sampler")
        self._history = state["history"]


def _checked(clients: Any, population: int, what: str) -> list[int]:
    if isinstance(clients, torch.Tensor):
        clients = clients.tolist()
    numbers = np.array(list(clients) if isinstance(clients, set) else clients)
    if numbers.ndim != 1 or (len(numbers) and numbers.dtype.kind not in "iu"):
        raise TypeError(f"{what} a list of clients' numbers, not {clients!r:.60}")
    if len(outside := numbers[(numbers < 0) | (numbers >= population)]):
        raise ValueError(f"{what} numbers from 0 to {population - 1}, not {outside[0]}")
    if len(np.unique(numbers)) < len(numbers):
        raise ValueError(f"{what} each client at most once")
    return numbers.tolist()


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


BUILT_IN: dict[str, Any] = {"uniform": lambda: None, "power-of-choice": PowerOfChoice}
