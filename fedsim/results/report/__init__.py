"""report.html: one file that tells how a run went, with no script and no use of the network."""

from pathlib import Path

from fedsim.results.metrics import main_metric
from fedsim.results.report.classes import class_accuracy_section, classes_section
from fedsim.results.report.clients import spread_section
from fedsim.results.report.costs import costs_section
from fedsim.results.report.curves import curves_section
from fedsim.results.report.ethics import write_ethics_page
from fedsim.results.report.layers import layers_section
from fedsim.results.report.overview import headline, setup_section, status
from fedsim.results.report.page import write_page
from fedsim.results.report.privacy import privacy_section, private_scores_section, uncovered
from fedsim.results.report.reported import reported_section
from fedsim.results.report.sites import level_of, sites_section
from fedsim.results.run import Run

__all__ = ["write_report"]


def write_report(run: Run) -> Path:
    """Write report.html in the run's folder, replacing any earlier one, and return its path.

    A deployed run also gets ethics.html.
    """
    path = run.path / "report.html"
    has_classes = run.summary["target"].get("kind") == "class"
    spread = spread_section(run.clients, main_metric(run.summary), is_binomial=has_classes)
    costs = costs_section(run.rounds)
    # Real sites send no counts of their classes, nor any exact scores if they add noise.
    is_deployed = bool(run.summary.get("deployed"))
    has_scores = not (is_deployed and level_of(run) in ("sample", "local"))
    classes = classes_section(run.classes) if has_classes and not is_deployed else None
    sections = [
        sites_section(run),
        private_scores_section(run),
        uncovered(run, curves_section(run.rounds), "training loss or scores on clients' own rows"),
        reported_section(run.rounds),
        privacy_section(run),
        costs and uncovered(run, costs, "scores on clients' own rows, or who replied"),
        classes and uncovered(run, classes, "these counts"),
        class_accuracy_section(run.summary.get("class_accuracy")),
        uncovered(run, spread, "the scores of single clients") if has_scores else None,
        layers_section(run.statistics),
        setup_section(run),
    ]
    title = run.path.resolve().name
    write_page(path, title, status(run), headline(run), [s for s in sections if s])
    if is_deployed:
        write_ethics_page(run)
    return path
