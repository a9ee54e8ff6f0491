"""Each layer's weights, biases and pseudo-gradient over the rounds, and its count of zeros."""

import re

import numpy as np
import pandas as pd

from fedsim.results.report import charts
from fedsim.results.report.bands import Panel, panel
from fedsim.results.report.charts import BLUE, GREY, ORANGE, Chart
from fedsim.results.report.curves import Line, line_chart
from fedsim.results.report.numbers import count, number
from fedsim.results.report.page import Grid, Section, Table

MOST_LAYERS = 8
MOST_ROUNDS = 200
ALL_LAYERS = "*"

_TENSORS = {
    "W/data": "Weights",
    "W/grad": "Weight pseudo-gradient",
    "b/data": "Biases",
    "b/grad": "Bias pseudo-gradient",
}
_ZEROS = {"W/sparsity/zeros": "Zero weights", "Wb/sparsity/zeros": "Zero weights and biases"}
_MEDIAN_KEY = re.compile(r"model/(.+)/[Wb]/data/percentile/3", re.DOTALL)


def layers_section(statistics: pd.DataFrame) -> Section:
    title = "Inside the model"
    layers = _layers(statistics)
    if not layers:
        return Section(title, ["No statistics were recorded."])
    named = [layer for layer in layers if layer != ALL_LAYERS]
    trained = [layer for layer in named if _has_gradient(statistics, layer)]
    choice = trained if trained and len(named) > MOST_LAYERS else named
    charted = [choice[index] for index in charts.spread_evenly(len(choice), MOST_LAYERS)]
    pooled = [ALL_LAYERS] if len(named) != 1 else []  # one layer is its own total
    thinned = statistics.iloc[charts.spread_evenly(len(statistics), MOST_ROUNDS)]
    sparsity = _sparsity_chart(statistics)

    notes = []
    if len(charted) < len(named):
        notes.append(
            f"The charts show {len(charted)} of {len(named):,} layers, at even steps among those "
            "that train. The table below them lists every layer."
        )
    if len(thinned) < len(statistics):
        notes.append(
            f"The bands show {len(thinned)} of {len(statistics):,} rounds, at even steps, so a "
            "brief spike can be missed. Every round is in statistics.csv."
        )
    notes += charts.undrawable_notes(thinned)
    return Section(
        title,
        notes,
        grid=_grid(thinned, pooled + charted),
        charts=[sparsity] if sparsity else [],
        tables=[_last_round(statistics.iloc[-1], pooled + named)],
    )


def _layers(statistics: pd.DataFrame) -> list[str]:
    """Those that have parameters, in the model's order."""
    matches = filter(None, map(_MEDIAN_KEY.fullmatch, statistics.columns))
    return list(dict.fromkeys(key[1] for key in matches if statistics[key[0]].notna().any()))


def _has_gradient(statistics: pd.DataFrame, layer: str) -> bool:
    medians = [f"model/{layer}/{kind}/grad/percentile/3" for kind in "Wb"]
    return bool(statistics.reindex(columns=medians).notna().any(axis=None))


def _name(layer: str) -> str:
    return "All layers" if layer == ALL_LAYERS else layer


def _grid(statistics: pd.DataFrame, layers: list[str]) -> Grid:
    cells = {tensor: [_panel(statistics, layer, tensor) for layer in layers] for tensor in _TENSORS}
    tensors = [tensor for tensor in _TENSORS if any(cells[tensor])]
    return Grid(
        [_TENSORS[tensor] for tensor in tensors],
        [
            (_name(layer), [cells[each][row] for each in tensors])
            for row, layer in enumerate(layers)
        ],
        "Over the rounds, the line is the median and the bands hold the middle 68%, 95% and 99.7% "
        "of the values; the pseudo-gradient is the round's starting model minus the clients' "
        "mean, so it narrows as training settles and flares if it diverges.",
    )


def _panel(statistics: pd.DataFrame, layer: str, tensor: str) -> Panel | None:
    keys = [f"model/{layer}/{tensor}/percentile/{index}" for index in range(7)]
    percentiles = charts.drawable(statistics.reindex(columns=keys)).T
    if np.isnan(percentiles).all():
        return None
    colour = ORANGE if tensor.endswith("grad") else BLUE
    title = f"{_name(layer)}: {_TENSORS[tensor].lower()}"
    return panel(title, statistics["round"].to_numpy(), percentiles, colour)


def _sparsity_chart(statistics: pd.DataFrame) -> Chart | None:
    """None for a model that never had a zero, as most do not: the table says as much."""
    lines = [
        Line(f"model/{ALL_LAYERS}/Wb/sparsity/zeros", "weights and biases", GREY),
        Line(f"model/{ALL_LAYERS}/W/sparsity/zeros", "weights", BLUE),
    ]
    if not (statistics.reindex(columns=[line.column for line in lines]) > 0).any(axis=None):
        return None
    caption = "How many of the model's parameters are exactly zero after each round."
    return line_chart("Sparsity", statistics, lines, caption)


def _last_round(last: pd.Series, layers: list[str]) -> Table:
    rows = [
        [
            _name(layer),
            *(number(last.get(f"model/{layer}/{tensor}/std")) for tensor in _TENSORS),
            *(count(last.get(f"model/{layer}/{key}")) for key in _ZEROS),
        ]
        for layer in layers
    ]
    title = f"Standard deviations and sparsity in round {count(last['round'])}"
    columns = ["Layer", *_TENSORS.values(), *_ZEROS.values()]
    return Table(title, columns, rows, folded=len(layers) > MOST_LAYERS + 1)
