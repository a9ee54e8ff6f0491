"""Running what a comparison's folder still lacks."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fedsim.comparison.plan import Plan, for_one_run
from fedsim.comparison.results import find_run
from fedsim.errors import RunError
from fedsim.experiment import Experiment
from fedsim.preparation.objects import Objects
from fedsim.results.metrics import main_metric
from fedsim.results.report import write_report
from fedsim.simulation.api import prepare_in, run_prepared
from fedsim.simulation.progress import progress_bar
from fedsim.terminal import console, showing_notices

logger = logging.getLogger(__name__)


def run_all(
    plan: Plan, experiments: Mapping[str, Experiment], objects: Objects, folder: Path, verbose: bool
) -> None:
    # Seed by seed, so that a comparison that is cut short has whole pairs to show.
    jobs = [(seed, arm) for seed in plan.seeds for arm in plan.arms]
    for number, (seed, arm) in enumerate(jobs, start=1):
        job = f"[{number}/{len(jobs)}] {arm.name}, seed {seed}"
        experiment = experiments[arm.name].updated({"seed": seed})
        try:
            outcome = _run(experiment, objects, folder / arm.run_folder(seed), verbose)
        except RunError as error:
            if isinstance(error.__cause__, OSError):  # the next run would meet the same disk
                raise error.__cause__ from None
            logger.warning("%s: %s", job, error)
        else:
            logger.info("%s: %s", job, outcome)


def _run(experiment: Experiment, objects: Objects, folder: Path, verbose: bool) -> str:
    earlier = find_run(folder)
    if earlier and (earlier.is_complete or earlier.summary["status"] == "diverged"):
        if not (folder / "report.html").exists():  # the last thing that a run writes
            write_report(earlier)
        return f"already {earlier.summary['status']}"

    done = len(earlier.rounds) if earlier else 0
    with progress_bar(done, experiment.rounds, verbose and console.is_terminal) as show:
        resume = folder.exists()
        setup = prepare_in(folder, resume, experiment, for_one_run(objects))
        run = run_prepared(setup, folder, resume, [show], verbose=False)
    metric = main_metric(run.summary)
    return f"{metric.label} {metric.show(run.summary[metric.column])}"


@contextmanager
def showing_notices_once() -> Iterator[None]:
    """Every run would repeat what the first one said."""
    said = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_said = record.getMessage() in said
        said.add(record.getMessage())
        # What a run only mentions, such as its engine, is in its own folder.
        return not was_said and (
            record.levelno > logging.INFO or record.name.startswith(__package__)
        )

    with showing_notices():
        logging.getLogger("fedsim").handlers[-1].addFilter(is_new)
        yield
