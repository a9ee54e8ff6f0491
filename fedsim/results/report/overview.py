"""How a run ended, its headline numbers, and the settings that produced them."""

import json
from collections.abc import Iterator
from typing import Any

from fedsim.results.metrics import METRICS
from fedsim.results.report.numbers import count, duration, epsilon, number
from fedsim.results.report.page import Fact, Section, Status, Table
from fedsim.results.report.sites import sites_fact
from fedsim.results.run import Run

_EXPLANATIONS = {
    "running": "The run was still going when this page was written, or had been killed.",
    "interrupted": "The run was stopped early. Continue it with --resume.",
    "budget spent": "The run stopped early, as another round would have passed its epsilon.",
}
_BASELINES = {
    "pooled": "This is a baseline: one model trained on all rows, listed under the first client.",
    "alone": "This is a baseline: each client trained its own model, and is scored with it.",
}


def status(run: Run) -> Status:
    state = run.summary["status"]
    explanation = run.summary.get("message") or _EXPLANATIONS.get(state, "")
    return Status(state, " ".join(filter(None, [explanation, *_circumstances(run)])))


def _circumstances(run: Run) -> Iterator[str]:
    """What a reader must know before the scores."""
    settings, summary = run.settings, run.summary
    yield _BASELINES.get(settings.get("baseline", ""), "")
    if summary.get("is_personal") and not settings.get("baseline"):
        yield "Each client is scored with its own model. The statistics are the server's."
    if scored := summary.get("scored_clients"):
        yield f"Scores are from a sample of {count(scored)} clients."
    if kept := summary.get("kept_round"):
        yield f"The model of round {kept} was kept, as the best."
    faults = settings.get("faults", {})
    if share := faults.get("hostile"):
        attack = "flip their labels" if faults["attack"] == "flip" else "scale their updates"
        yield f"{share:.0%} of the clients {attack}."
    if chance := faults.get("dropout"):
        yield f"A picked client drops out {chance:.0%} of the time."


def headline(run: Run) -> list[Fact]:
    summary, planned = run.summary, run.settings.get("rounds")
    # The summary of a killed run can be older than its rows.
    done = len(run.rounds) if summary["status"] == "running" else summary.get("rounds")
    facts = [
        *_scores(run),
        Fact("Rounds", count(done), f"of {planned} planned" if planned else ""),
        sites_fact(run)
        if summary.get("deployed")
        else Fact("Clients", count(summary.get("clients")), _rows(summary, "train")),
        Fact("Parameters", count(summary.get("parameters")), _trainable(summary)),
        Fact("Time", duration(summary.get("seconds")), _where(summary)),
    ]
    if summary.get("epsilon") is not None:
        delta = f"at δ = {number(summary.get('delta'))}"
        delta += ", for a person" * ((summary.get("privacy") or {}).get("unit") == "person")
        facts.append(Fact("Privacy spent", f"ε = {epsilon(summary['epsilon'])}", delta))
    return facts


def setup_section(run: Run) -> Section:
    versions = [
        (name, str(version)) for name, version in (run.summary.get("versions") or {}).items()
    ]
    tables = [
        Table("Settings", ["Key", "Value"], list(dotted(run.settings))),
        Table("Versions", ["Package", "Version"], versions),
    ]
    return Section("Settings and versions", tables=tables)


def _scores(run: Run) -> list[Fact]:
    """The metrics on the most telling split that was scored."""
    for split, name in [("test", "Test"), ("validation", "Validation"), ("train", "Training")]:
        facts = []
        for metric in METRICS:
            key, label, show = f"{split}_{metric.name}", f"{name} {metric.label}", metric.show
            if run.summary.get(key) is not None:
                facts.append(Fact(label, show(run.summary[key]), _rows(run.summary, split)))
            elif key in run.rounds and run.rounds[key].notna().any():
                last = run.rounds.dropna(subset=key).iloc[-1]
                facts.append(Fact(label, show(last[key]), f"as of round {count(last['round'])}"))
        if facts:
            return facts
    return []


def _rows(summary: dict[str, Any], split: str) -> str:
    rows = summary.get(f"{split}_examples")
    if split == (summary.get("private_scores") or {}).get("split"):
        return "exact, and not covered"
    return count(rows, "training row" if split == "train" else f"{split} row") if rows else ""


def _trainable(summary: dict[str, Any]) -> str:
    trainable = summary.get("trainable_parameters")
    return "" if trainable in (None, summary.get("parameters")) else f"{count(trainable)} train"


def _where(summary: dict[str, Any]) -> str:
    if summary.get("deployed"):  # the engine and the device are only the server's
        return "across the sites"
    return " on ".join(str(summary[key]) for key in ("engine", "device") if summary.get(key))


def dotted(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each setting under the key that `--set` takes."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")
        elif isinstance(value, bool | list):
            yield prefix + key, json.dumps(value, ensure_ascii=False, default=str)
        else:
            yield prefix + key, str(value)
