"""The spread of scores over clients, beside the spread that chance alone would give."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedsim.results.metrics import METRICS, Metric
from fedsim.results.report import charts
from fedsim.results.report.charts import BLUE, ORANGE, Chart
from fedsim.results.report.numbers import count
from fedsim.results.report.page import Section, Table

FEW_ROWS = 30
MOST_LISTED = 50
_DRAWS = 200_000  # enough for an outline that is steady to a pixel or so
_QUANTILES = {
    "Lowest": 0.0,
    "10th percentile": 0.1,
    "Median": 0.5,
    "90th percentile": 0.9,
    "Highest": 1.0,
}


def spread_section(clients: pd.DataFrame, metric: Metric, *, is_binomial: bool) -> Section:
    """`is_binomial` says that a row is simply right or wrong, which tells how much chance does."""
    title = f"{metric.title} over clients"
    values = clients.get(metric.column, pd.Series(np.nan, clients.index))
    is_scored = values.between(0, 1) if metric.is_share else values.abs() <= charts.LARGEST_DRAWN
    scored = clients[is_scored & (clients["test_examples"] > 0)]
    if scored.empty:
        return Section(title, [f"No client has a test {metric.label}."])
    scores = scored[metric.column].to_numpy()
    rows = scored["test_examples"].to_numpy(dtype=int)

    notes = []
    if unscored := len(clients) - len(scored):
        notes.append(f"Left out for having no test {metric.label}: {count(unscored, 'client')}.")
    if few := int((rows < FEW_ROWS).sum()):
        notes.append(
            f"Scored on fewer than {FEW_ROWS} test rows: {few:,} of {count(len(rows), 'client')} "
            f"(the median client has {count(np.median(rows), 'row')}). So few rows give a rough "
            "score, so some of the spread is chance."
        )
    caption = f"Bars count clients by the final model's {metric.label} on their test rows"
    draw = partial(_draw_histogram, scores=scores, metric=metric)
    shares = list(_QUANTILES.values())
    columns = {"": list(_QUANTILES), "Measured": [*map(metric.show, np.quantile(scores, shares))]}
    if is_binomial:
        chance = _by_chance(scores, rows)
        caption += (
            ", and the outline is what chance alone would give if the model were equally good for "
            "all of them"
        )
        draw = partial(_draw_spread, accuracy=scores, chance=chance)
        columns["By chance"] = [*map(metric.show, np.quantile(chance, shares, axis=1).mean(axis=1))]
    chart = Chart(f"Clients by test {metric.label}", draw, f"{caption}.")
    tables = [Table.of_columns(count(len(scored), "scored client"), columns)]
    if len(clients) <= MOST_LISTED:
        tables.append(_each_client(clients))
    return Section(title, notes, charts=[chart], tables=tables)


def _each_client(clients: pd.DataFrame) -> Table:
    shown = [m for m in METRICS if m.column in clients and clients[m.column].notna().any()]
    columns = {
        "Client": [charts.shorten(name, 60) for name in clients["client"]],
        "Training rows": [*map(count, clients["examples"])],
        "Test rows": [*map(count, clients["test_examples"])],
        **{metric.title: [*map(metric.show, clients[metric.column])] for metric in shown},
    }
    return Table.of_columns("Each client", columns, folded=len(clients) > 10)


def _draw_histogram(axes: Axes, scores: np.ndarray, metric: Metric) -> None:
    margin = max(0.05 * np.ptp(scores), 0.01 * scores.max(), 1e-9)
    span = scores.min() - margin, scores.max() + margin
    axes.hist(scores, bins=15, range=span, rwidth=0.88, color=BLUE)
    axes.locator_params("x", nbins=6, steps=[1, 2, 5, 10])
    axes.xaxis.set_major_formatter(lambda x, _: f"{100 * x:g}%" if metric.is_share else f"{x:g}")
    axes.set(xlabel=f"test {metric.label}", ylabel="clients")
    charts.count_axis(axes)


def _by_chance(accuracy: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(repeats, clients) scores, if every test row were right with the same probability."""
    pooled = np.average(accuracy, weights=rows)
    shape = (max(1, _DRAWS // len(rows)), len(rows))
    return np.random.default_rng(0).binomial(rows, pooled, shape) / rows


def _draw_spread(axes: Axes, accuracy: np.ndarray, chance: np.ndarray) -> None:
    low, high = np.quantile(chance, [0.001, 0.999])
    low, high = min(low, accuracy.min()), max(high, accuracy.max())
    width = 0.05 if high - low > 0.3 else 0.01
    # Bins are centred on round scores such as 80%, which small test sets often hit exactly.
    edges = (np.arange(round(low / width) - 1, round(high / width) + 3) - 0.5) * width
    measured = np.histogram(accuracy, edges)[0]
    expected = np.histogram(chance, edges)[0] / len(chance)

    axes.bar(edges[:-1] + width / 2, measured, 0.88 * width, color=BLUE, label="measured")
    axes.stairs(expected, edges, color=ORANGE, linewidth=1.5, label="by chance alone", zorder=2)
    axes.set_xlim(max(edges[0], -width), min(edges[-1], 1 + width))
    axes.locator_params("x", nbins=6, steps=[1, 2, 5, 10])
    axes.xaxis.set_major_formatter(lambda x, _: f"{100 * x:g}%" if x < 1.001 else "")
    axes.set(xlabel="test accuracy", ylabel="clients")
    charts.count_axis(axes)
    charts.legend(axes)
