"""The report's sections on classes: which clients hold them, and the accuracy on each."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedsim.results.report import charts
from fedsim.results.report.charts import BLUE, GREY, WIDE, Chart, Frame
from fedsim.results.report.numbers import count
from fedsim.results.report.page import Section

MOST_CLIENTS = 300
MOST_CLASSES = 40
MOST_NAMED_CLIENTS = 24
_SIZES_HEIGHT = 44  # points
_NAMES_WIDTH = 0.7 * WIDE.width

ACCURACY_TITLE = "Accuracy per class"
MOST_SCORED_CLASSES = 30
_BARS_WIDTH = 0.8 * WIDE.width


def classes_section(classes: pd.DataFrame) -> Section:
    title = "Who holds which classes"
    counts = classes.set_index("client").filter(regex="^class/").fillna(0)
    counts.columns = [name.removeprefix("class/") for name in counts.columns]
    holders = counts[counts.sum(axis=1) > 0]
    if holders.empty:
        return Section(title, ["No class counts were recorded."])

    common = np.sort(np.argsort(-holders.sum().to_numpy(), kind="stable")[:MOST_CLASSES])
    shown = holders.iloc[_by_main_class(holders)[charts.spread_evenly(len(holders), MOST_CLIENTS)]]
    sizes = shown.sum(axis=1)
    shares = shown.iloc[:, common].div(sizes, axis=0)

    notes = []
    if empty := len(counts) - len(holders):
        notes.append(f"Left out for having no training rows: {count(empty, 'client')}.")
    if len(shown) < len(holders):
        notes.append(
            f"The chart shows {len(shown)} of {len(holders):,} clients, "
            "taken at even steps along the sorted order."
        )
    if len(common) < holders.shape[1]:
        notes.append(f"The chart shows the {len(common)} largest of {holders.shape[1]:,} classes.")
    chart = Chart(
        "Classes by client",
        partial(_draw_classes, shares=shares, sizes=sizes),
        "Each column is a client, sorted by its main class, with its size above: even shading "
        "means that clients hold similar data, and dark patches that each holds few classes.",
        _frame(shares),
    )
    return Section(title, notes, charts=[chart])


def _by_main_class(counts: pd.DataFrame) -> np.ndarray:
    """An order of the clients that puts like beside like, and the most lopsided of them first."""
    rows = counts.to_numpy()
    return np.lexsort((-rows.max(axis=1) / rows.sum(axis=1), rows.argmax(axis=1)))


def _frame(shares: pd.DataFrame) -> Frame:
    clients, classes = shares.shape
    left = max(76, 12 + charts.label_width(map(charts.shorten, shares.columns)))
    top = _SIZES_HEIGHT + 18
    is_named = clients <= MOST_NAMED_CLIENTS
    bottom = 34 + (charts.room_for_names(shares.index, _NAMES_WIDTH) if is_named else 0)
    return Frame(WIDE.width, top + max(110, 14 * classes) + bottom, left, 72, top, bottom)


def _draw_classes(axes: Axes, shares: pd.DataFrame, sizes: pd.Series) -> None:
    clients, classes = shares.shape
    image = axes.imshow(shares.T, cmap="Blues", vmin=0, aspect="auto", interpolation="none")
    axes.grid(False)
    axes.set_yticks(range(classes), [charts.shorten(name) for name in shares.columns])
    axes.set_xlabel(count(clients, "client"))
    if clients > MOST_NAMED_CLIENTS:
        axes.set_xticks([])
    else:
        charts.name_columns(axes, shares.index, _NAMES_WIDTH)

    key = axes.figure.colorbar(image, cax=axes.inset_axes((1.015, 0, 0.014, 1)))
    charts.value_axis(key.ax, ticks=5, percent=True)
    key.set_label("share of a client's rows")
    key.ax.spines["outline"].set_visible(False)

    point = 1 / (axes.bbox.height / axes.figure.dpi * 72)  # as a share of the axes' height
    above = axes.inset_axes((0, 1 + 10 * point, 1, _SIZES_HEIGHT * point))
    above.stairs(sizes, np.arange(clients + 1) - 0.5, fill=True, color=GREY, linewidth=0)
    above.set(xlim=axes.get_xlim(), xticks=[], ylabel="rows")
    charts.count_axis(above, ticks=3)


def class_accuracy_section(accuracy: Mapping[str, float | None] | None) -> Section | None:
    shown, notes = worth_showing(pd.DataFrame([accuracy or {}], dtype=float))
    if shown.empty:
        return None
    bottom = 34 + charts.room_for_names(shown.columns, _BARS_WIDTH)
    chart = Chart(
        "Test accuracy by class",
        partial(_draw_bars, accuracy=shown.iloc[0]),
        "The share of each class's test rows that the final model gets right.",
        replace(WIDE, height=170, top=10, bottom=bottom),
    )
    return Section(ACCURACY_TITLE, notes, charts=[chart])


def worth_showing(accuracy: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Of a column per class, those that were scored and fit a chart; and notes on the rest."""
    scored = accuracy.dropna(axis=1, how="all")
    worst = scored.mean().nsmallest(MOST_SCORED_CLASSES).index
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
    charts.name_columns(axes, accuracy.index, _BARS_WIDTH)
