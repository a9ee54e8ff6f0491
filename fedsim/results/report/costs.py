"""The main metric against what it cost: bytes, and simulated time."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from fedsim.results.metrics import Metric, main_metric
from fedsim.results.report import charts
from fedsim.results.report.charts import BLUE, GREEN, Chart
from fedsim.results.report.curves import MOST_MARKERS
from fedsim.results.report.numbers import number
from fedsim.results.report.page import Section

_BYTES = EngFormatter("B", places=1)


def costs_section(rounds: pd.DataFrame) -> Section | None:
    """None for a baseline, and for a run from before these columns."""
    costs = rounds.reindex(columns=["bytes_up", "bytes_down", "simulated_seconds", "staleness"])
    up, down, seconds, staleness = (costs[column] for column in costs)
    if not down.any():
        return None
    metric = main_metric(rounds)
    notes = [f"Clients sent {_BYTES(up.sum())}, and the server sent them {_BYTES(down.sum())}."]
    caption = "Compression moves this curve to the left. The model goes down whole."
    found = [_chart(rounds, metric, up.cumsum(), "bytes sent by clients", "B", caption)]
    if seconds.any():
        notes.append(f"The run took {number(seconds.max())} simulated seconds.")
        caption = "The median client takes a second for an epoch, or for ten steps."
        found.append(_chart(rounds, metric, seconds, "simulated time", "s", caption))
    if staleness.notna().any():
        notes.append(f"On average, an update was {number(staleness.mean())} steps stale.")
    return Section("Communication and time", notes, charts=[chart for chart in found if chart])


def _chart(
    rounds: pd.DataFrame, metric: Metric, cost: pd.Series, name: str, unit: str, caption: str
) -> Chart | None:
    scores = rounds.reindex(columns=[f"validation_{metric.name}", metric.column])
    if not np.isfinite(values := charts.drawable(scores)).any():
        return None
    draw = partial(_draw, charts.drawable(cost), values, metric, name, unit)
    return Chart(f"{metric.title} against {name}", draw, caption)


def _draw(
    cost: np.ndarray, scores: np.ndarray, metric: Metric, name: str, unit: str, axes: Axes
) -> None:
    for series, label, colour in zip(scores.T, ("validation", "test"), (GREEN, BLUE), strict=True):
        if count := (measured := np.isfinite(series)).sum():
            marker = "o" if count <= MOST_MARKERS else ""
            axes.plot(cost[measured], series[measured], colour, label=label, marker=marker, ms=3)
    if charts.fitting_axis(axes, scores, metric.is_share):
        axes.set_title("logarithmic scale", loc="right", fontsize="medium")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(unit) if unit == "B" else f"{{x:,g}} {unit}")
    axes.set_xlabel(name)
    charts.legend(axes)
