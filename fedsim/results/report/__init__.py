"""report.html: one file that tells how a run went, with no script and no use of the network."""

from pathlib import Path

from fedsim.results.metrics import main_metric
from fedsim.results.report.classes import class_accuracy_section, classes_section
from fedsim.results.report.clients import spread_section
from fedsim.results.report.costs import costs_section
from fedsim.results.report.curves import curves_section
from fedsim.results.report.layers import layers_section
from fedsim.results.report.overview import headline, setup_section, status
from fedsim.results.report.page import write_page
from fedsim.results.report.privacy import privacy_section, private_scores_section, uncovered
from fedsim.results.report.reported import reported_section
from fedsim.results.run import Run

__all__ = ["write_report"]


def write_report(run: Run) -> Path:
    """Write report.html in the run's folder, replacing any earlier one, and return its path."""
    path = run.path / "report.html"
    has_classes = run.summary["target"].get("kind") == "class"
    spread = spread_section(run.clients, main_metric(run.summary), is_binomial=has_classes)
    costs = costs_section(run.rounds)
    sections = [
        private_scores_section(run),
        uncovered(run, curves_section(run.rounds), "training loss or scores on clients' own rows"),
        reported_section(run.rounds),
        privacy_section(run),
        costs and uncovered(run, costs, "scores on clients' own rows, or who replied"),
        uncovered(run, classes_section(run.classes), "these counts") if has_classes else None,
        class_accuracy_section(run.summary.get("class_accuracy")),
        uncovered(run, spread, "the scores of single clients"),
        layers_section(run.statistics),
        setup_section(run),
    ]
    title = run.path.resolve().name
    write_page(path, title, status(run), headline(run), [s for s in sections if s])
    return path
