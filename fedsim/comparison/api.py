"""`fedsim.compare`: plan the arms, run those that the folder still lacks, and report."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from flwr.serverapp.strategy import Strategy
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from fedsim import limits
from fedsim.clients.methods import Method
from fedsim.comparison import summary
from fedsim.comparison.arms import Arm, design, distinct, placeholder_budget
from fedsim.comparison.comparison import Comparison
from fedsim.comparison.jobs import Job, Pool
from fedsim.comparison.plan import (
    PLAN,
    Plan,
    check_usable,
    claiming,
    make_plan,
    output_folder,
    read_plan,
    write_plan,
)
from fedsim.comparison.report import write_outputs
from fedsim.comparison.results import load_results
from fedsim.comparison.search import MOST_TRIALS, checked_space
from fedsim.comparison.tuning import plan_tuning, run_trials, with_settings, with_tuning
from fedsim.data.cache import DataCache
from fedsim.errors import InputError, RunError, counted, describe
from fedsim.experiment import Experiment
from fedsim.experiment.loader import without_numpy
from fedsim.learning.batches import Criterion, Metric
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import Setup, rules_for
from fedsim.results.folder import how_to_resume
from fedsim.simulation.api import named_experiment, stored_task
from fedsim.terminal import showing_notices

logger = logging.getLogger(__name__)


_MOST_JOBS = 256
_REPLACED = {
    "model": "model",
    "clients": "data.source",
    "strategy": "server.strategy",
    "loss": "model.loss",
    "metric": "model.metric",
    "method": "client.method",
    "optimizer": "client.optimizer",
    "server_optimizer": "server.optimizer",
}


def compare(
    experiment: Experiment | Path | str | None = None,
    *,
    epsilons: Iterable[float] | None = None,
    vary: Mapping[str, Iterable[Any]] | None = None,
    baselines: Iterable[str] | None = None,
    seeds: int | Iterable[int] = 3,
    tune: Mapping[str, Iterable[Any] | str] | None = None,
    trials: int | None = None,
    reference: str | None = None,
    target: float | None = None,
    jobs: int = 1,
    run_reports: bool = True,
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
    optimizer: Callable[..., Optimizer] | None = None,
    server_optimizer: Callable[..., Optimizer] | None = None,
    out: Path | str | None = None,
    resume: bool = False,
    verbose: bool = True,
) -> Comparison:
    """Run an experiment in several arms: its own `[arms]`, at each epsilon, or with keys varied.

    A run that diverges or fails does not stop the others: the table's `status` tells of it.
    Arguments that are not listed here are as for `fedsim.simulate`. Each run gets its own deep copy
    of the callbacks and the method.

    Args:
        epsilons: The budgets. By default, the experiment's own privacy setting.
        vary: Values to try for dotted keys. Without `epsilons`, there is just an arm for each
            combination. With them, each combination gets all the arms above.
        baselines: Arms with no federation and no privacy: "pooled" trains one model on all rows,
            and "alone" a model at each client.
        seeds: How many times each arm runs, counting up from the experiment's seed; or the seeds.
        tune: For dotted keys, a list of values or a range such as "0.01..1". Each arm takes those
            that do best on validation data.
        trials: How many settings each arm tries. By default the whole grid, or 20 for a range.
        reference: The arm that the others are measured against, or a part of several arms' names.
        target: A test accuracy from 0 to 1, or an RMSE. The table gets the rounds and bytes to it.
        jobs: How many runs train at once, each in a process of its own.
        run_reports: Write a report for each run, beside the comparison's.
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
    seeds, trials, target, jobs = without_numpy([seeds, trials, target, jobs])
    seeds, space = (
        _checked_seeds(seeds, experiment.seed),
        checked_space({} if tune is None else tune),
    )
    _check_numbers(trials, target, jobs, is_tuned=bool(space))
    if not isinstance(vary, Mapping | None):
        raise InputError(f'vary: should be a dict like {{"data.alpha": [0.1, 1]}}, not {vary!r}.')
    arms = design(experiment, epsilons, vary or {}, baselines, is_tuned=bool(space))
    arms[0][0].reference([arm for arm, _ in arms], reference)  # a slip need not wait for the data
    folder = output_folder(out, name, resume)
    check_usable(folder, resume)
    earlier = read_plan(folder) if (folder / PLAN).exists() else None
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
        optimizer=optimizer,
        server_optimizer=server_optimizer,
        data_rules=earlier.data_rules if earlier else rules_for(*(each for _, each in arms)),
        stored_task=_stored_task(folder),
        data_cache=DataCache(),
    )
    _refuse_idle_variation([arm for arm, _ in arms], space, objects)

    with (
        _showing_notices_once() if verbose else nullcontext(),
        Pool(objects, jobs, verbose) as pool,
    ):
        pool.warm_up(len(arms) * len(seeds))
        logger.info("Preparing %s with %s.", counted(len(arms), "arm"), counted(len(seeds), "seed"))
        arms, tunings = plan_tuning(arms, space, trials, seeds, objects) if space else (arms, {})
        ready: dict[tuple[str, int], Setup] | None = {} if jobs == 1 else None
        planning = partial(
            make_plan,
            seeds=seeds,
            objects=objects,
            reference=reference,
            target=target,
            earlier=earlier,
        )
        plan = with_tuning(planning(arms, ready=None if tunings else ready), tunings)
        with (
            _resumable(folder),
            claiming(folder, plan, {arm.name: each for arm, each in arms}, resume) as plan,
        ):
            _advise_on_threads(jobs)
            if tunings:
                plan = run_trials(plan, tunings, folder, pool)
                for warning in summary.edge_warnings(plan):
                    logger.warning("%s", warning)
                pairs = zip(arms, plan.arms, strict=True)
                arms = [(arm, with_settings(each, own.tuned)) for (arm, each), own in pairs]
                plan = write_plan(folder, _paired_as(planning(arms, ready=ready), plan))
            list(pool.run(_jobs(plan, [each for _, each in arms], folder, run_reports, ready)))
            write_outputs(results := load_results(folder))
    return Comparison(results)


def _jobs(
    plan: Plan,
    experiments: Sequence[Experiment],
    folder: Path,
    reports: bool,
    ready: dict[tuple[str, int], Setup] | None,
) -> list[Job]:
    """Seed by seed, so that a comparison that is cut short has whole pairs to show."""
    return [
        Job(
            f"{arm.name}, seed {seed}",
            experiment.updated({"seed": seed}),
            folder / arm.run_folder(seed),
            reports=reports,
            take_setup=partial(ready.pop, (arm.name, seed), None) if ready else None,
        )
        for seed in plan.seeds
        for arm, experiment in zip(plan.arms, experiments, strict=True)
        if arm.is_ready
    ]


def _checked_seeds(seeds: Any, first: int) -> list[int]:
    if type(seeds) is int and seeds >= 1:
        limits.check("seeds", seeds, limits.SEEDS, "seeds")
        return list(range(first, first + seeds))
    listed = distinct("seeds", seeds) if isinstance(seeds, Iterable) else []
    if not listed or not all(type(seed) is int and 0 <= seed < 2**63 for seed in listed):
        raise InputError(
            f"seeds: should be how many to run, 1 or more, or a list of seeds, not {seeds!r}."
        )
    limits.check("seeds", len(listed), limits.SEEDS, "seeds")
    return listed


def _check_numbers(trials: Any, target: Any, jobs: Any, is_tuned: bool) -> None:
    if trials is not None and not is_tuned:
        raise InputError("trials: nothing is tuned. Add --tune, or remove it.")
    counts = {"trials": (1 if trials is None else trials, MOST_TRIALS), "jobs": (jobs, _MOST_JOBS)}
    for name, (value, most) in counts.items():
        if type(value) is not int or not 1 <= value <= most:
            raise InputError(f"{name}: should be a whole number from 1 to {most:,}, not {value!r}.")
    if target is not None and not (type(target) in (int, float) and 0 < target < math.inf):
        raise InputError(f"target: should be a number above 0, such as 0.8, not {target!r}.")


def _stored_task(folder: Path) -> str | None:
    """Of its earlier runs, so that more seeds have the same. A damaged run fails by itself."""
    with suppress(InputError):
        return stored_task(folder.glob("*/seed-*"))
    return None


def _refuse_idle_variation(arms: Sequence[Arm], tuned: Iterable[str], objects: Objects) -> None:
    """An object takes the place of a name, so arms that differ by that name would be the same."""
    changes: list[tuple[str, str, Any]] = [("tune ", key, None) for key in tuned]
    for arm in arms:
        changes += [("vary ", *pair) for pair in arm.variant.items()]
        changes += [(f"arms.{arm.named}.", *pair) for pair in arm.overrides.items()]
    for argument, replaced in _REPLACED.items():
        for where, key, value in changes if getattr(objects, argument) is not None else ():
            is_options_only = isinstance(value, dict) and "name" not in value
            if key.removesuffix(".name") == replaced and not is_options_only:
                raise InputError(
                    f"{where}{key}: the argument {argument} takes its place. Remove one."
                )


def _paired_as(tuned: Plan, plan: Plan) -> Plan:
    """Tuning may have given arms different models."""
    pairs = zip(plan.arms, tuned.arms, strict=True)
    return replace(plan, arms=[replace(arm, unshared=now.unshared) for arm, now in pairs])


def _advise_on_threads(jobs: int) -> None:
    if jobs > 1 and (threads := torch.get_num_threads()) > 1 and not torch.cuda.is_available():
        logger.info(
            "Each job uses %d threads, so that it rounds as a run alone would. Jobs share the "
            "cores better with OMP_NUM_THREADS=1.",
            threads,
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
