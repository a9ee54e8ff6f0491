"""A comparison's results and caveats in words, the same in the terminal and in the report."""

import math
from collections.abc import Callable

import pandas as pd

from fedsim.comparison.arms import ALONE, PLAIN, POOLED
from fedsim.comparison.results import CONFIDENCE, FullComparison, cost_column
from fedsim.results.metrics import MISSING, Metric
from fedsim.results.report.numbers import count, epsilon
from fedsim.results.report.page import Table

_BASELINES = {
    POOLED: "Pooled trains one model on all clients' rows, with no privacy.",
    ALONE: "Alone trains a model at each client, and scores it on that client's test rows.",
}


def results_table(comparison: FullComparison) -> Table:
    rows = [row for _, row in comparison.table.iterrows()]
    metric = comparison.metric
    unit, show = ", %" * metric.is_share, _number_format(metric, comparison.table[metric.column])
    cost = "Points lost" if metric.is_share else cost_title(metric)
    columns = {
        "Arm": [row["arm"] for row in rows],
        "Epsilon spent": [_spent(row) for row in rows],
        metric.title + unit: [_estimate(row, metric.column, show) for row in rows],
        cost: [_cost(row, cost_column(metric), show) for row in rows],
        "Worst tenth" + unit: [_estimate(row, "worst_tenth", show) for row in rows],
        "Status": [row["status"] for row in rows],
    }
    if comparison.table["level"].isna().all():
        del columns["Epsilon spent"]
    if set(columns["Status"]) == {"finished"}:
        del columns["Status"]
    return Table.of_columns("Arms", columns)


def cost_title(metric: Metric) -> str:
    return f"{metric.title} {'added' if metric.is_error else 'lost'}"


def reference_name(comparison: FullComparison) -> str:
    first = comparison.plan.arms[0]
    return "the plain arm" if first.treatment == PLAIN else first.name


def reading_notes(comparison: FullComparison) -> list[str]:
    """What the numbers are, and where they are weaker than they look."""
    seeds, metric = len(comparison.plan.seeds), comparison.metric
    cost = f"{metric.title} is added" if metric.is_error else f"Points of {metric.label} are lost"
    treatments = {arm.treatment for arm in comparison.plan.arms}
    notes = [
        f"Means over {count(seeds, 'seed')}, ± the {CONFIDENCE:.0%} t interval."
        if seeds > 1
        else "One seed gives no interval: a difference may be luck.",
        f"{cost} against {reference_name(comparison)}, seed by seed.",
        *(note for baseline, note in _BASELINES.items() if baseline in treatments),
    ]
    if (comparison.table["seeds"] < seeds).any():
        notes.append("Runs that diverged or did not end are left out, which can flatter an arm.")
    unpaired: dict[str, list[str]] = {}
    for arm in comparison.plan.arms:
        if arm.unshared:
            unpaired.setdefault(" and ".join(arm.unshared), []).append(arm.name)
    return notes + [
        f"Unpaired, for a difference in {what}: {'; '.join(names)}."
        for what, names in unpaired.items()
    ]


def privacy_notes(comparison: FullComparison) -> list[str]:
    """What may be claimed of the comparison as a whole."""
    private = [arm.settings for arm in comparison.plan.arms if "privacy.level" in arm.settings]
    if not private:
        return []
    notes = []
    if not all(settings["privacy.secure"] for settings in private):
        notes.append(
            "The noise is seeded: this comparison measures the cost of privacy, and is not itself "
            "a private release."
        )
    if any(settings["privacy.secure"] for settings in private):
        notes.append(
            "With secure noise, each epsilon holds for one run alone. The spends of all arms and "
            "seeds that you release add up, and a plain or clipping arm has no guarantee at all."
        )
    if len({settings["privacy.level"] for settings in private}) > 1:
        notes.append("The arms' levels protect different things, so their epsilons do not compare.")
    return [
        *notes,
        "Epsilon does not cover scores of single clients, or on rows held out from them.",
    ]


def _spent(row: pd.Series) -> str:
    is_noiseless = pd.isna(row["level"]) or row["noise_multiplier"] == 0
    return "no privacy" if is_noiseless else epsilon(row["epsilon"])


def _number_format(metric: Metric, scores: pd.Series) -> Callable[[float], str]:
    """One for the whole table, so that its decimal points line up."""
    if metric.is_share:
        return lambda share: f"{100 * share:z.1f}"
    best = scores[scores > 0].min()
    decimals = max(0, 3 - math.floor(math.log10(best))) if best > 0 else 0
    return lambda value: f"{value:z,.{decimals}f}" if abs(value) < 1e12 else f"{value:.3g}"


def _cost(row: pd.Series, column: str, show: Callable[[float], str]) -> str:
    if pd.isna(row["reference"]):
        return "reference"
    return _estimate(row, column, show) + ("" if row["paired"] else " (unpaired)")


def _estimate(row: pd.Series, column: str, show: Callable[[float], str]) -> str:
    mean, reach = row[column], row[f"{column}_high"] - row[column]
    if math.isnan(mean):
        return MISSING
    return show(mean) if math.isnan(reach) else f"{show(mean)} ± {show(reach)}"
