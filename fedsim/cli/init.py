"""`fedsim init`."""

import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli.common import say
from fedsim.errors import InputError, cannot_write
from fedsim.files import create
from fedsim.terminal import showing_notices

Data = Annotated[
    str | None,
    typer.Argument(
        metavar="[DATA]", help="A file, a folder or a quoted glob. By default, the built-in digits."
    ),
]
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="A setting for reading the data, as in data.label=outcome. May be repeated.",
    ),
]
Out = Annotated[
    Path | None,
    typer.Option(metavar="EXP.toml", help="The file to write. By default, named after the data."),
]
Private = Annotated[
    bool, typer.Option("--private", help="Turn privacy on. For a table, also draft its schema.")
]


def init(
    data: Data = None, assignments: Assignments = None, out: Out = None, private: Private = False
) -> None:
    """Look at some data, and write an experiment file that runs as it is.

    DATA is a file, a folder or a quoted glob. By default it is the built-in digits.
    """
    from fedsim.cli.starter import starter
    from fedsim.experiment.loader import anchored, parse_assignments

    source = anchored("data.source", data or "digits", Path.cwd())
    with showing_notices():
        overrides = {"data.source": source} | parse_assignments(assignments or ())
    file = out or Path(f"{_name(str(overrides['data.source']))}.toml")
    if file.exists():
        raise InputError(f"{file} exists already. Remove it, or name another file with --out.")
    with showing_notices():
        texts, suggestions = starter(overrides, file, private)
    for path in filter(Path.exists, texts):
        raise InputError(f"{path} exists already. Remove it, or name another file with --out.")
    for path, text in texts.items():
        try:
            create(path, text)
        except OSError as error:
            raise InputError(cannot_write(error, path)) from None
        say(f"Wrote {path}.")
    if len(texts) > 1:
        say(
            "Check the schema. Its columns, categories and flag_missing were read from the rows, "
            "and epsilon takes them to be public, so keep only what is known without the rows. "
            "It has no scales: the run finds those with noise."
        )
    if guesses := suggestions.settings:
        say(f"Check what was guessed in it: {', '.join(f'data.{key}' for key in guesses)}.")
    if others := suggestions.other_labels:
        say(f"The label is {guesses['label']!r}. Runners-up: {', '.join(map(repr, others))}.")
    if flags := suggestions.flags:
        say(
            f"The last {len(flags)} columns each hold a yes or a no. If they are all labels, list "
            "them in data.label, as the file shows."
        )
    if person := suggestions.person:
        say(
            f"The values of {person!r} repeat, and may name persons. If so, set "
            "data.person_column, to keep each one's rows together and protect them as one."
        )
    say(f"Next: fedsim run {shlex.quote(str(file))}")


def _name(source: str) -> str:
    """The last part of the path that is not a pattern."""
    parts = [part for part in Path(source).parts if not re.search("[*?]", part)]
    return Path(parts[-1].removesuffix(".gz")).stem.lstrip("-.") or "experiment"
