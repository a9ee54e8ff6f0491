"""A measure over the rounds, with a line for each arm."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedsim.comparison.estimates import complete
from fedsim.comparison.report import style
from fedsim.comparison.results import FullComparison
from fedsim.results.report import charts
from fedsim.results.report.charts import Chart
from fedsim.results.report.curves import Line, draw_lines
from fedsim.results.report.privacy import Measure
from fedsim.results.run import Run


def rounds_chart(comparison: FullComparison, measure: Measure) -> Chart | None:
    curves, lines = {}, []
    for position, (name, runs) in enumerate(comparison.runs.items()):
        curve = _over_seeds(list(complete(runs).values()), measure.column)
        if np.isfinite(charts.drawable(curve)).any():
            curves[name] = curve
            lines.append(
                Line(name, style.label(name), style.colour(position), style.dashes(position))
            )
    if not lines:
        return None
    table = pd.DataFrame(curves).sort_index().reset_index(names="round")
    labels = [line.label for line in lines]
    frame, columns = style.under_legend(style.frame_for(comparison.runs), labels)
    draw = partial(_draw, table=table, lines=lines, measure=measure, columns=columns)
    return Chart(measure.title, draw, measure.caption, frame)


def _over_seeds(runs: Sequence[Run], column: str) -> pd.Series:
    """By round. Epsilon is a bound, so it takes the largest and not the mean."""
    measured = [run.rounds.set_index("round")[column] for run in runs if column in run.rounds]
    by_seed = pd.DataFrame(dict(enumerate(measured)), dtype=float).dropna(how="all")
    # A run that stopped early has still spent what it spent.
    return by_seed.ffill().max(axis=1) if column == "epsilon" else by_seed.mean(axis=1)


def _draw(
    axes: Axes, table: pd.DataFrame, lines: Sequence[Line], measure: Measure, columns: int
) -> None:
    draw_lines(axes, table, lines, measure.percent)
    is_logarithmic = axes.get_yscale() == "log"
    axes.set_title("", loc="right")  # the legend needs its place
    axes.set_ylabel(measure.label + ", log scale" * is_logarithmic)
    charts.legend(axes, columns)
