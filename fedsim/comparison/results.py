"""A comparison's results, whether it finished, stopped or is still going: its runs and table."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import t

from fedsim.comparison.arms import spelt
from fedsim.comparison.plan import Plan, PlannedArm, read_plan
from fedsim.results.metrics import ACCURACY, LOSS, METRICS, Metric, main_metric
from fedsim.results.run import Run, load_run

CONFIDENCE = 0.95

Runs = Mapping[str, Mapping[int, Run]]  # by arm, then by seed


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `fedsim.compare` returns."""

    path: Path
    table: pd.DataFrame  # a row per arm, as in comparison.csv
    runs: dict[str, dict[int, Run]]  # those that have started, by arm and then by seed

    def __repr__(self) -> str:
        return f"Comparison({str(self.path)!r}, arms={list(self.runs)})"


@dataclass(frozen=True, eq=False, repr=False)
class FullComparison(Comparison):
    """With what the report and the printed table need too. None of that is public."""

    plan: Plan

    @property
    def metric(self) -> Metric:
        """What the arms are judged by."""
        return main_metric(self.table)

    def all_runs(self) -> list[Run]:
        return [run for by_seed in self.runs.values() for run in by_seed.values()]


def load_comparison(path: Path) -> FullComparison:
    path = path.expanduser().absolute()
    plan = read_plan(path)
    runs = {
        arm.name: {s: run for s in plan.seeds if (run := find_run(path / arm.run_folder(s)))}
        for arm in plan.arms
    }
    return FullComparison(path, _tabulate(plan, runs), runs, plan)


def find_run(folder: Path) -> Run | None:
    return load_run(folder) if (folder / "summary.json").exists() else None


def _tabulate(plan: Plan, runs: Runs) -> pd.DataFrame:
    keys = {key for by_seed in runs.values() for run in by_seed.values() for key in run.summary}
    metrics = [m for m in METRICS if m is ACCURACY or (m is not LOSS and m.column in keys)]
    return pd.DataFrame([_row(arm, plan, runs, metrics) for arm in plan.arms])


def cost_column(metric: Metric) -> str:
    """How much worse an arm is than its reference."""
    return f"{metric.name}_{'added' if metric.is_error else 'lost'}"


def complete(runs: Mapping[int, Run]) -> dict[int, Run]:
    """Only these count. What a diverged run scores is the model from before it diverged."""
    return {seed: run for seed, run in runs.items() if run.is_complete}


def interval(values: Iterable[float]) -> tuple[float, float, float]:
    """The mean, and the ends of Student's interval for it. One value has none."""
    sample = pd.Series(list(values), dtype=float).dropna()
    reach = t.ppf((1 + CONFIDENCE) / 2, len(sample) - 1) * sample.sem()
    return sample.mean(), sample.mean() - reach, sample.mean() + reach


def worst_tenth(run: Run) -> float:
    """The mean score of the tenth of the scored clients that fare worst: at least one."""
    metric = main_metric(run.summary)
    scores = run.clients[metric.column].dropna().sort_values(ascending=not metric.is_error)
    return scores.head(math.ceil(len(scores) / 10)).mean()


def _row(arm: PlannedArm, plan: Plan, runs: Runs, metrics: list[Metric]) -> dict[str, Any]:
    own, main = runs[arm.name], main_metric([metric.column for metric in metrics])
    started, counted = own.values(), complete(own).values()
    is_measured = arm.reference != arm.name
    lost = _scores(runs[arm.reference], main) - _scores(own, main)  # seed by seed
    costs = (-lost if main.is_error else lost) if is_measured else []
    estimates = [_estimate(metric.column, _scores(own, metric)) for metric in metrics]
    privacy = [run.summary.get("privacy") or {} for run in started]
    return {
        "arm": arm.name,
        "epsilon": _numbers(run.summary.get("epsilon") for run in started).max(),
        **{column: value for estimate in estimates for column, value in estimate.items()},
        **_estimate(cost_column(main), costs),
        "reference": arm.reference if is_measured else None,
        "paired": not arm.unshared if is_measured else None,
        **_estimate("worst_tenth", map(worst_tenth, counted)),
        "test_loss": _numbers(run.summary["test_loss"] for run in counted).mean(),
        "level": arm.settings.get("privacy.level"),
        "delta": _numbers(run.summary.get("delta") for run in started).max(),
        "noise_multiplier": _numbers(facts.get("noise_multiplier") for facts in privacy).max(),
        "rounds": _numbers(run.summary["rounds"] for run in counted).mean(),
        "seeds": len(counted),
        "status": _status(own, plan.seeds),
        "folder": arm.folder,
        **{f"vary/{k}": v if np.isscalar(v) else spelt(v) for k, v in arm.variant.items()},
    }


def _scores(runs: Mapping[int, Run], metric: Metric) -> pd.Series:
    by_seed = {seed: run.summary.get(metric.column) for seed, run in complete(runs).items()}
    return pd.Series(by_seed, dtype=float)


def _numbers(values: Iterable[float | None]) -> pd.Series:
    return pd.Series(list(values), dtype=float)


def _estimate(name: str, values: Iterable[float]) -> dict[str, float]:
    return dict(zip([name, f"{name}_low", f"{name}_high"], interval(values), strict=True))


def _status(runs: Mapping[int, Run], seeds: list[int]) -> str:
    states = Counter(runs[s].summary["status"] if s in runs else "not started" for s in seeds)
    if len(states) == 1:
        return next(iter(states))
    del states["finished"]
    return "; ".join(f"{state} in {times} of {len(seeds)} seeds" for state, times in states.items())
