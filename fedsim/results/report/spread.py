"""The spread of accuracy over clients, beside the spread that chance alone would give."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedsim.results.report import charts
from fedsim.results.report.charts import BLUE, ORANGE, Chart
from fedsim.results.report.numbers import count, percent
from fedsim.results.report.page import Section, Table

FEW_ROWS = 30
_DRAWS = 200_000  # enough for an outline that is steady to a pixel or so
_QUANTILES = {
    "Lowest": 0.0,
    "10th percentile": 0.1,
    "Median": 0.5,
    "90th percentile": 0.9,
    "Highest": 1.0,
}


def spread_section(clients: pd.DataFrame) -> Section:
    title = "Accuracy over clients"
    scored = clients[clients["test_accuracy"].between(0, 1) & (clients["test_examples"] > 0)]
    if scored.empty:
        return Section(title, ["No client has a test accuracy."])
    accuracy = scored["test_accuracy"].to_numpy()
    rows = scored["test_examples"].to_numpy(dtype=int)
    chance = _by_chance(accuracy, rows)

    notes = []
    if unscored := len(clients) - len(scored):
        notes.append(f"Left out for having no test accuracy: {count(unscored, 'client')}.")
    if few := int((rows < FEW_ROWS).sum()):
        notes.append(
            f"Scored on fewer than {FEW_ROWS} test rows: {few:,} of {count(len(rows), 'client')} "
            f"(the median client has {count(np.median(rows), 'row')}). So few rows give a rough "
            "score, and only spread beyond chance shows that the model serves clients unequally."
        )
    chart = Chart(
        "Clients by test accuracy",
        partial(_draw_spread, accuracy=accuracy, chance=chance),
        "Bars count clients by the final model's accuracy on their test rows, and the outline is "
        "what chance alone would give if the model were equally good for all of them.",
    )
    quantiles = [
        (name, percent(np.quantile(accuracy, share)), percent(np.quantile(chance, share, 1).mean()))
        for name, share in _QUANTILES.items()
    ]
    table = Table(count(len(scored), "scored client"), ["", "Measured", "By chance"], quantiles)
    return Section(title, notes, charts=[chart], tables=[table])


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
