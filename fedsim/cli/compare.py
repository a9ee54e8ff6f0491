"""`fedsim compare`."""

import re
from typing import Annotated, Any

import typer

from fedsim.cli.common import Assignments, ExperimentFile, Out, Resume, say, working_on
from fedsim.errors import InputError

Epsilons = Annotated[
    list[str] | None,
    typer.Option(metavar="1,3,8", help="Privacy budgets to compare. By default, the file's own."),
]
Vary = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=A,B", help="Values to compare for a setting. May be repeated."),
]
Baselines = Annotated[
    list[str] | None,
    typer.Option(
        metavar="pooled,alone",
        help="Add arms without federation: one model on all rows, or one at each client.",
    ),
]
Seeds = Annotated[int, typer.Option(metavar="N", help="How many seeds each arm runs with.")]
Tune = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=A,B|KEY=LOW..HIGH",
        help="Give each arm the value that does best on validation data. May be repeated.",
    ),
]
Trials = Annotated[
    int | None,
    typer.Option(metavar="N", help="Settings tried per arm. By default all, or 20 for a range."),
]
Reference = Annotated[
    str | None, typer.Option(metavar="ARM", help="The arm that the others are measured against.")
]
Target = Annotated[
    float | None,
    typer.Option(
        metavar="ACCURACY",
        help="Report the rounds and bytes needed to reach this test score, such as 0.8.",
    ),
]
Jobs = Annotated[int, typer.Option(metavar="N", help="How many runs train at once.")]
NoRunReports = Annotated[
    bool, typer.Option("--no-run-reports", help="Skip each run's own report, to save time.")
]


def compare(
    file: ExperimentFile,
    epsilon: Epsilons = None,
    vary: Vary = None,
    baselines: Baselines = None,
    seeds: Seeds = 3,
    tune: Tune = None,
    trials: Trials = None,
    reference: Reference = None,
    target: Target = None,
    jobs: Jobs = 1,
    no_run_reports: NoRunReports = False,
    assignments: Assignments = None,
    out: Out = None,
    resume: Resume = False,
) -> None:
    """Compare variants (arms) of an experiment, such as privacy budgets, over several seeds."""
    from fedsim.comparison import api
    from fedsim.comparison.arms import placeholder_budget
    from fedsim.comparison.plan import output_folder
    from fedsim.experiment.loader import parse_assignments

    epsilons = _values("--epsilon", ",".join(epsilon)) if epsilon else None
    beside = _values("--baselines", ",".join(baselines)) if baselines else None
    variations = {k: _values(f"--vary {k}", text) for k, text in _by_key("--vary", vary).items()}
    space = {
        key: text if re.fullmatch(r"[^,/]*\.\.[^,/]*", text) else _values(f"--tune {key}", text)
        for key, text in _by_key("--tune", tune).items()
    }
    assignments = assignments or []
    budget = placeholder_budget(file, parse_assignments(assignments), epsilons)
    with working_on(file, [*assignments, *(f"{k}={v}" for k, v in budget.items())]) as experiment:
        folder = output_folder(out, file.stem, resume)
        comparison = api.compare(
            experiment,
            epsilons=epsilons,
            vary=variations,
            baselines=beside,
            seeds=seeds,
            tune=space,
            trials=trials,
            reference=reference,
            target=target,
            jobs=jobs,
            run_reports=not no_run_reports,
            out=folder,
            resume=resume,
        )

    say(f"{comparison}\nReport: {folder / 'report.html'}")
    # That an arm diverges is a finding, so long as some other arm has a result.
    if comparison._results.unended or not comparison.table["seeds"].any():
        raise typer.Exit(1)


def _by_key(flag: str, options: list[str] | None) -> dict[str, str]:
    texts = {}
    for option in options or ():
        key, equals, text = (part.strip() for part in option.partition("="))
        if not (key and equals):
            raise InputError(f"{flag} {option}: write KEY=A,B, as in {flag} client.epochs=1,5.")
        if key in texts:
            raise InputError(f"{flag} {key} is given twice. List all its values once.")
        texts[key] = text
    return texts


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
