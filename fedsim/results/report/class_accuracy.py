"""The final model's accuracy on each class."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import pandas as pd
from matplotlib.axes import Axes

from fedsim.results.report import charts
from fedsim.results.report.charts import BLUE, WIDE, Chart
from fedsim.results.report.numbers import count
from fedsim.results.report.page import Section

TITLE = "Accuracy per class"
MOST_CLASSES = 30
_NAMES_WIDTH = 0.8 * WIDE.width


def class_accuracy_section(accuracy: Mapping[str, float | None] | None) -> Section | None:
    shown, notes = worth_showing(pd.DataFrame([accuracy or {}], dtype=float))
    if shown.empty:
        return None
    bottom = 34 + charts.room_for_names(shown.columns, _NAMES_WIDTH)
    chart = Chart(
        "Test accuracy by class",
        partial(_draw_bars, accuracy=shown.iloc[0]),
        "The share of each class's test rows that the final model gets right.",
        replace(WIDE, height=170, top=10, bottom=bottom),
    )
    return Section(TITLE, notes, charts=[chart])


def worth_showing(accuracy: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Of a column per class, those that were scored and fit a chart; and notes on the rest."""
    scored = accuracy.dropna(axis=1, how="all")
    worst = scored.mean().nsmallest(MOST_CLASSES).index
    notes = []
    if unscored := accuracy.shape[1] - scored.shape[1]:
        notes.append(f"Left out for having no test rows: {count(unscored)} of the classes.")
    if len(worst) < scored.shape[1]:
        notes.append(f"The chart shows the {len(worst)} hardest of {scored.shape[1]:,} classes.")
    return scored.loc[:, scored.columns.isin(worst)], notes


def _draw_bars(axes: Axes, accuracy: pd.Series) -> None:
    axes.bar(range(len(accuracy)), accuracy, 0.6, color=BLUE)
    axes.set(xlabel="class", ylim=(0, 1))
    charts.value_axis(axes, percent=True)
    charts.name_columns(axes, accuracy.index, _NAMES_WIDTH)
