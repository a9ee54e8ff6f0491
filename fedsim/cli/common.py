"""What the commands share."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedsim.errors import InputError, counted, listed
from fedsim.terminal import console, printable

if TYPE_CHECKING:
    from fedsim.experiment import Experiment

ExperimentFile = Annotated[Path, typer.Argument(metavar="EXP.toml", help="The experiment file.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a setting, as in data.clients=20. May be repeated.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The output folder. By default, a new one under runs/."),
]
Resume = Annotated[
    bool, typer.Option("--resume", help="Continue the folder in --out, or the latest in runs/.")
]


@contextmanager
def working_on(file: Path, assignments: list[str] | None) -> Iterator["Experiment"]:
    """Load the experiment, and name its file in any later complaint about the input."""
    from fedsim.experiment import Experiment
    from fedsim.experiment.loader import parse_assignments

    experiment = Experiment.load(file, parse_assignments(assignments or ()))
    try:
        with stopping_on_ctrl_c():
            yield experiment
    except InputError as error:
        raise InputError(f"{file}: {error}") from error


@contextmanager
def stopping_on_ctrl_c() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        console.print(printable("\n".join(getattr(interrupt, "__notes__", ["Stopped."]))))
        raise typer.Exit(130) from None


def say(text: str) -> None:
    """Results go to standard output."""
    print(printable(text))


def say_guarantee(guarantee: dict[str, str]) -> None:
    for heading, sentence in guarantee.items():
        say(textwrap.fill(f"{heading}: {sentence}", width=100, subsequent_indent="    "))


def say_result(folder: Path) -> None:
    from fedsim.results import private_scores
    from fedsim.results.metrics import measured
    from fedsim.results.run import load_run

    summary = load_run(folder).summary
    rounds = counted(summary["rounds"], "round")
    verb = "Finished" if summary["status"] == "finished" else "Spent the privacy budget on"
    noun = "site" if summary.get("deployed") else "client"
    failed, clients = summary.get("failed_clients"), counted(summary["clients"], noun)
    but = f", but {failed:,} of {clients} failed at least once" if failed else ""
    say(f"{verb} {rounds} in {summary['seconds']:.1f} s{but}.")
    if idle := [site["name"] for site in summary.get("sites", ()) if not site["rounds"]]:
        say(f"The model has no update from {counted(len(idle), 'site')}: {listed(idle)}.")
    if summary["status"] == "budget spent":
        say("To go on, raise privacy.epsilon and add --resume.")
    released = summary.get("private_scores")
    for split in ("validation", "test"):
        if values := measured(summary, split):
            scores = (f"{m.label} {m.show(value, decimals=2)}" for m, value in values.items())
            note = " These are exact, and not covered." * bool(
                released and released["split"] == split
            )
            say(f"{split.capitalize()} {', '.join(scores)}.{note}")
    if released:
        noised = ", ".join(map(" ".join, private_scores.shown(summary).items()))
        covered = ", covered by epsilon" * (summary["epsilon"] is not None)
        say_guarantee(
            {
                f"Noised {released['split']} scores{covered}": f"{noised}."
                if noised
                else private_scores.HIDDEN
            }
        )
    if summary["privacy"]:
        say_guarantee(summary["privacy"]["guarantee"])
    say(f"Report: {folder / 'report.html'}")
    if summary.get("deployed"):
        say(f"One page for an ethics board: {folder / 'ethics.html'}")
