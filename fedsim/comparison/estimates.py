"""From the runs of each arm to its row of comparison.csv."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import t

from fedsim.comparison.arms import spelt
from fedsim.comparison.plan import Plan, PlannedArm
from fedsim.results.run import Run

CONFIDENCE = 0.95

Runs = Mapping[str, Mapping[int, Run]]  # by arm, then by seed


def tabulate(plan: Plan, runs: Runs) -> pd.DataFrame:
    return pd.DataFrame([_row(arm, plan, runs) for arm in plan.arms])


def complete(runs: Mapping[int, Run]) -> dict[int, Run]:
    """Only these count. What a diverged run scores is the model from before it diverged."""
    return {seed: run for seed, run in runs.items() if run.is_complete}


def interval(values: Iterable[float]) -> tuple[float, float, float]:
    """The mean, and the ends of Student's interval for it. One value has none."""
    sample = pd.Series(list(values), dtype=float).dropna()
    reach = t.ppf((1 + CONFIDENCE) / 2, len(sample) - 1) * sample.sem()
    return sample.mean(), sample.mean() - reach, sample.mean() + reach


def worst_tenth(run: Run) -> float:
    """The mean accuracy of the tenth of the scored clients that fare worst: at least one."""
    accuracy = run.clients["test_accuracy"].dropna()
    return accuracy.nsmallest(math.ceil(len(accuracy) / 10)).mean()


def _row(arm: PlannedArm, plan: Plan, runs: Runs) -> dict[str, Any]:
    started, counted = runs[arm.name].values(), complete(runs[arm.name]).values()
    accuracy = _accuracy(runs[arm.name])
    is_measured = arm.reference != arm.name
    losses = _accuracy(runs[arm.reference]) - accuracy if is_measured else []  # seed by seed
    privacy = [run.summary.get("privacy") or {} for run in started]
    return {
        "arm": arm.name,
        "epsilon": _numbers(run.summary.get("epsilon") for run in started).max(),
        **_estimate("test_accuracy", accuracy),
        **_estimate("accuracy_lost", losses),
        "reference": arm.reference if is_measured else None,
        "paired": not arm.unshared if is_measured else None,
        **_estimate("worst_tenth", map(worst_tenth, counted)),
        "test_loss": _numbers(run.summary["test_loss"] for run in counted).mean(),
        "level": arm.settings.get("privacy.level"),
        "delta": _numbers(run.summary.get("delta") for run in started).max(),
        "noise_multiplier": _numbers(facts.get("noise_multiplier") for facts in privacy).max(),
        "rounds": _numbers(run.summary["rounds"] for run in counted).mean(),
        "seeds": len(counted),
        "status": _status(runs[arm.name], plan.seeds),
        "folder": arm.folder,
        **{f"vary/{k}": v if np.isscalar(v) else spelt(v) for k, v in arm.variant.items()},
    }


def _accuracy(runs: Mapping[int, Run]) -> pd.Series:
    by_seed = {seed: run.summary["test_accuracy"] for seed, run in complete(runs).items()}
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
