"""A private run's guarantee, its spend, and how much clipping and noise did to the training."""

from dataclasses import dataclass, replace
from functools import partial

from matplotlib.axes import Axes

from fedsim.results import private_scores
from fedsim.results.report.charts import BLUE, GREY, ORANGE, Chart
from fedsim.results.report.curves import Line, line_chart
from fedsim.results.report.page import Section, Table
from fedsim.results.run import Run

DIAGNOSTIC = "A diagnostic, which epsilon does not cover."


@dataclass(frozen=True)
class Measure:
    """A column of rounds.csv, and how to present it."""

    column: str
    title: str
    label: str
    caption: str
    percent: bool = False


_SPENT = Measure(
    "epsilon",
    "Privacy spent",
    "epsilon",
    "The epsilon spent up to each round: lower is a stronger guarantee.",
)
_CLIPPED = Measure(
    "clipped_share",
    "Share clipped",
    "share clipped (diagnostic)",
    "How many of the gradients or updates were longer than the clip. Near none, a lower clip "
    f"would bring less noise and lose little. {DIAGNOSTIC}",
    percent=True,
)
_SIGNAL = Measure(
    "signal_to_noise",
    "Signal to noise",
    "signal to noise (diagnostic)",
    "The norm of the clipped sum over the norm of its noise. Larger batches or cohorts raise it. "
    f"{DIAGNOSTIC}",
)
_CLIP = Measure(
    "clip",
    "Adaptive clip",
    "clip",
    "The clip follows a noised estimate of the median norm of the clients' updates.",
)


def measures(*runs: Run) -> list[Measure]:
    """Those worth a chart for any of `runs`. A fixed clip is not."""
    adapts = any(run.settings.get("privacy", {}).get("clip") == "adaptive" for run in runs)
    return [_SPENT, _CLIPPED, _SIGNAL, *[_CLIP] * adapts]


def privacy_section(run: Run) -> Section | None:
    if not run.summary.get("privacy"):
        return None
    charts = [
        line_chart(
            m.title, run.rounds, [Line(m.column, m.label, ORANGE)], m.caption, percent=m.percent
        )
        for m in measures(run)
    ]
    lead = guarantee_table(run, "The guarantee")
    return Section("Privacy", lead=lead, charts=[chart for chart in charts if chart])


def private_scores_section(run: Run) -> Section | None:
    if not (released := run.summary.get("private_scores")):
        return None
    is_covered, split = run.summary.get("epsilon") is not None, released["split"]
    title = "Scores that epsilon covers" if is_covered else "Scores from histograms, with no noise"
    if not (scores := private_scores.shown(run.summary)):
        return Section(title, [private_scores.HIDDEN])
    notes = [
        f"These are the last shared model's, on the clients' {split} rows. Each ± is one standard "
        "error of the noise, and does not include the sampling error of the rows.",
        *[f"The exact {split} scores elsewhere on this page are not covered."]
        * (is_covered and not run.summary.get("deployed")),
    ]
    charts = []
    if points := released.get("calibration"):
        is_binary = run.summary["target"]["outputs"] == 2
        what = "the positive class" if is_binary else "the predicted class"
        caption = (
            f"Rows are grouped by the probability of {what}. A calibrated model lies on the "
            "diagonal. Bars are one standard error, and a group that the noise hides is left out."
        )
        charts.append(Chart("Calibration", partial(_draw_calibration, points=points), caption))
    rows = [(label[0].upper() + label[1:], value) for label, value in scores.items()]
    return Section(title, notes, charts=charts, tables=[Table("Noised scores", [], rows)])


def _draw_calibration(axes: Axes, points: list[dict[str, float]]) -> None:
    x, y, errors = ([p[key] for p in points] for key in ("predicted", "observed", "error"))
    axes.plot([0, 1], [0, 1], color=GREY, ls=":", lw=1)
    axes.errorbar(x, y, errors, color=BLUE, marker="o", ms=3, elinewidth=0.8)
    axes.set(
        xlim=(-0.02, 1.02),
        ylim=(-0.03, 1.03),
        xlabel="predicted probability",
        ylabel="observed share",
    )


def guarantee_table(run: Run, title: str, *, folded: bool = False) -> Table:
    """In the run's own words."""
    rows = list(run.summary["privacy"]["guarantee"].items())
    return Table(title, [], rows, folded, is_prose=True)


def uncovered(run: Run, section: Section, what: str) -> Section:
    """`section`, with a warning if a reader might take `what` to be protected."""
    if run.summary.get("epsilon") is None or not section.charts:
        return section
    why = "" if run.summary.get("deployed") else ", which a simulation records as diagnostics"
    note = f"Epsilon does not cover {what}{why}."
    return replace(section, notes=[*section.notes, note])
