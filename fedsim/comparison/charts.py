"""A comparison's charts: the trade-off with epsilon, learning curves, and arms side by side.

They are as wide as a paper's column wherever they fit one, and none relies on colour.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedsim.comparison.arms import ALONE, CLIPPING, PLAIN, POOLED, Arm, short_keys
from fedsim.comparison.results import Results, complete, cost_column
from fedsim.results.metrics import Metric
from fedsim.results.report import charts
from fedsim.results.report.charts import BLUE, COLUMN, GREEN, GREY, ORANGE, PAGE, Chart, Frame
from fedsim.results.report.classes import ACCURACY_TITLE, worth_showing
from fedsim.results.report.numbers import byte_unit, epsilon
from fedsim.results.report.page import Section
from fedsim.results.report.privacy import Measure
from fedsim.results.run import COMPLETE

_NOISELESS = (CLIPPING, PLAIN, POOLED, ALONE)
_NARROWEST = 0.5  # decades of epsilon
_CLOSEST_TICKS = 0.22
_DODGE = 0.04  # between variants, so that their intervals do not hide each other

_ALIKE = 0.001  # arms whose bytes or times differ by a smaller share do not differ
_MOST_MARKERS = 8

_INK = "#323f4b"
_COLOURS = [_INK, ORANGE, BLUE, GREEN, "#9d4e9c", "#c23b3b", GREY, "#3aa6c9", "#a08a1f", "#e07fae"]
# Of lengths that share no factor, so that 35 arms differ even in grey.
_MARKERS = "os^DvPX"
_DASHES = ["-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (2, 2))]

_LINE_HEIGHT = 11  # points
_HANDLE_WIDTH = 32  # of a legend's entry, beside its text
_CLASS_WIDTH = 13
_LONGEST_NAME = 80
_ROW_LETTERS, _LEGEND_LETTERS = 18, 42
_TIGHT_LEGEND: dict[str, Any] = {
    **{"borderpad": 0, "borderaxespad": 0, "frameon": False, "labelspacing": 0.35},
    **{"handlelength": 2.6, "handletextpad": 0.4, "columnspacing": 0.9},
}


def trade_off_chart(comparison: Results) -> Chart | None:
    arms, metric = comparison.plan.arms, comparison.metric
    points = comparison.table.assign(
        treatment=[arm.treatment for arm in arms],
        series=[_label(Arm("", arm.variant, arm.named).name or PLAIN, comparison) for arm in arms],
    ).dropna(subset=metric.column)
    if not arms[0].treatment or not (points["epsilon"] > 0).any():
        return None
    # Places on an axis where the epsilons span 0 to 1.
    present = [name for name in _NOISELESS if any(arm.treatment == name for arm in arms)]
    step = 0.45 if len(present) <= 2 else 0.7
    noiseless = {name: 1.2 + step * (place + 0.5) for place, name in enumerate(present)}
    frame, columns = _under_legend(points["series"].unique())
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
        is_noised = series["epsilon"].notna()
        # Only arms without an epsilon may be moved aside: the others' place is their result.
        x = series["x"] + ~is_noised * _DODGE * (position - (len(names) - 1) / 2)
        y, reach = series[metric.column], series[f"{metric.column}_high"] - series[metric.column]
        axes.errorbar(x, y, reach, capsize=2, label=name, **_style(position, linestyle=""))
        axes.plot(x[is_noised], y[is_noised], **_style(position, marker="", zorder=1))

    ticks = _ticks(points["epsilon"], start, span) | noiseless
    axes.set_xticks(list(ticks.values()), list(ticks))
    axes.axvline(1.17, color=GREY, linewidth=0.8, linestyle=":")
    axes.set_xlim(-0.12, max(noiseless.values(), default=1.05) + 0.2)
    axes.set(xlabel="epsilon spent, log scale", ylabel=f"test {metric.label}")
    (charts.share_axis if metric.is_share else charts.value_axis)(axes)
    if len(names) > 1:
        _legend(axes, columns)


def _ticks(epsilons: pd.Series, start: float, span: float) -> dict[str, float]:
    """A round number by each epsilon, and its place, unless the one before is too close."""
    ticks: dict[str, float] = {}
    for label in (epsilon(spent, digits=2) for spent in sorted(epsilons[epsilons > 0])):
        place = (np.log10(float(label)) - start) / span
        if all(place - earlier > _CLOSEST_TICKS for earlier in ticks.values()):
            ticks[label] = place
    return ticks


def curves_chart(comparison: Results, measure: Measure, x: str = "round") -> Chart | None:
    rounds = comparison.rounds
    if not {x, measure.column} <= {*rounds}:
        return None
    rounds, curves = rounds[rounds["status"].isin(COMPLETE)], {}
    means = pd.concat([_over_seeds(rounds, column) for column in (x, measure.column)], axis=1)
    for position, name in enumerate(comparison.runs):
        points = charts.drawable(means)[means.index.get_level_values("arm") == name]
        if len(points := points[np.isfinite(points).all(axis=1)]):
            curves[position, _label(name, comparison)] = points
    if not curves:
        return None
    frame, columns = _under_legend([label for _, label in curves])
    draw = partial(_draw_curves, curves=curves, x=x, measure=measure, columns=columns)
    return Chart(measure.title, draw, measure.caption, frame)


def differ_in(comparison: Results, column: str) -> bool:
    """Whether some arms had come further in it than others, by the same round."""
    rounds = comparison.rounds
    if column not in rounds:
        return False
    by_round = rounds.groupby(["round", "seed"])[column]
    return bool((by_round.max() > (1 + _ALIKE) * by_round.min()).any())


def _over_seeds(rounds: pd.DataFrame, column: str) -> pd.Series:
    """By arm and round. Epsilon is a bound, so it takes the largest and not the mean."""
    grouped = rounds[column].astype(float).groupby([rounds["arm"], rounds["round"]])
    # A run that stopped early has still spent what it spent.
    return grouped.max().groupby("arm").cummax() if column == "epsilon" else grouped.mean()


def _draw_curves(
    axes: Axes, curves: dict[tuple[int, str], np.ndarray], x: str, measure: Measure, columns: int
) -> None:
    across, up = np.concatenate(list(curves.values())).T
    unit, label = byte_unit(across.max()) if x == "bytes" else (1, x.replace("_", " "))
    label += " sent, up and down" * (x == "bytes")
    for (position, name), points in curves.items():
        # Each arm's markers fall on other rounds, so that curves that overlap can be told apart.
        every = math.ceil(len(points) / _MOST_MARKERS)
        style = _style(position, markevery=(position % every, every), label=name)
        axes.plot(points[:, 0] / unit, points[:, 1], **style)
    if x == "round":
        charts.round_axis(axes, across.max())
    elif 0 < across.min() < across.max() / charts.LOG_RATIO:
        axes.set_xscale("log")
        axes.minorticks_off()
        axes.xaxis.set_major_formatter("{x:g}")
        label += ", log scale"
    else:
        axes.locator_params("x", nbins=6, steps=[1, 2, 5, 10])
        axes.xaxis.set_major_formatter("{x:g}")
    is_logarithmic = charts.fitting_axis(axes, up, measure.percent)
    axes.set(xlabel=label, ylabel=measure.label + ", log scale" * is_logarithmic)
    _legend(axes, columns)


def by_arm_chart(
    title: str, comparison: Results, column: str, axis: str, caption: str
) -> Chart | None:
    """An arm without the estimate keeps its row, so that its absence shows."""
    table, metric = comparison.table, comparison.metric
    if table[column].isna().all():
        return None
    labels = [_wrapped(_label(name, comparison), _ROW_LETTERS) for name in table["arm"]]
    frame = COLUMN if _width(labels) < 0.6 * COLUMN.width else PAGE
    table = table.assign(arm=labels)
    draw = partial(_draw_intervals, table=table, column=column, axis=axis, metric=metric)
    return Chart(title, draw, caption, _with_rows(frame, labels, COLUMN.bottom))


def by_class_section(comparison: Results) -> Section | None:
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
    labels = [_wrapped(_label(name, comparison), _ROW_LETTERS) for name in shown.index]
    needed = 10 + _width(labels) + _CLASS_WIDTH * shown.shape[1] + COLUMN.right
    frame = COLUMN if needed <= COLUMN.width else replace(PAGE, width=max(PAGE.width, needed))
    width = frame.width - frame.right - _with_rows(frame, labels, 0).left
    chart = Chart(
        ACCURACY_TITLE,
        partial(_draw_classes, accuracy=shown.set_axis(labels), width=width),
        "Test accuracy in percent, as a mean over seeds. A column that pales faster than the "
        "others is a class that pays more than its share.",
        _with_rows(frame, labels, frame.bottom + charts.room_for_names(shown.columns, width)),
    )
    return Section("Classes", notes, charts=[chart])


def _with_rows(frame: Frame, labels: Sequence[str], bottom: float) -> Frame:
    row = 7 + _LINE_HEIGHT * max(label.count("\n") + 1 for label in labels)
    height = 4 + row * len(labels) + bottom
    return replace(frame, height=height, left=10 + _width(labels), top=4, bottom=bottom)


def _name_rows(axes: Axes, labels: Sequence[str]) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(False)


def _draw_intervals(
    axes: Axes, table: pd.DataFrame, column: str, axis: str, metric: Metric
) -> None:
    unit = 100 if metric.is_share else 1
    means, reaches = unit * table[column], unit * (table[f"{column}_high"] - table[column])
    for row, (mean, reach) in enumerate(zip(means, reaches, strict=True)):
        axes.errorbar(mean, row, xerr=reach, capsize=2, **_style(row, linestyle=""))
    if column == cost_column(metric):
        axes.axvline(0, color=GREY, linewidth=0.8)
    elif metric.is_share:
        left, right = axes.get_xlim()
        axes.set_xlim(max(left, -1), min(right, 101))
        axes.xaxis.set_major_formatter("{x:g}%")
    _name_rows(axes, table["arm"])
    axes.grid(True, axis="x")
    axes.locator_params("x", nbins=4, steps=[1, 2, 5, 10])
    # Flush right, as it may be wider than the axes.
    axes.set_xlabel(axis, loc="right")


def _draw_classes(axes: Axes, accuracy: pd.DataFrame, width: float) -> None:
    arms, classes = accuracy.shape
    edges = np.arange(classes + 1) - 0.5, np.arange(arms + 1) - 0.5
    axes.pcolormesh(*edges, accuracy, cmap="Blues", vmin=0, vmax=1.15, edgecolors="white")
    for (row, column), share in np.ndenumerate(accuracy):
        if not np.isnan(share):
            ink = "white" if share > 0.6 else _INK
            axes.text(
                column, row, f"{100 * share:.0f}", ha="center", va="center", color=ink, size=7
            )
    _name_rows(axes, accuracy.index)
    charts.name_columns(axes, accuracy.columns, width)
    axes.spines["bottom"].set_visible(False)
    axes.set_xlabel("class")


def _style(position: int, **changes: Any) -> dict[str, Any]:
    """In grey, the marker and the dashes still tell the arms apart."""
    colour = _COLOURS[position % len(_COLOURS)]
    return {
        "color": colour,
        "linestyle": _DASHES[position % len(_DASHES)],
        "linewidth": 1.1,
        "marker": _MARKERS[position % len(_MARKERS)],
        "markersize": 4,
        "markeredgewidth": 0.8,
        "markerfacecolor": "white" if position % 2 else colour,
        **changes,
    }


def arm_label(name: str) -> str:
    return charts.shorten(name, _LONGEST_NAME)


def _label(name: str, comparison: Results) -> str:
    """With `lr=0.1` for `client.optimizer.lr=0.1`."""
    for key, short in short_keys(
        key for arm in comparison.plan.arms for key in arm.variant
    ).items():
        name = name.replace(f"{key}=", f"{short}=")
    return arm_label(name)


def _wrapped(name: str, letters: int) -> str:
    """A long name breaks after a comma or an equals sign, and so still fits a paper's column."""
    lines = [""]
    for piece in re.split(r"(?<=, )|(?<==)", name):
        if lines[-1] and len(lines[-1] + piece) > letters:
            lines.append("")
        lines[-1] += piece
    return "\n".join(line.rstrip() for line in lines)


def _width(labels: Iterable[str]) -> float:
    """Of the widest line, roughly. Methods' names are often in capitals."""
    lines = (line for label in labels for line in label.split("\n"))
    return max(0.78 * charts.label_width([s]) + 1.2 * sum(map(str.isupper, s)) for s in lines)


def _under_legend(labels: Sequence[str]) -> tuple[Frame, int]:
    """A frame with room for a legend above, and the legend's columns."""
    wrapped = [_wrapped(label, _LEGEND_LETTERS) for label in labels]
    entry = _width(wrapped) + _HANDLE_WIDTH
    frame = COLUMN if entry <= COLUMN.width else PAGE
    columns = max(1, int(frame.width // entry))
    lines = math.ceil(len(labels) / columns) * max(label.count("\n") + 1 for label in wrapped)
    extra = _LINE_HEIGHT * (lines - 1)
    return replace(frame, height=frame.height + extra, top=frame.top + extra), columns


def _legend(axes: Axes, columns: int) -> None:
    """Above the axes, and flush with their right edge, so that it can use their left margin."""
    handles = [*(axes.containers or axes.lines)]
    axes.legend(
        handles,  # by hand, or a name that begins with an underscore would be left out
        [_wrapped(str(handle.get_label()), _LEGEND_LETTERS) for handle in handles],
        loc="lower right",
        bbox_to_anchor=(1, 1.03),
        ncols=columns,
        **_TIGHT_LEGEND,
    )
