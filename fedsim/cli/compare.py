"""`fedsim compare`."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from fedsim.cli.common import Assignments, ExperimentFile, Out, Resume, say, working_on
from fedsim.errors import InputError

Epsilons = Annotated[
    list[str] | None,
    typer.Option(metavar="1,3,8", help="The budgets. By default, the file's own privacy setting."),
]
Vary = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=A,B", help="Values to try for a dotted key. May be repeated."),
]
Baselines = Annotated[
    list[str] | None,
    typer.Option(metavar="pooled,alone", help="Also train on all rows at once, or at each client."),
]
Seeds = Annotated[int, typer.Option(metavar="N", help="How many times each arm runs.")]


def compare(
    file: ExperimentFile,
    epsilon: Epsilons = None,
    vary: Vary = None,
    baselines: Baselines = None,
    seeds: Seeds = 3,
    assignments: Assignments = None,
    out: Out = None,
    resume: Resume = False,
) -> None:
    """Run an experiment without privacy, with clipping alone and at each epsilon; or vary a key."""
    from fedsim.comparison import api, summary
    from fedsim.comparison.arms import placeholder_budget
    from fedsim.comparison.plan import output_folder
    from fedsim.comparison.results import load_comparison
    from fedsim.experiment.loader import parse_assignments

    epsilons = _values("--epsilon", ",".join(epsilon)) if epsilon else None
    beside = _values("--baselines", ",".join(baselines)) if baselines else None
    variations, assignments = _variations(vary or []), assignments or []
    budget = placeholder_budget(file, parse_assignments(assignments), epsilons)
    with working_on(file, [*assignments, *(f"{k}={v}" for k, v in budget.items())]) as experiment:
        folder = output_folder(out, file.stem, resume)
        api.compare(
            experiment,
            epsilons=epsilons,
            vary=variations,
            baselines=beside,
            seeds=seeds,
            out=folder,
            resume=resume,
        )
        comparison = load_comparison(folder)

    table = summary.results_table(comparison)
    say(_aligned([table.columns, *table.rows]) + "\n")
    for note in (*summary.reading_notes(comparison), *summary.privacy_notes(comparison)):
        say(note)
    say(f"Report: {folder / 'report.html'}")
    # That an arm diverges is a finding, so long as some other arm has a result.
    states = {run.summary["status"] for run in comparison.all_runs()}
    if "failed" in states or not comparison.table["seeds"].any():
        raise typer.Exit(1)


def _variations(options: list[str]) -> dict[str, list[Any]]:
    variations = {}
    for option in options:
        key, equals, text = (part.strip() for part in option.partition("="))
        if not (key and equals):
            raise InputError(f"--vary {option}: write KEY=A,B, as in --vary data.alpha=0.1,1.")
        if key in variations:
            raise InputError(f"--vary {key} is given twice. List all its values once.")
        variations[key] = _values(f"--vary {key}", text)
    return variations


def _values(option: str, text: str) -> list[Any]:
    """TOML values or bare words, between commas. A list, table or string may hold commas too."""
    from fedsim.experiment.loader import parse_value

    values, pending = [], []
    for piece in text.split(","):
        pending.append(piece)
        if not (candidate := ",".join(pending).strip()):
            raise InputError(f"{option}: a value is missing in {text!r}.")
        try:
            values.append(parse_value(candidate))
        except InputError:
            continue  # it has opened a bracket or a quote, and not yet closed it
        pending = []
    if pending:
        raise InputError(f"{option}: {candidate} is not a valid TOML value. Are its quotes there?")
    return values


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    """The first column flush left, and the others flush right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "   ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in rows
    )
