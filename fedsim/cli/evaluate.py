"""`fedsim evaluate`."""

import json
from typing import Annotated, Any

import typer

from fedsim.cli.common import AsJson, say, stopping_on_ctrl_c
from fedsim.cli.predict import Client, Folder, RunCode, Threshold
from fedsim.errors import counted
from fedsim.terminal import showing_notices

Data = Annotated[
    str | None,
    typer.Argument(metavar="[DATA]", help="Rows with labels. By default, the run's own test set."),
]

_SHARES = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}
_MOST_LISTED = 30


def evaluate(
    folder: Folder,
    data: Data = None,
    threshold: Threshold = None,
    client: Client = None,
    run_code: RunCode = False,
    as_json: AsJson = False,
) -> None:
    """Score a run's model on new rows, or on the run's own test set.

    RUN is a run folder. DATA holds the new rows, with their labels.
    """
    from fedsim.results.metrics import METRICS
    from fedsim.results.run import load_run
    from fedsim.simulation import scoring

    with showing_notices(), stopping_on_ctrl_c():
        found = scoring.evaluate(load_run(folder), data, client, threshold, run_code)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    whose = "" if client is not None else ", each by its client's personal model"
    place = data or "the run's test set"
    say(f"Scored {counted(found['rows'], 'row')} of {place}{whose * found['is_personal']}.")
    values = {m: value for m in METRICS if (value := found["metrics"].get(m.name)) is not None}
    scores = ", ".join(f"{m.label} {m.show(value, decimals=2)}" for m, value in values.items())
    say(f"{scores[:1].upper()}{scores[1:]}.\n")
    if len(labels := found.get("labels", {})) == 1:
        ((name, outcome),) = labels.items()
        _say_outcome(name, outcome, found["threshold"])
    elif labels:
        _say_labels(labels, found["threshold"])
    elif classes := found["class_accuracy"]:
        shares = [[name, "n/a" if v is None else f"{v:.1%}"] for name, v in classes.items()]
        _say_table(["Class", "Accuracy"], shares)
    say(found["privacy"])


def _say_outcome(name: str, facts: dict[str, Any], threshold: float) -> None:
    say(f"{facts['positives']:,} of the rows are {name!r}, which counts as positive.")
    say(
        f"A probability above {threshold:g} gives {facts['true_positives']:,} true and "
        f"{facts['false_positives']:,} false positives, and {facts['true_negatives']:,} true and "
        f"{facts['false_negatives']:,} false negatives.\n"
    )
    rows = [["AUC", *_estimate(facts["auc"], ".3f")]]
    rows += [[title, *_estimate(facts[key], ".1%")] for key, title in _SHARES.items()]
    _say_table(["", "Value", "95% interval"], rows)
    slope, intercept = (
        _shown(facts[f"calibration_{key}"], ".2f") for key in ("slope", "intercept")
    )
    say(
        f"Brier score {facts['brier']:.4f}, calibration slope {slope} (ideally 1) and intercept "
        f"{intercept} (ideally 0).\n"
    )
    groups = [
        [str(at), f"{group['rows']:,}", f"{group['predicted']:.1%}", f"{group['observed']:.1%}"]
        for at, group in enumerate(facts["calibration"], 1)
    ]
    _say_table(["Risk group", "Rows", "Predicted", "Observed"], groups)


def _say_labels(labels: dict[str, dict[str, Any]], threshold: float) -> None:
    say(f"A label is predicted if its probability is above {threshold:g}.\n")
    rows = [
        [
            *(name, f"{facts['positives']:,}", _estimate(facts["auc"], ".3f")[0]),
            *(_estimate(facts[key], ".1%")[0] for key in _SHARES),
            f"{facts['brier']:.4f}",
        ]
        for name, facts in labels.items()
    ]
    _say_table(["Label", "Positives", "AUC", *_SHARES.values(), "Brier score"], rows)


def _estimate(found: dict[str, Any] | None, form: str) -> list[str]:
    if not found or found["low"] is None:
        return [_shown(found and found["value"], form), "n/a"]
    return [f"{found['value']:{form}}", f"{found['low']:{form}} to {found['high']:{form}}"]


def _shown(value: Any, form: str) -> str:
    return "n/a" if value is None else format(value, form)


def _say_table(header: list[str], rows: list[list[str]]) -> None:
    shown = [header, *rows[:_MOST_LISTED]]
    first, *widths = (max(map(len, column)) for column in zip(*shown, strict=True))
    for name, *cells in shown:
        say("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]))
    more = len(rows) - _MOST_LISTED
    say(f"--json lists the other {more:,}.\n" if more > 0 else "")
