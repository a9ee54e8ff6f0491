"""The main metric against epsilon, with the arms that have no epsilon set apart at the right."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedsim.comparison.arms import ALONE, CLIPPING, PLAIN, POOLED, Arm
from fedsim.comparison.report import style
from fedsim.comparison.results import FullComparison
from fedsim.results.metrics import Metric
from fedsim.results.report import charts
from fedsim.results.report.charts import BLUE, GREY, Chart
from fedsim.results.report.numbers import epsilon

_NOISELESS = (CLIPPING, PLAIN, POOLED, ALONE)
_NARROWEST = 0.5  # decades of epsilon
_CLOSEST_TICKS = 0.14
_DODGE = 0.02  # between variants, so that their intervals do not hide each other


def trade_off_chart(comparison: FullComparison) -> Chart | None:
    arms, metric = comparison.plan.arms, comparison.metric
    points = comparison.table.assign(
        treatment=[arm.treatment for arm in arms],
        series=[style.label(Arm("", arm.variant).name or PLAIN) for arm in arms],
    ).dropna(subset=metric.column)
    if not arms[0].treatment or not (points["epsilon"] > 0).any():
        return None
    # Places on an axis where the epsilons span 0 to 1.
    present = [name for name in _NOISELESS if any(arm.treatment == name for arm in arms)]
    step = 0.3 if len(present) <= 2 else 0.4
    noiseless = {name: 1.2 + step * (place + 0.5) for place, name in enumerate(present)}
    frame, columns = style.under_legend(style.frame_for(comparison.runs), points["series"].unique())
    return Chart(
        f"{metric.title} against epsilon",
        partial(_draw, points=points, columns=columns, metric=metric, noiseless=noiseless),
        "Each arm stands at the epsilon that it spent. Other settings being equal, the step from "
        "plain to clipping is the cost of clipping and sampling, and the rest is that of noise.",
        frame,
    )


def _draw(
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
        colour = style.colour(position + 2) if len(names) > 1 else BLUE
        is_noised = series["epsilon"].notna()
        # Only arms without an epsilon may be moved aside: the others' place is their result.
        x = series["x"] + ~is_noised * _DODGE * (position - (len(names) - 1) / 2)
        y, reach = series[metric.column], series[f"{metric.column}_high"] - series[metric.column]
        axes.errorbar(x, y, reach, fmt="o", color=colour, ms=4, lw=1.1, capsize=2.5, label=name)
        axes.plot(x[is_noised], y[is_noised], color=colour, ls=style.dashes(position))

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
