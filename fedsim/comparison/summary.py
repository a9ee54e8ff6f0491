"""A comparison's results and caveats in words, the same in the terminal and in the report."""

import math
from collections.abc import Callable
from typing import Any

import pandas as pd

from fedsim.comparison.arms import ALONE, PLAIN, POOLED, short_keys, spelt
from fedsim.comparison.plan import Plan
from fedsim.comparison.results import CONFIDENCE, Results, cost_column, worst_column
from fedsim.comparison.search import edge
from fedsim.results.metrics import MISSING, Metric
from fedsim.results.report.numbers import byte_unit, count, epsilon
from fedsim.results.report.page import Table

_BASELINES = {
    POOLED: "Pooled trains one model on all clients' rows, with no privacy.",
    ALONE: "Alone trains a model at each client, and scores it on that client's test rows.",
}


def results_table(comparison: Results) -> Table:
    rows = [row for _, row in comparison.table.iterrows()]
    metric = comparison.metric
    unit, show = ", %" * metric.is_share, _number_format(metric, comparison.table[metric.column])
    cost = "Points lost" if metric.is_share else cost_title(metric)
    columns = {
        "Arm": [row["arm"] for row in rows],
        **_tuned_columns(comparison.plan),
        "Epsilon spent": [_spent(row) for row in rows],
        **_protected_column(comparison.plan, rows),
        metric.title + unit: [_estimate(row, metric.column, show) for row in rows],
        cost: [_cost(row, cost_column(metric), show) for row in rows],
        "Worst tenth" + unit: [
            _estimate(row, worst_column(comparison.plan, metric), show) for row in rows
        ],
        **_target_columns(comparison, rows),
        "Status": [_status(row) for row in rows],
    }
    if comparison.table["level"].isna().all():
        del columns["Epsilon spent"]
    if set(columns["Status"]) == {"finished"}:
        del columns["Status"]
    return Table.of_columns("Arms", columns)


def _protected_column(plan: Plan, rows: list[pd.Series]) -> dict[str, list[str]]:
    """Only where the arms differ in it, since their epsilons would look alike."""
    cells = [
        MISSING if _is_noiseless(row) else _protected(arm.settings)
        for arm, row in zip(plan.arms, rows, strict=True)
    ]
    return {"Protects": cells} if len(set(cells) - {MISSING}) > 1 else {}


def _protected(settings: dict[str, Any]) -> str:
    level, noise = settings["privacy.level"], settings.get("privacy.noise")
    if level == "local":
        return "a client, replaced"
    if level == "client":
        limits = (settings.get(f"privacy.{k}") for k in ("min_separation", "max_participations"))
        return "a client, zeroed" if noise == "correlated" or any(limits) else "a client"
    if settings.get("data.person_column") is not None:
        return "a person"
    return "a row, in the sum" if noise == "shared" else "a row"


def _tuned_columns(plan: Plan) -> dict[str, list[str]]:
    keys = short_keys(key for arm in plan.arms for key in arm.space)
    return {
        f"Tuned {short}": [
            spelt(arm.tuned[key]) if key in arm.tuned else MISSING for arm in plan.arms
        ]
        for key, short in keys.items()
    }


def _target_columns(comparison: Results, rows: list[pd.Series]) -> dict[str, list[str]]:
    if comparison.plan.target is None:
        return {}

    def cells(column: str, unit: float, decimals: int) -> list[str]:
        return [
            _missed(row) or _estimate(row, column, lambda v: f"{v / unit:,.{decimals}f}")
            for row in rows
        ]

    target = _target(comparison)
    columns = {f"Rounds to {target}": cells("rounds_to_target", 1, 1)}
    if (least := comparison.table["bytes_to_target"].replace(0, math.nan).min()) > 0:
        unit, name = byte_unit(least)
        columns[f"{name} to {target}"] = cells("bytes_to_target", unit, int(least < 100 * unit))
    return columns


def _target(comparison: Results) -> str:
    target = comparison.plan.target or 0
    metric = comparison.plan.plain_metric
    value = f"{100 * target:g}%" if metric.is_share else f"{target:g}"
    return value if metric == comparison.metric else f"{value} {metric.label}"


def _missed(row: pd.Series) -> str:
    reached, seeds = row["seeds_at_target"], row["seeds"]
    return "" if reached == seeds else f"{reached} of {seeds} seeds" if reached else "not reached"


def _status(row: pd.Series) -> str:
    return row["status"] + f"; {count(row['failed'], 'client failure')}" * bool(row["failed"])


def cost_title(metric: Metric) -> str:
    return f"{metric.title} {'added' if metric.is_error else 'lost'}"


def reference_name(comparison: Results) -> str:
    plan = comparison.plan
    first, references = plan.arms[0], {arm.reference for arm in plan.arms}
    if (plan.reference or first.treatment) == PLAIN:
        return "the plain arm"
    return references.pop() if len(references) == 1 else f"the matching {plan.reference} arm"


def notes(comparison: Results) -> list[str]:
    return [*reading_notes(comparison), *tuning_notes(comparison), *privacy_notes(comparison)]


def reading_notes(comparison: Results) -> list[str]:
    """What the numbers are, and where they are weaker than they look."""
    seeds, metric = len(comparison.plan.seeds), comparison.metric
    cost = f"{metric.title} is {'added' if metric.is_error else 'lost'}"
    cost = f"Points of {metric.label} are lost" if metric.is_share else cost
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
    personal = [
        arm.name
        for arm in comparison.plan.arms
        if arm.treatment != ALONE
        and any(run.summary.get("is_personal") for run in comparison.runs[arm.name].values())
    ]
    if personal:
        notes.append(f"Scored with each client's own model: {'; '.join(personal)}.")
    if comparison.table["failed"].any():
        notes.append(
            "A client failure is one client's turn in one round, counted over all seeds. The round "
            "went on without its update."
        )
    if comparison.plan.target is not None:
        notes.append(
            f"A run reaches {_target(comparison)} in the first scored round whose test "
            f"{comparison.plan.plain_metric.label} is as good. Bytes count both ways."
        )
    unpaired: dict[str, list[str]] = {}
    for arm in comparison.plan.arms:
        if arm.unshared:
            unpaired.setdefault(" and ".join(arm.unshared), []).append(arm.name)
    return notes + [
        f"Unpaired, for a difference in {what}: {'; '.join(names)}."
        for what, names in unpaired.items()
    ]


def tuning_notes(comparison: Results) -> list[str]:
    plan = comparison.plan
    if not (tuned := [arm for arm in plan.arms if arm.budget]):
        return []
    least, most = (extreme(arm.budget for arm in plan.arms) for extreme in (min, max))
    trials = count(most, "trial") if least == most else f"{least} to {most} trials, by its keys"
    notes = [
        f"Each arm was tuned on validation {comparison.metric.label} with {trials}, and then ran "
        "on fresh seeds."
    ]
    if len(plan.seeds) > 1 and any(arm.settings.get("data.seed") is not None for arm in tuned):
        notes.append(
            "All seeds share one split, so that none is tested on rows that were tuned on. The "
            "intervals leave out the luck of that split."
        )
    if failed := sum(trial.status == "failed" for arm in tuned for trial in arm.trials):
        notes.append(f"{count(failed, 'trial')} failed: see tuning.csv.")
    return notes + edge_warnings(plan)


def edge_warnings(plan: Plan) -> list[str]:
    at_edge: dict[tuple[str, str], list[str]] = {}
    for arm in plan.arms:
        for key, value in arm.tuned.items():
            if end := edge(arm.space[key], value):
                at_edge.setdefault((key, end), []).append(arm.name)
    return [
        f"The best {key} is at the {end} edge of its range for {'; '.join(names)}. "
        f"A {end}er one may do better."
        for (key, end), names in at_edge.items()
    ]


def privacy_notes(comparison: Results) -> list[str]:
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
    at_sample_level = (each for each in private if each["privacy.level"] == "sample")
    if len({each.get("data.person_column") for each in at_sample_level}) > 1:
        notes.append(
            "The arms differ in data.person_column, so their epsilons protect different things, "
            "and do not compare."
        )
    protected = set(map(_protected, private))
    if protected >= {"a client", "a client, zeroed"}:
        notes.append(
            "With Poisson cohorts, epsilon is for adding or removing a client, and needs the "
            "cohorts to be secret. With turns kept apart, it is for replacing a client's updates "
            "by zeros, and needs no secret cohorts."
        )
    if "a row, in the sum" in protected:
        notes.append(
            "Under shared noise, epsilon holds against those who see only the sum. Against sites "
            "that collude it is larger: see the arm's guarantee in the report."
        )
    if over := [
        arm.name
        for arm, spent in zip(comparison.plan.arms, comparison.table["epsilon"], strict=True)
        if spent > (arm.settings.get("privacy.epsilon") or math.inf)
        and _protected(arm.settings) == "a person"
    ]:
        notes.append(
            "Some persons are at several clients, whose spends add up to more than "
            f"privacy.epsilon: {'; '.join(over)}."
        )
    if any(arm.budget and "privacy.level" in arm.settings for arm in comparison.plan.arms):
        notes.append(
            "The printed epsilon does not cover the tuning: every trial trained on the same "
            "private rows, and was scored without noise."
        )
    return [
        *notes,
        "Epsilon does not cover scores of single clients, or on rows held out from them.",
    ]


def _is_noiseless(row: pd.Series) -> bool:
    return pd.isna(row["level"]) or row["noise_multiplier"] == 0


def _spent(row: pd.Series) -> str:
    return "no privacy" if _is_noiseless(row) else epsilon(row["epsilon"])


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
