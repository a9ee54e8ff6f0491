"""A comparison's charts: the trade-off with epsilon, curves over rounds, and arms side by side."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedsim.comparison.arms import ALONE, CLIPPING, PLAIN, POOLED, Arm
from fedsim.comparison.results import FullComparison, complete, cost_column
from fedsim.results.metrics import Metric
from fedsim.results.report import charts
from fedsim.results.report.charts import BLUE, GREEN, GREY, HALF, ORANGE, WIDE, Chart, Frame
from fedsim.results.report.classes import ACCURACY_TITLE, worth_showing
from fedsim.results.report.curves import Line, draw_lines
from fedsim.results.report.numbers import epsilon
from fedsim.results.report.page import Section
from fedsim.results.report.privacy import Measure
from fedsim.results.run import Run

_NOISELESS = (CLIPPING, PLAIN, POOLED, ALONE)
_NARROWEST = 0.5  # decades of epsilon
_CLOSEST_TICKS = 0.14
_DODGE = 0.02  # between variants, so that their intervals do not hide each other

_ROW_HEIGHT = 24  # points

_INK = "#323f4b"
_LINE_HEIGHT = 14  # points

_COLOURS = [_INK, GREY, ORANGE, GREEN, BLUE, "#9d4e9c", "#c23b3b", "#3aa6c9", "#a08a1f", "#e07fae"]
_DASHES = ["-", "--", ":", "-."]
_LONGEST_NAME = 60
_HANDLE_WIDTH = 40  # of a legend's entry, beside its text


def trade_off_chart(comparison: FullComparison) -> Chart | None:
    arms, metric = comparison.plan.arms, comparison.metric
    points = comparison.table.assign(
        treatment=[arm.treatment for arm in arms],
        series=[arm_label(Arm("", arm.variant).name or PLAIN) for arm in arms],
    ).dropna(subset=metric.column)
    if not arms[0].treatment or not (points["epsilon"] > 0).any():
        return None
    # Places on an axis where the epsilons span 0 to 1.
    present = [name for name in _NOISELESS if any(arm.treatment == name for arm in arms)]
    step = 0.3 if len(present) <= 2 else 0.4
    noiseless = {name: 1.2 + step * (place + 0.5) for place, name in enumerate(present)}
    frame, columns = _under_legend(_frame_for(comparison.runs), points["series"].unique())
    return Chart(
        f"{metric.title} against epsilon",
        partial(
            _draw_trade_off, points=points, columns=columns, metric=metric, noiseless=noiseless
        ),
        "Each arm stands at the epsilon that it spent. Other settings being equal, the step from "
        "plain to clipping is the cost of clipping and sampling, and the rest is that of noise.",
        frame,
    )


def _draw_trade_off(
    axes: Axes, points: pd.DataFrame, columns: int, metric: Metric, noiseless: dict[str, float]
) -> None:
    decades = np.log10(points["epsilon"].where(points["epsilon"] > 0))
    span = max(decades.max() - decades.min(), _NARROWEST)
    start = (decades.max() + decades.min() - span) / 2
    points = points.assign(x=points["treatment"].map(noiseless).fillna((decades - start) / span))

    variants = points.sort_values("x", kind="stable").groupby("series")
    names = points["series"].unique()
    for position, name in enumerate(names):
        series = variants.get_group(name)
        colour = _colour(position + 2) if len(names) > 1 else BLUE
        is_noised = series["epsilon"].notna()
        # Only arms without an epsilon may be moved aside: the others' place is their result.
        x = series["x"] + ~is_noised * _DODGE * (position - (len(names) - 1) / 2)
        y, reach = series[metric.column], series[f"{metric.column}_high"] - series[metric.column]
        axes.errorbar(x, y, reach, fmt="o", color=colour, ms=4, lw=1.1, capsize=2.5, label=name)
        axes.plot(x[is_noised], y[is_noised], color=colour, ls=_dashes(position))

    ticks = _ticks(points["epsilon"], start, span) | noiseless
    axes.set_xticks(list(ticks.values()), list(ticks))
    axes.axvline(1.17, color=GREY, linewidth=0.8, linestyle=":")
    axes.set_xlim(-0.12, max(noiseless.values()) + 0.15)
    axes.set(xlabel="epsilon spent, log scale", ylabel=f"test {metric.label}")
    (charts.share_axis if metric.is_share else charts.value_axis)(axes)
    if len(names) > 1:
        charts.legend(axes, columns)


def _ticks(epsilons: pd.Series, start: float, span: float) -> dict[str, float]:
    """A round number by each epsilon, and its place, unless the one before is too close."""
    ticks: dict[str, float] = {}
    for label in (epsilon(spent, digits=2) for spent in sorted(epsilons[epsilons > 0])):
        place = (np.log10(float(label)) - start) / span
        if all(place - earlier > _CLOSEST_TICKS for earlier in ticks.values()):
            ticks[label] = place
    return ticks


def rounds_chart(comparison: FullComparison, measure: Measure) -> Chart | None:
    curves, lines = {}, []
    for position, (name, runs) in enumerate(comparison.runs.items()):
        curve = _over_seeds(list(complete(runs).values()), measure.column)
        if np.isfinite(charts.drawable(curve)).any():
            curves[name] = curve
            lines.append(Line(name, arm_label(name), _colour(position), _dashes(position)))
    if not lines:
        return None
    table = pd.DataFrame(curves).sort_index().reset_index(names="round")
    labels = [line.label for line in lines]
    frame, columns = _under_legend(_frame_for(comparison.runs), labels)
    draw = partial(_draw_rounds, table=table, lines=lines, measure=measure, columns=columns)
    return Chart(measure.title, draw, measure.caption, frame)


def _over_seeds(runs: Sequence[Run], column: str) -> pd.Series:
    """By round. Epsilon is a bound, so it takes the largest and not the mean."""
    measured = [run.rounds.set_index("round")[column] for run in runs if column in run.rounds]
    by_seed = pd.DataFrame(dict(enumerate(measured)), dtype=float).dropna(how="all")
    # A run that stopped early has still spent what it spent.
    return by_seed.ffill().max(axis=1) if column == "epsilon" else by_seed.mean(axis=1)


def _draw_rounds(
    axes: Axes, table: pd.DataFrame, lines: Sequence[Line], measure: Measure, columns: int
) -> None:
    draw_lines(axes, table, lines, measure.percent)
    is_logarithmic = axes.get_yscale() == "log"
    axes.set_title("", loc="right")  # the legend needs its place
    axes.set_ylabel(measure.label + ", log scale" * is_logarithmic)
    charts.legend(axes, columns)


def by_arm_chart(
    title: str, comparison: FullComparison, column: str, axis: str, caption: str
) -> Chart | None:
    """An arm without the estimate keeps its row, so that its absence shows."""
    table, metric = comparison.table, comparison.metric
    if table[column].isna().all():
        return None
    frame = _with_rows(_frame_for(table["arm"]), table["arm"], bottom=34)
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
    shown, notes = worth_showing(pd.DataFrame(means, index=list(comparison.runs)))
    if shown.empty:
        return None
    width = 0.8 * (WIDE.width - WIDE.right - _with_rows(WIDE, shown.index, 0).left)
    chart = Chart(
        ACCURACY_TITLE,
        partial(_draw_classes, accuracy=shown, width=width),
        "Test accuracy in percent, as a mean over seeds. A column that pales faster than the "
        "others is a class that pays more than its share.",
        _with_rows(WIDE, shown.index, bottom=34 + charts.room_for_names(shown.columns, width)),
    )
    return Section("Classes", notes, charts=[chart])


def _with_rows(frame: Frame, names: Sequence[str], bottom: float) -> Frame:
    left = 12 + charts.label_width(map(arm_label, names))
    return replace(
        frame, height=6 + _ROW_HEIGHT * len(names) + bottom, left=left, top=6, bottom=bottom
    )


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [arm_label(name) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(False)


def _draw_intervals(
    axes: Axes, table: pd.DataFrame, column: str, axis: str, metric: Metric
) -> None:
    unit = 100 if metric.is_share else 1
    means, reaches = unit * table[column], unit * (table[f"{column}_high"] - table[column])
    for row, (mean, reach) in enumerate(zip(means, reaches, strict=True)):
        axes.errorbar(mean, row, xerr=reach, fmt="o", color=_colour(row), ms=4, capsize=2.5)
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
            ink = "white" if share > 0.65 else _INK
            axes.text(column, row, f"{100 * share:.0f}", ha="center", va="center", color=ink)
    _name_rows(axes, accuracy.index)
    charts.name_columns(axes, accuracy.columns, width)
    axes.spines["bottom"].set_visible(False)
    axes.set_xlabel("class")


def _colour(position: int) -> str:
    return _COLOURS[position % len(_COLOURS)]


def _dashes(position: int) -> str:
    """They change when the colours run out."""
    return _DASHES[position // len(_COLOURS) % len(_DASHES)]


def arm_label(name: str) -> str:
    return charts.shorten(name, _LONGEST_NAME)


def _frame_for(names: Iterable[str]) -> Frame:
    """Long names get the page's whole width."""
    return HALF if charts.label_width(map(arm_label, names)) < 0.45 * HALF.width else WIDE


def _under_legend(frame: Frame, labels: Sequence[str]) -> tuple[Frame, int]:
    """`frame` with room for a legend above and an axis label beside; and the legend's columns."""
    entry = charts.label_width(labels) + _HANDLE_WIDTH
    columns = max(1, int((frame.width - frame.left) // entry))
    extra = _LINE_HEIGHT * ((len(labels) - 1) // columns)
    return replace(frame, height=frame.height + extra, top=frame.top + extra, left=56), columns
