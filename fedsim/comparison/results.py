"""A comparison's results, whether it finished, stopped or is still going: its runs and table."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from fedsim.comparison.arms import spelt
from fedsim.comparison.plan import Plan, PlannedArm, read_plan
from fedsim.results.metrics import ACCURACY, LOSS, METRICS, RMSE, Metric
from fedsim.results.run import Run, load_run

CONFIDENCE = 0.95

_KEYS = ["arm", "seed", "status"]
_ALL_DIVERGED = "diverged in every trial"

Runs = Mapping[str, Mapping[int, Run]]  # by arm, then by seed


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    path: Path
    table: pd.DataFrame  # a row per arm, as in comparison.csv
    runs: dict[str, dict[int, Run]]  # those that have started, by arm and then by seed
    plan: Plan

    @property
    def metric(self) -> Metric:
        """What the arms are judged by."""
        return self.plan.ranked_by

    @property
    def unended(self) -> int:
        """How many runs `--resume` would still try."""
        hopeful = [arm for arm in self.plan.arms if _tuning_status(arm) != _ALL_DIVERGED]
        return len(hopeful) * len(self.plan.seeds) - sum(map(has_ended, self.all_runs()))

    def all_runs(self) -> list[Run]:
        return [run for by_seed in self.runs.values() for run in by_seed.values()]

    @cached_property
    def scores(self) -> pd.DataFrame:
        rows = []
        for keys, run in self._keyed_runs():
            facts = {
                key: value if run.is_complete else None  # as in the means
                for key, value in run.summary.items()
                if key.startswith(("test_", "validation_", "global_")) and key != "test_examples"
            }
            facts |= {key: run.summary.get(key) for key in ("epsilon", "rounds", "seconds")}
            facts |= {"failed": _failed(run), **_to_target(run, self.plan)}
            rows.append(keys | {k: math.nan if v is None else v for k, v in facts.items()})
        return pd.DataFrame(rows, columns=None if rows else _KEYS)

    @cached_property
    def rounds(self) -> pd.DataFrame:
        if not (begun := [(keys, run) for keys, run in self._keyed_runs() if len(run.rounds)]):
            return pd.DataFrame(columns=_KEYS)
        keys = pd.DataFrame([keys for keys, run in begun for _ in range(len(run.rounds))])
        rounds = pd.concat([run.rounds for _, run in begun], ignore_index=True)
        sent = np.concatenate([_bytes(run) for _, run in begun])
        return pd.concat([keys, rounds.drop(columns=_KEYS, errors="ignore")], axis=1).assign(
            bytes=sent
        )

    @cached_property
    def tuning(self) -> pd.DataFrame:
        keys = dict.fromkeys(key for arm in self.plan.arms for key in arm.space)
        rows = [
            (
                *(arm.name, number, *(_cell(trial.settings.get(key)) for key in keys)),
                *(trial.score, trial.loss, trial.status, number == arm.winner),
                *(self.plan.trial_seed, arm.trial_folder(number).as_posix()),
            )
            for arm in self.plan.arms
            for number, trial in enumerate(arm.trials)
        ]
        scores = [f"validation_{self.metric.name}", "validation_loss"]
        columns = ["arm", "trial", *(f"tuned/{key}" for key in keys), *scores]
        table = pd.DataFrame(rows, columns=[*columns, "status", "chosen", "seed", "folder"])
        return table.astype(dict.fromkeys(scores, float))

    def _keyed_runs(self) -> Iterator[tuple[dict[str, Any], Run]]:
        for arm in self.plan.arms:
            for seed, run in self.runs[arm.name].items():
                keys = dict(zip(_KEYS, (arm.name, seed, run.summary["status"]), strict=True))
                yield keys | _own_settings(arm), run


def load_results(path: Path) -> Results:
    path = path.expanduser().absolute()
    plan = read_plan(path)
    runs = {
        arm.name: {s: run for s in plan.seeds if (run := find_run(path / arm.run_folder(s)))}
        for arm in plan.arms
    }
    if any(RMSE.column in run.summary for own in runs.values() for run in own.values()):
        plan = replace(plan, is_regression=True)  # which format 1 does not record
    return Results(path, _tabulate(plan, runs), runs, plan)


def has_ended(run: Run) -> bool:
    """One that failed is tried again."""
    return run.is_complete or run.summary["status"] == "diverged"


def _bytes(run: Run) -> np.ndarray:
    """Sent both ways, up to each round. Older folders do not record any."""
    if "bytes_up" not in run.rounds:
        return np.full(len(run.rounds), np.nan)
    return np.cumsum(run.rounds["bytes_up"].to_numpy() + run.rounds["bytes_down"].to_numpy())


def find_run(folder: Path) -> Run | None:
    return load_run(folder) if (folder / "summary.json").exists() else None


def _tabulate(plan: Plan, runs: Runs) -> pd.DataFrame:
    keys = {key for by_seed in runs.values() for run in by_seed.values() for key in run.summary}
    keys |= {plan.ranked_by.column, plan.plain_metric.column}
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
    reach = stdtrit(len(sample) - 1, (1 + CONFIDENCE) / 2) * sample.sem()
    return sample.mean(), sample.mean() - reach, sample.mean() + reach


def worst_tenth(run: Run, metric: Metric) -> float:
    """The mean score of the tenth of the scored clients that fare worst: at least one."""
    scores = run.clients[metric.column].dropna().sort_values(ascending=not metric.is_error)
    return scores.head(math.ceil(len(scores) / 10)).mean()


def worst_column(plan: Plan, metric: Metric) -> str:
    return "worst_tenth" if metric == plan.plain_metric else f"worst_tenth_{metric.name}"


def _row(arm: PlannedArm, plan: Plan, runs: Runs, metrics: list[Metric]) -> dict[str, Any]:
    own, main = runs[arm.name], plan.ranked_by
    started, counted = own.values(), complete(own).values()
    is_measured = arm.reference != arm.name
    estimates = [_estimate(metric.column, _scores(own, metric)) for metric in metrics]
    worst: dict[str, float] = {}
    for metric in dict.fromkeys([main, plan.plain_metric]):
        worst |= _estimate(worst_column(plan, metric), (worst_tenth(r, metric) for r in counted))
        lost = _scores(runs[arm.reference], metric) - _scores(own, metric)  # seed by seed
        costs = (-lost if metric.is_error else lost) if is_measured else []
        estimates.append(_estimate(cost_column(metric), costs))
    privacy = [run.summary.get("privacy") or {} for run in started]
    return {
        "arm": arm.name,
        "epsilon": _numbers(run.summary.get("epsilon") for run in started).max(),
        **{column: value for estimate in estimates for column, value in estimate.items()},
        "reference": arm.reference if is_measured else None,
        "paired": not arm.unshared if is_measured else None,
        **worst,
        "test_loss": _numbers(run.summary["test_loss"] for run in counted).mean(),
        "level": arm.settings.get("privacy.level"),
        "delta": _numbers(run.summary.get("delta") for run in started).max(),
        "noise_multiplier": _numbers(facts.get("noise_multiplier") for facts in privacy).max(),
        "rounds": _numbers(run.summary["rounds"] for run in counted).mean(),
        "seeds": len(counted),
        "status": _tuning_status(arm) or _status(own, plan.seeds),
        "folder": arm.folder,
        "failed": sum(map(_failed, started)),
        **_target_columns(list(counted), plan),
        **_own_settings(arm),
    }


def _own_settings(arm: PlannedArm) -> dict[str, Any]:
    varied = {f"vary/{k}": v if np.isscalar(v) else spelt(v) for k, v in arm.variant.items()}
    return varied | {f"tuned/{key}": _cell(arm.tuned.get(key)) for key in arm.space}


def _cell(value: Any) -> Any:
    return value if value is None or np.isscalar(value) else spelt(value)


def _failed(run: Run) -> int:
    return int(run.rounds["failed"].sum()) if "failed" in run.rounds else 0


def _to_target(run: Run, plan: Plan) -> dict[str, float]:
    """As of the first scored round that reaches it. NaN if none does."""
    if (target := plan.target) is None:
        return {}
    metric, rounds = plan.plain_metric, run.rounds.assign(bytes=_bytes(run))
    scores = rounds.reindex(columns=[metric.column])[metric.column]
    first = rounds[scores <= target if metric.is_error else scores >= target].head(1)
    return {"rounds_to_target": first["round"].mean(), "bytes_to_target": first["bytes"].mean()}


def _target_columns(runs: list[Run], plan: Plan) -> dict[str, float]:
    """A mean over only the seeds that got there would flatter an arm, so then there is none."""
    if plan.target is None:
        return {}
    columns = ["rounds_to_target", "bytes_to_target"]
    each = pd.DataFrame([_to_target(run, plan) for run in runs], columns=columns, dtype=float)
    row: dict[str, float] = {"seeds_at_target": int(each["rounds_to_target"].count())}
    for column in columns:
        row |= _estimate(column, each[column] if each[column].notna().all() else [])
    return row


def _tuning_status(arm: PlannedArm) -> str | None:
    """Why it has no settings to run with, if so."""
    states = {trial.status for trial in arm.trials}
    if arm.is_ready:
        return None
    if len(arm.trials) < arm.budget or "not started" in states:
        return "still being tuned"
    return _ALL_DIVERGED if states == {"diverged"} else "no trial gave a score"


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
