"""Reading a comparison's folder, whether it finished, stopped or is still going."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fedsim.comparison.estimates import tabulate
from fedsim.comparison.folder import read_plan
from fedsim.comparison.plan import Plan
from fedsim.results.metrics import Metric, main_metric
from fedsim.results.run import Run, load_run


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
    return FullComparison(path, tabulate(plan, runs), runs, plan)


def find_run(folder: Path) -> Run | None:
    return load_run(folder) if (folder / "summary.json").exists() else None
