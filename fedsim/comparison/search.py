"""What tuning tries: a grid if every key has a list, and Optuna's choice if one has a range."""

import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedsim.comparison.arms import distinct
from fedsim.errors import InputError
from fedsim.experiment.loader import Settings
from fedsim.randomness import stream

Space = dict[str, Any]  # by dotted key: a list of values, or a range as "LOW..HIGH"

DEFAULT_TRIALS = 20
MOST_TRIALS = 10_000
_EDGE = 0.1  # the share of a range, at each end
_NUMBER = r"\s*([-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?)\s*"


@dataclass(frozen=True)
class Trial:
    settings: Settings
    status: str = "not started"  # or else its run's
    score: float | None = None  # on the validation rows, if the run is complete
    loss: float | None = None

    @property
    def has_ended(self) -> bool:
        """One that failed is tried again on resume."""
        return self.status not in ("not started", "failed")


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_whole: bool

    @classmethod
    def of(cls, values: Any) -> "Range | None":
        ends = isinstance(values, str) and re.fullmatch(rf"{_NUMBER}\.\.{_NUMBER}", values)
        if not ends:
            return None
        is_whole = all(end.lstrip("+-").isdecimal() for end in ends.groups())
        low, high = map(int if is_whole else float, ends.groups())
        return cls(low, high, is_whole)

    @property
    def is_log(self) -> bool:
        return 0 < self.low <= self.high / 10

    def place(self, value: float) -> float:
        """From 0 at its low end to 1 at its high end."""
        low, at, high = map(math.log if self.is_log else float, (self.low, value, self.high))
        return (at - low) / (high - low)

    def rounded(self, value: float) -> float:
        """So that a paper can state just what ran."""
        unit = value if self.is_log else self.high - self.low
        return min(max(round(value, 2 - math.floor(math.log10(unit))), self.low), self.high)


def checked_space(tune: Any) -> Space:
    if not isinstance(tune, Mapping):
        example = '{"client.optimizer.lr": "0.01..1"}'
        raise InputError(f"tune: should be a dict like {example}, not {tune!r}.")
    space: Space = {}
    for key, values in tune.items():
        if (span := Range.of(values)) and not -math.inf < span.low < span.high < math.inf:
            raise InputError(f"tune {key}: {values} should rise from one finite number to another.")
        if not span and isinstance(values, str):
            raise InputError(f"tune {key}: {values!r} is no list, and no range such as 0.01..1.")
        try:
            space[key] = values if span else json.loads(json.dumps(distinct(f"tune {key}", values)))
        except TypeError as error:
            raise InputError(f"tune {key}: an experiment file cannot hold these values.") from error
    if has_range(space):
        try:
            import optuna  # noqa: F401
        except ImportError as error:
            raise InputError(
                "tune: a range needs Optuna. Give a list, or install it: pip install optuna"
            ) from error
    return space


def has_range(space: Space) -> bool:
    return any(map(Range.of, space.values()))


def budget(space: Space, trials: int | None) -> int:
    """How many trials to run. A grid has no more than its points."""
    if has_range(space):
        return trials or DEFAULT_TRIALS
    points = math.prod(map(len, space.values()))
    if points > MOST_TRIALS:
        raise InputError(f"tune: the grid has {points:,} points. {MOST_TRIALS:,} is the most.")
    return min(points, trials or points) if space else 0


def extremes(space: Space) -> list[Settings]:
    """Few settings, among which is every listed value and each end of a range."""
    choices = [[r.low, r.high] if (r := Range.of(each)) else each for each in space.values()]
    return [
        {
            key: values[min(place, len(values) - 1)]
            for key, values in zip(space, choices, strict=True)
        }
        for place in range(max(map(len, choices), default=0))
    ]


def propose(
    space: Space, trials: int, done: Sequence[Trial], is_error: bool, seed: int
) -> list[Settings]:
    """The next settings that can run side by side. Arms get the same until their scores differ."""
    if len(done) >= trials:
        return []
    if has_range(space):
        return _ask_optuna(space, trials, done, is_error, seed)
    grid = [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]
    return [grid[point] for point in sorted(stream(seed, "grid").permutation(len(grid))[:trials])]


def _ask_optuna(
    space: Space, trials: int, done: Sequence[Trial], is_error: bool, seed: int
) -> list[Settings]:
    """A new study is told the past each time, so that a resumed search has no state to restore."""
    import optuna
    from optuna import distributions as kinds

    spans = {key: span for key, values in space.items() if (span := Range.of(values))}
    lists = {key: values for key, values in space.items() if key not in spans}
    described: dict[str, Any] = {
        key: kinds.CategoricalDistribution(range(len(values))) for key, values in lists.items()
    }
    for key, span in spans.items():
        kind: Any = kinds.IntDistribution if span.is_whole else kinds.FloatDistribution
        described[key] = kind(span.low, span.high, log=span.is_log)

    at_random = min(trials, max(3, min(10, trials // 2)))
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=at_random, seed=int(stream(seed, "tuning", len(done)).integers(2**32))
    )
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # it would announce each study
    study = optuna.create_study(sampler=sampler, direction="minimize")
    optuna.logging.set_verbosity(verbosity)
    for trial in done:
        params = {k: lists[k].index(v) if k in lists else v for k, v in trial.settings.items()}
        value = _cost(trial, is_error)[0]
        study.add_trial(optuna.create_trial(params=params, distributions=described, value=value))
    asked = [study.ask(described).params for _ in range(1 if done else at_random)]
    return [
        {
            key: spans[key].rounded(each[key]) if key in spans else lists[key][each[key]]
            for key in space
        }
        for each in asked
    ]


def best(trials: Sequence[Trial], is_error: bool) -> int | None:
    """The best score wins, then the lowest loss, and then the first."""
    scored = [number for number, trial in enumerate(trials) if trial.score is not None]
    return min(scored, key=lambda number: _cost(trials[number], is_error), default=None)


def _cost(trial: Trial, is_error: bool) -> tuple[float, float]:
    if trial.score is None:
        return math.inf, math.inf
    return trial.score if is_error else -trial.score, math.inf if trial.loss is None else trial.loss


def edge(values: Any, winner: Any) -> str | None:
    """Whether a number that won is at the "low" or "high" end of what could be tried."""
    if span := Range.of(values):
        low, high = span.place(winner) <= _EDGE, span.place(winner) >= 1 - _EDGE
        low = low and span.low != 0  # where most settings end
    elif len(values) > 1 and all(type(value) in (int, float) for value in values):
        low, high = winner == min(values) != 0, winner == max(values)
    else:
        return None
    return "low" if low else "high" if high else None
