"""`fedsim predict`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedsim.terminal import showing_notices

Folder = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Data = Annotated[
    Path, typer.Argument(metavar="DATA", help="Tables, an NPZ file or images, as in training.")
]
Client = Annotated[
    str | None, typer.Option(metavar="NAME", help="Use this client's personal model.")
]
RunCode = Annotated[
    bool, typer.Option("--run-code", help="Run the file.py that the run names as its model.")
]


def predict(folder: Folder, data: Data, client: Client = None, run_code: RunCode = False) -> None:
    """Print a run's predictions for new rows, as CSV."""
    from fedsim.csv_text import csv_bytes
    from fedsim.results.prediction import predictions
    from fedsim.results.run import load_run

    with showing_notices():
        for rows in predictions(load_run(folder), data.expanduser().absolute(), client, run_code):
            sys.stdout.buffer.write(csv_bytes(rows))
    sys.stdout.flush()
