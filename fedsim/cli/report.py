"""`fedsim report`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli.common import say
from fedsim.errors import InputError, RunError, cannot_write

Folders = Annotated[
    list[Path], typer.Argument(metavar="DIR...", help="Folders of runs or comparisons.")
]


def report(folders: Folders) -> None:
    """Write report.html anew in each folder, even if its run or comparison is still going."""
    for folder, write in [(folder, _writer(folder)) for folder in folders]:
        try:
            say(f"Report: {write()}")
        except OSError as error:
            raise RunError(cannot_write(error, folder)) from error


def _writer(folder: Path) -> Callable[[], Path]:
    """Reads the folder now, so that a wrong one is refused before any is written."""
    if (folder.expanduser() / "comparison.json").exists():
        from fedsim.comparison.report import write_outputs
        from fedsim.comparison.results import load_results

        return partial(write_outputs, load_results(folder))

    from fedsim.results.report import write_report
    from fedsim.results.run import SITE_COPY, load_run

    if (run := load_run(folder)).summary["status"] == SITE_COPY:
        raise InputError(
            f"{folder} holds a site's copy of a model. The server has the run's report."
        )
    return partial(write_report, run)
