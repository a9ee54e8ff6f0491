"""The arms side by side: an estimate with its interval, and scores by class and by client."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedsim.comparison.estimates import complete, cost_column
from fedsim.comparison.report import style
from fedsim.comparison.results import FullComparison
from fedsim.results.metrics import Metric
from fedsim.results.report import charts, class_accuracy
from fedsim.results.report.charts import GREY, WIDE, Chart, Frame
from fedsim.results.report.page import Section, Table
from fedsim.results.report.privacy import DIAGNOSTIC
from fedsim.results.report.spread import MOST_LISTED

_ROW_HEIGHT = 24  # points


def by_arm_chart(
    title: str, comparison: FullComparison, column: str, axis: str, caption: str
) -> Chart | None:
    """An arm without the estimate keeps its row, so that its absence shows."""
    table, metric = comparison.table, comparison.metric
    if table[column].isna().all():
        return None
    frame = _with_rows(style.frame_for(table["arm"]), table["arm"], bottom=34)
    draw = partial(_draw_intervals, table=table, column=column, axis=axis, metric=metric)
    return Chart(title, draw, caption, frame)


def by_class_section(comparison: FullComparison) -> Section | None:
    means = [
        pd.DataFrame(
            [run.summary.get("class_accuracy") or {} for run in complete(runs).values()],
            dtype=float,
        ).mean()
        for runs in comparison.runs.values()
    ]
    shown, notes = class_accuracy.worth_showing(pd.DataFrame(means, index=list(comparison.runs)))
    if shown.empty:
        return None
    width = 0.8 * (WIDE.width - WIDE.right - _with_rows(WIDE, shown.index, 0).left)
    chart = Chart(
        class_accuracy.TITLE,
        partial(_draw_classes, accuracy=shown, width=width),
        "Test accuracy in percent, as a mean over seeds. A column that pales faster than the "
        "others is a class that pays more than its share.",
        _with_rows(WIDE, shown.index, bottom=34 + charts.room_for_names(shown.columns, width)),
    )
    return Section("Classes", notes, charts=[chart])


def by_client_section(comparison: FullComparison) -> Section | None:
    """Whether each of a few clients gains, which a mean over all rows does not tell."""
    metric, means = comparison.metric, {}
    if any("split" in arm.unshared for arm in comparison.plan.arms):
        return None
    for name, by_seed in comparison.runs.items():
        runs = complete(by_seed).values()
        if any(run.summary["clients"] > MOST_LISTED for run in runs):
            return None
        if runs:
            clients = pd.concat(run.clients for run in runs)
            means[name] = clients.groupby("client", sort=False)[metric.column].mean()
    if not means:
        return None
    rows = [
        (style.label(str(client)), *map(metric.show, scores))
        for client, scores in pd.DataFrame(means).iterrows()
    ]
    table = Table(f"Test {metric.label} by client", ["Client", *means], rows)
    caveat = [DIAGNOSTIC] if comparison.table["level"].notna().any() else []
    return Section(
        "Clients", ["Means over seeds, on each client's test rows.", *caveat], lead=table
    )


def _with_rows(frame: Frame, names: Sequence[str], bottom: float) -> Frame:
    left = 12 + charts.label_width(map(style.label, names))
    return replace(
        frame, height=6 + _ROW_HEIGHT * len(names) + bottom, left=left, top=6, bottom=bottom
    )


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [style.label(name) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(False)


def _draw_intervals(
    axes: Axes, table: pd.DataFrame, column: str, axis: str, metric: Metric
) -> None:
    unit = 100 if metric.is_share else 1
    means, reaches = unit * table[column], unit * (table[f"{column}_high"] - table[column])
    for row, (mean, reach) in enumerate(zip(means, reaches, strict=True)):
        axes.errorbar(mean, row, xerr=reach, fmt="o", color=style.colour(row), ms=4, capsize=2.5)
    if column == cost_column(metric):
        axes.axvline(0, color=GREY, linewidth=0.8)
    elif metric.is_share:
        left, right = axes.get_xlim()
        axes.set_xlim(max(left, -1), min(right, 101))
        axes.xaxis.set_major_formatter("{x:g}%")
    _name_rows(axes, table["arm"])
    axes.grid(True, axis="x")
    axes.locator_params("x", nbins=6, steps=[1, 2, 5, 10])
    axes.set_xlabel(axis)


def _draw_classes(axes: Axes, accuracy: pd.DataFrame, width: float) -> None:
    arms, classes = accuracy.shape
    edges = np.arange(classes + 1) - 0.5, np.arange(arms + 1) - 0.5
    axes.pcolormesh(*edges, accuracy, cmap="Blues", vmin=0, vmax=1.15, edgecolors="white")
    for (row, column), share in np.ndenumerate(accuracy):
        if not np.isnan(share):
            ink = "white" if share > 0.65 else style.INK
            axes.text(column, row, f"{100 * share:.0f}", ha="center", va="center", color=ink)
    _name_rows(axes, accuracy.index)
    charts.name_columns(axes, accuracy.columns, width)
    axes.spines["bottom"].set_visible(False)
    axes.set_xlabel("class")
