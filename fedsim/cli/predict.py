"""`fedsim predict`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedsim.terminal import showing_notices

Folder = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Data = Annotated[
    Path, typer.Argument(metavar="DATA", help="New rows, in a form like the training data's.")
]
Client = Annotated[
    str | None, typer.Option(metavar="NAME", help="Use this client's personal model.")
]
RunCode = Annotated[
    bool, typer.Option("--run-code", help="Allow the run's own model code (file.py) to run.")
]
Threshold = Annotated[
    float | None,
    typer.Option(metavar="P", help="Predict a positive above this probability. By default, 0.5."),
]
Ids = Annotated[
    list[str] | None,
    typer.Option(
        "--id", metavar="COLUMN", help="Copy this column of DATA to the output. May be repeated."
    ),
]
MaxTokens = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="The most tokens that an encoder-decoder may write."),
]


def predict(
    folder: Folder,
    data: Data,
    client: Client = None,
    run_code: RunCode = False,
    ids: Ids = None,
    threshold: Threshold = None,
    max_tokens: MaxTokens = None,
) -> None:
    """Print a run's predictions for new rows, as CSV.

    RUN is a run folder. DATA holds the new rows, in a form like the training data's.
    """
    from fedsim.csv_text import csv_bytes
    from fedsim.results.prediction import predictions
    from fedsim.results.run import load_run

    with showing_notices():
        run, data = load_run(folder), data.expanduser().absolute()
        for rows in predictions(run, data, client, run_code, ids or (), threshold, max_tokens):
            sys.stdout.buffer.write(csv_bytes(rows))
    sys.stdout.flush()
