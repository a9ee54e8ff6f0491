"""`fedsim report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli.common import say
from fedsim.errors import RunError


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders.")],
) -> None:
    """Write report.html anew in each run folder, even if its run is still going."""
    from fedsim.results.report import write_report
    from fedsim.results.run import load_run

    for run in [load_run(folder) for folder in folders]:
        try:
            say(f"Report: {write_report(run)}")
        except OSError as error:
            raise RunError(f"Cannot write a report in {run.path}: {error.strerror}.") from error
