"""`fedsim.compare`: plan the arms, run those that the folder still lacks, and report."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from flwr.serverapp.strategy import Strategy
from torch import nn
from torch.utils.data import Dataset

from fedsim.clients.methods import Method
from fedsim.comparison.arms import Arm, design, placeholder_budget
from fedsim.comparison.plan import (
    PLAN,
    Plan,
    check_usable,
    claiming,
    for_one_run,
    make_plan,
    output_folder,
    read_plan,
)
from fedsim.comparison.report import write_outputs
from fedsim.comparison.results import Comparison, find_run, load_comparison
from fedsim.errors import InputError, RunError, counted, describe
from fedsim.experiment import Experiment
from fedsim.learning.batches import Criterion, Metric
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import rules_for
from fedsim.results.folder import how_to_resume
from fedsim.results.metrics import main_metric
from fedsim.results.report import write_report
from fedsim.simulation.api import named_experiment, prepare_in, run_prepared
from fedsim.simulation.progress import progress_bar
from fedsim.terminal import console, showing_notices

logger = logging.getLogger(__name__)


_REPLACED = {
    "model": "model",
    "clients": "data.source",
    "strategy": "server.strategy",
    "loss": "model.loss",
    "metric": "model.metric",
    "method": "client.method",
}


def compare(
    experiment: Experiment | Path | str | None = None,
    *,
    epsilons: Iterable[float] | None = None,
    vary: Mapping[str, Iterable[Any]] | None = None,
    baselines: Iterable[str] | None = None,
    seeds: int = 3,
    model: Callable[..., nn.Module] | None = None,
    clients: Sequence[Dataset] | None = None,
    test: Dataset | None = None,
    strategy: Callable[..., Strategy] | None = None,
    loss: Criterion | None = None,
    metric: Metric | None = None,
    method: Method | None = None,
    callbacks: Sequence[object] = (),
    client_callbacks: Sequence[object] = (),
    sample_weights: Sequence[Any] | None = None,
    out: Path | str | None = None,
    resume: bool = False,
    verbose: bool = True,
) -> Comparison:
    """Run an experiment without privacy, with clipping alone, and at each epsilon.

    A run that diverges or fails does not stop the others: the table's `status` tells of it.
    Arguments that are not listed here are as for `fedsim.simulate`. Each run gets its own deep copy
    of the callbacks and the method.

    Args:
        epsilons: The budgets. By default, the experiment's own privacy setting.
        vary: Values to try for dotted keys. Without `epsilons`, there is just an arm for each
            combination. With them, each combination gets all the arms above.
        baselines: Arms with no federation and no privacy: "pooled" trains one model on all rows,
            and "alone" a model at each client.
        seeds: How many times each arm runs, counting up from the experiment's seed.
        out: The comparison's folder. By default, a new one under `runs/`.
        resume: Continue the comparison in `out`, or else the latest under `runs/`.
        verbose: Show progress and notices on standard error.

    Raises:
        ValueError: The input cannot be used, in some arm. Nothing was trained.
        RuntimeError: The folder could not be written.
    """
    is_file = isinstance(experiment, Path | str)
    budget = placeholder_budget(Path(str(experiment)), {}, epsilons) if is_file else {}
    experiment, name = named_experiment(experiment, budget)
    if type(seeds) is not int or seeds < 1:
        raise InputError(f"seeds: should be how many to run, 1 or more, not {seeds!r}.")
    if not isinstance(vary, Mapping | None):
        raise InputError(f'vary: should be a dict like {{"data.alpha": [0.1, 1]}}, not {vary!r}.')
    arms = design(experiment, epsilons, vary or {}, baselines)
    folder = output_folder(out, name, resume)
    check_usable(folder, resume)
    experiments = {arm.name: settings for arm, settings in arms}
    objects = Objects(
        model=model,
        clients=clients,
        test=test,
        strategy=strategy,
        loss=loss,
        metric=metric,
        method=method,
        callbacks=callbacks,
        client_callbacks=client_callbacks,
        sample_weights=sample_weights,
        data_rules=read_plan(folder).data_rules
        if (folder / PLAN).exists()
        else rules_for(*experiments.values()),
    )
    _refuse_idle_variation([arm for arm, _ in arms], objects)

    with _showing_notices_once() if verbose else nullcontext():
        logger.info("Preparing %s with %s.", counted(len(arms), "arm"), counted(seeds, "seed"))
        plan = make_plan(arms, range(experiment.seed, experiment.seed + seeds), objects)
        with _resumable(folder), claiming(folder, plan, experiments, resume):
            _run_all(plan, experiments, objects, folder, verbose)
            comparison = load_comparison(folder)
            write_outputs(comparison)
    return Comparison(comparison.path, comparison.table, comparison.runs)


def _refuse_idle_variation(arms: Sequence[Arm], objects: Objects) -> None:
    """An object takes the place of a name, so arms that differ by that name would be the same."""
    for argument, replaced in _REPLACED.items():
        if getattr(objects, argument) is None:
            continue
        for key, value in (pair for arm in arms for pair in arm.variant.items()):
            is_options_only = isinstance(value, dict) and "name" not in value
            if key.removesuffix(".name") == replaced and not is_options_only:
                raise InputError(
                    f"vary {key}: the argument {argument} takes its place. Remove one."
                )


@contextmanager
def _resumable(folder: Path) -> Iterator[None]:
    advice = how_to_resume(folder)
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.__notes__ = [f"Stopped. {advice}"]  # in place of advice about a single run
        raise
    except OSError as error:
        raise RunError(f"Stopped: {describe(error)}. {advice}") from error


def _run_all(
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
def _showing_notices_once() -> Iterator[None]:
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
