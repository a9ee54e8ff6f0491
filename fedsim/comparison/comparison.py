"""`fedsim.load_comparison`, and what it and `fedsim.compare` return."""

from functools import cached_property
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes

from fedsim.comparison import summary
from fedsim.comparison.charts import curves_chart
from fedsim.comparison.plan import PLAN
from fedsim.comparison.results import Results, load_results
from fedsim.errors import InputError, suggestion
from fedsim.results.display import html_table
from fedsim.results.metrics import METRICS
from fedsim.results.report.privacy import Measure
from fedsim.results.run import Run


class Comparison:
    """A comparison's folder, whether it finished, stopped or is still going."""

    path: Path
    table: pd.DataFrame  # a row per arm, as in comparison.csv
    runs: dict[str, dict[int, Run]]  # those that have started, by arm and then by seed

    def __init__(self, results: Results) -> None:
        self._results = results
        self.path, self.table, self.runs = results.path, results.table, results.runs

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A row per arm and seed, with how its run ended."""
        return self._results.scores

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """A row per arm, seed and round, with the columns of rounds.csv and the `bytes` so far."""
        return self._results.rounds

    @cached_property
    def tuning(self) -> pd.DataFrame:
        """A row per trial, as in tuning.csv. It is empty if nothing was tuned."""
        return self._results.tuning

    def plot(self, y: str | None = None, x: str = "round", ax: Axes | None = None) -> Axes:
        """A curve for each arm, as a mean over the seeds whose runs are complete.

        Args:
            y: A column of `rounds`. By default, the test score that ranks the arms.
            x: Another, such as "bytes" or "simulated_seconds".
            ax: The axes to draw on. By default, those of a new figure.
        """
        y, known = y or self._results.metric.column, self.rounds.select_dtypes("number")
        for column in x, y:
            if column not in known:
                raise InputError(
                    f"plot: there is no column {column!r}. {suggestion(column, known)}"
                )
        shares = [f"{s}_{m.name}" for s in ("test", "validation") for m in METRICS if m.is_share]
        chart = curves_chart(
            self._results,
            Measure(y, y, y.replace("_", " "), "", y.removeprefix("global_") in shares),
            x,
        )
        if chart is None:
            raise InputError(f"plot: no complete run has measured {y} along {x}.")
        return chart.show(ax)

    def __repr__(self) -> str:
        return f"Comparison({str(self.path)!r}, arms={list(self.runs)})"

    def __str__(self) -> str:
        table = summary.results_table(self._results)
        return "\n".join([table.aligned(), "", *summary.notes(self._results)])

    def _repr_html_(self) -> str:
        table = summary.results_table(self._results)
        return html_table(str(self.path), table.columns, table.rows, summary.notes(self._results))


def load_comparison(path: str | Path) -> Comparison:
    """Open the folder that `fedsim compare` or `fedsim.compare` wrote. It never runs code."""
    path = Path(path).expanduser().absolute()
    if not (path / PLAN).exists():
        cause = f"it has no {PLAN}" if path.is_dir() else "there is no such folder"
        raise InputError(f"{path} is not a comparison's folder: {cause}.")
    return Comparison(load_results(path))
