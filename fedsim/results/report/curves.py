"""Learning curves: the main metric and the loss over the rounds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedsim.results.metrics import Metric, main_metric, plain_metric
from fedsim.results.report import charts
from fedsim.results.report.charts import BLUE, GREEN, GREY, Chart
from fedsim.results.report.page import Section

MOST_MARKERS = 30


@dataclass(frozen=True)
class Line:
    column: str
    label: str
    colour: str
    dashes: str = "-"


_LOSS = [
    Line("train_loss", "training", GREY),
    Line("validation_loss", "validation", GREEN),
    Line("test_loss", "test", BLUE),
]


def curves_section(rounds: pd.DataFrame) -> Section:
    title = "Learning curves"
    if rounds.empty:
        return Section(title, ["No round has been completed."])
    metric = main_metric(rounds)
    main = _metric_chart(rounds, metric)
    plain = None if (other := plain_metric(rounds)) is metric else _metric_chart(rounds, other)
    loss = line_chart(
        "Loss",
        rounds,
        _LOSS,
        "Training loss is measured by clients as they fit their own rows, so it can lie well "
        "below the loss on held-out rows.",
    )
    notes = [] if main else [f"{metric.title} on held-out rows was not measured in any round."]
    notes += charts.undrawable_notes(rounds)
    return Section(title, notes, charts=[chart for chart in (main, plain, loss) if chart])


def _metric_chart(rounds: pd.DataFrame, metric: Metric) -> Chart | None:
    whose = ", personal models" if f"global_{metric.column}" in rounds else ""
    return line_chart(
        metric.title,
        rounds,
        [
            Line(f"validation_{metric.name}", f"validation{whose}", GREEN),
            Line(metric.column, f"test{whose}", BLUE),
            Line(f"global_{metric.column}", "test, global model", GREY, "--"),
        ],
        f"The {metric.label} on held-out rows. {more_rounds(metric)}",
        percent=metric.is_share,
    )


def more_rounds(metric: Metric) -> str:
    moves = "falls" if metric.is_error else "climbs"
    return f"A curve that still {moves} at the right would gain from more rounds."


def line_chart(
    title: str, table: pd.DataFrame, lines: Sequence[Line], caption: str, *, percent: bool = False
) -> Chart | None:
    """Columns of `table` against its `round`, or None if they hold nothing to draw."""
    lines = [line for line in lines if line.column in table]
    lines = [line for line in lines if np.isfinite(charts.drawable(table[line.column])).any()]
    if not lines:
        return None
    return Chart(title, partial(draw_lines, table=table, lines=lines, percent=percent), caption)


def draw_lines(axes: Axes, table: pd.DataFrame, lines: Sequence[Line], percent: bool) -> None:
    rounds = table["round"].to_numpy()
    values = charts.drawable(table[[line.column for line in lines]])  # (rounds, lines)
    for line, series in zip(lines, values.T, strict=True):
        measured = np.isfinite(series)
        marker = "o" if measured.sum() <= MOST_MARKERS else ""
        x, y = rounds[measured], series[measured]
        axes.plot(x, y, color=line.colour, ls=line.dashes, label=line.label, marker=marker, ms=3)

    if charts.fitting_axis(axes, values, percent):
        axes.set_title("logarithmic scale", loc="right", fontsize="medium")
    charts.round_axis(axes, rounds.max())
    axes.set_xlabel("round")
    charts.legend(axes)
