"""report.html: one file that tells how a run went, with no script and no use of the network."""

from pathlib import Path

from fedsim.results.report.classes import classes_section
from fedsim.results.report.curves import curves_section
from fedsim.results.report.layers import layers_section
from fedsim.results.report.overview import headline, setup_section, status
from fedsim.results.report.page import write_page
from fedsim.results.report.spread import spread_section
from fedsim.results.run import Run

__all__ = ["write_report"]


def write_report(run: Run) -> Path:
    """Write report.html in the run's folder, replacing any earlier one, and return its path."""
    path = run.path / "report.html"
    sections = [
        curves_section(run.rounds),
        classes_section(run.classes),
        spread_section(run.clients),
        layers_section(run.statistics),
        setup_section(run),
    ]
    write_page(path, run.path.resolve().name, status(run), headline(run), sections)
    return path
