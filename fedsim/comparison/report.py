"""What is written about a comparison: its tables as CSV and LaTeX, its figures, and a report."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from fedsim.comparison import summary
from fedsim.comparison.arms import covers, spelt
from fedsim.comparison.charts import (
    arm_label,
    by_arm_chart,
    by_class_section,
    curves_chart,
    differ_in,
    trade_off_chart,
)
from fedsim.comparison.latex import tabular
from fedsim.comparison.plan import PlannedArm
from fedsim.comparison.results import Results, complete, cost_column, has_ended, worst_column
from fedsim.csv_text import as_text, csv_bytes
from fedsim.files import write_atomically
from fedsim.results.report.clients import MOST_LISTED
from fedsim.results.report.curves import more_rounds
from fedsim.results.report.numbers import count, duration, epsilon, number
from fedsim.results.report.page import Fact, Section, Status, Table, write_page
from fedsim.results.report.privacy import DIAGNOSTIC, Measure, guarantee_table, measures

_COSTS = {
    "bytes": ("bytes", "Means over seeds. Bytes count what was sent so far, both ways."),
    "simulated_seconds": ("simulated time", "Means over seeds, by the simulated clock."),
}


def write_outputs(comparison: Results) -> Path:
    """Replace any earlier ones, and return the report's path."""
    folder = comparison.path
    _write_csv(folder / "comparison.csv", comparison.table)
    if any(arm.budget for arm in comparison.plan.arms):
        _write_csv(folder / "tuning.csv", comparison.tuning)
    tex = tabular(summary.results_table(comparison), summary.notes(comparison))
    write_atomically(folder / "comparison.tex", tex)

    sections = body(comparison)
    (folder / "figures").mkdir(exist_ok=True)
    for chart in (chart for section in sections for chart in section.charts):
        chart.save(folder / "figures")
    path, title = folder / "report.html", folder.resolve().name
    write_page(path, title, status(comparison), headline(comparison), sections)
    return path


def _write_csv(path: Path, table: pd.DataFrame) -> None:
    rows = (map(_cell, row) for row in table.itertuples(index=False))
    write_atomically(path, csv_bytes([table.columns, *rows]))


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return as_text(value)
    return None if pd.isna(value) else value


def status(comparison: Results) -> Status:
    runs = comparison.all_runs()
    ended = sum(map(has_ended, runs))
    if left := comparison.unended:
        return Status(
            "unfinished", f"{ended} of {ended + left} runs have ended. Continue with --resume."
        )
    if diverged := sum(not run.is_complete for run in runs):
        return Status("diverged", f"in {diverged} of {ended} runs.")
    if untuned := [arm.name for arm in comparison.plan.arms if not arm.is_ready]:
        return Status("diverged", f"in every trial of {'; '.join(untuned)}.")
    failed = comparison.table["failed"].sum()
    return Status("finished", f"with {count(failed, 'client failure')}." if failed else "")


def headline(comparison: Results) -> list[Fact]:
    plan, runs = comparison.plan, comparison.all_runs()
    seconds = sum(run.summary.get("seconds") or 0 for run in runs)
    facts = [
        Fact("Arms", count(len(plan.arms))),
        Fact("Seeds", count(len(plan.seeds)), f"from {plan.seeds[0]}"),
        Fact("Training time", duration(seconds), f"in {count(len(runs), 'run')}"),
    ]
    if levels := list(comparison.table["level"].dropna().unique()):
        deltas = ", ".join(map(number, comparison.table["delta"].dropna().unique()))
        facts.append(Fact("Privacy level", ", ".join(levels), deltas and f"at δ = {deltas}"))
    return facts


def body(comparison: Results) -> list[Section]:
    sections = [
        _results(comparison),
        _tuning(comparison),
        _clients(comparison),
        by_class_section(comparison),
        _privacy(comparison),
        _settings(comparison),
    ]
    return [section for section in sections if section]


def _results(comparison: Results) -> Section:
    metric, privacy_notes = comparison.metric, summary.privacy_notes(comparison)
    test = f"test {metric.label}"
    final = trade_off_chart(comparison) or by_arm_chart(
        f"{metric.title} by arm", comparison, metric.column, test, "After the last round."
    )
    learning = Measure(
        metric.column,
        f"{metric.title} over rounds",
        test,
        f"Means over seeds. {more_rounds(metric)}",
        percent=metric.is_share,
    )
    cost = by_arm_chart(
        summary.cost_title(metric),
        comparison,
        cost_column(metric),
        f"{test} added" if metric.is_error else f"{'points of ' * metric.is_share}{test} lost",
        f"Against {summary.reference_name(comparison)}, seed by seed. An interval that crosses "
        "zero does not show a difference.",
    )
    worst = by_arm_chart(
        "Worst tenth of clients",
        comparison,
        worst_column(comparison.plan, metric),
        f"{metric.label} of the worst tenth",
        f"The mean {metric.label} of the tenth of clients that fare worst in each run. Clients "
        f"with few test rows fall there by chance too. {DIAGNOSTIC if privacy_notes else ''}",
    )
    by_cost = [
        curves_chart(
            comparison,
            replace(learning, title=f"{metric.title} against {what}", caption=caption),
            column,
        )
        for column, (what, caption) in _COSTS.items()
        if differ_in(comparison, column)
    ]
    charts = [final, curves_chart(comparison, learning), *by_cost, cost, worst]
    return Section(
        "Results",
        summary.notes(comparison),
        lead=summary.results_table(comparison),
        charts=[chart for chart in charts if chart],
    )


def _tuning(comparison: Results) -> Section | None:
    metric = comparison.metric
    rows = [
        (
            arm.name,
            ", ".join(f"{key}={spelt(value)}" for key, value in trial.settings.items()),
            metric.show(trial.score),
            "chosen" if number == arm.winner else trial.status,
        )
        for arm in comparison.plan.arms
        for number, trial in enumerate(arm.trials)
    ]
    columns = ["Arm", "Settings", f"Validation {metric.label}", "Status"]
    table = Table("Trials", columns, rows, folded=len(rows) > MOST_LISTED)
    return Section("Tuning", lead=table) if rows else None


def _clients(comparison: Results) -> Section | None:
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
        (arm_label(str(client)), *map(metric.show, scores))
        for client, scores in pd.DataFrame(means).iterrows()
    ]
    table = Table(f"Test {metric.label} by client", ["Client", *means], rows)
    caveat = [DIAGNOSTIC] if comparison.table["level"].notna().any() else []
    return Section(
        "Clients", ["Means over seeds, on each client's test rows.", *caveat], lead=table
    )


def _privacy(comparison: Results) -> Section | None:
    charts = [curves_chart(comparison, measure) for measure in measures(*comparison.all_runs())]
    guarantees: list[Table] = []
    for name, runs in comparison.runs.items():
        if noised := [run for run in runs.values() if run.summary.get("epsilon") is not None]:
            weakest = max(noised, key=lambda run: run.summary["epsilon"])
            title = f"The guarantee of {name}"
            guarantees.append(guarantee_table(weakest, title, folded=bool(guarantees)))
    if not guarantees and not any(charts):
        return None
    note = "Epsilon is the largest of an arm's seeds. The other curves are means over seeds."
    return Section("Privacy", [note], charts=[c for c in charts if c], tables=guarantees)


def _as_run(arm: PlannedArm) -> dict[str, Any]:
    """With what tuning chose in the place of what the experiment had."""
    kept = {k: v for k, v in arm.settings.items() if not any(covers(key, k) for key in arm.space)}
    return kept | arm.tuned


def _settings(comparison: Results) -> Section:
    arms, metric = comparison.plan.arms, comparison.metric
    settings = {arm.name: _as_run(arm) for arm in arms}
    keys = dict.fromkeys(
        key for own in settings.values() for key, v in own.items() if v is not None
    )
    differing, shared = [], []
    for key in keys:
        arms_by_value: dict[str, list[str]] = {}
        for arm in arms:
            if (value := settings[arm.name].get(key)) is not None:
                arms_by_value.setdefault(spelt(value), []).append(arm.name)
        if [len(names) for names in arms_by_value.values()] == [len(arms)]:
            shared.append((key, *arms_by_value))
        else:
            differing += [(key, v, "; ".join(names)) for v, names in arms_by_value.items()]
    runs = [
        (
            str(run.path.relative_to(comparison.path)),
            epsilon(run.summary.get("epsilon")),
            metric.show(run.summary.get(metric.column) if run.is_complete else None),
            count(run.summary.get("rounds")),
            run.summary.get("message") or run.summary["status"],
        )
        for run in comparison.all_runs()
    ]
    tables = [
        Table("Settings that differ", ["Key", "Value", "Arms"], differing, is_prose=True),
        Table("Settings that all arms share", ["Key", "Value"], shared, True, is_prose=True),
        Table("Runs", ["Folder", "Epsilon spent", metric.title, "Rounds", "Status"], runs, True),
    ]
    return Section("Settings and runs", tables=tables)
