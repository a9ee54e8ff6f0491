"""`fedsim.simulate`."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.serverapp.strategy import Strategy
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from fedsim.clients.methods import Method
from fedsim.data.tasks import TASKS
from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.learning.batches import Criterion, Metric
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import Setup, prepare
from fedsim.results.checkpoint import stored_rules, stored_scales
from fedsim.results.folder import CHECKPOINT, claiming, output_folder
from fedsim.results.run import Run, load_run
from fedsim.simulation.progress import progress_bar
from fedsim.simulation.runner import Round, Runner
from fedsim.terminal import showing_notices

logger = logging.getLogger(__name__)


def simulate(
    experiment: Experiment | Path | str | None = None,
    *,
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
    on_round: Callable[[Round], object] | None = None,
    verbose: bool = True,
) -> Run:
    """Run an experiment, and return its run folder.

    Args:
        experiment: The settings, or the path of an experiment file. By default, every default.
        model: A function or class that makes the model, in place of `model.name`.
        clients: A data set of `(input, label)` for each client, in place of `data.source`.
        test: A test set that `clients` share. Without it, some of each one's rows are held out.
        strategy: A function or class that makes a Flower strategy, in place of `server.strategy`.
        loss: `loss(prediction, y)`, unreduced, in place of `model.loss`.
        metric: `metric(prediction, y)`, in place of `model.metric`.
        method: A `fedsim.extend.Method`, in place of `client.method`.
        callbacks: Callbacks for the server's rounds, after those of `server.callbacks`.
        client_callbacks: Callbacks of which each client gets its own copy.
        sample_weights: For each of `clients`, a vector with a weight for each of its rows.
        optimizer: Makes a client's torch optimiser, in place of `client.optimizer.name`.
        server_optimizer: The same, for `server.optimizer.name`.
        out: The run folder. By default, a new one under `runs/`.
        resume: Continue the run in `out`, or else the latest under `runs/`.
        on_round: Called after each round with its `number`, `metrics`, `statistics` and `learner`,
            whose gradient is the round's pseudo-gradient.
        verbose: Show progress and notices on standard error.

    Raises:
        ValueError: The input cannot be used. Nothing was trained.
        RuntimeError: The run diverged or failed. Its folder keeps the last sound model.
    """
    experiment, name = named_experiment(experiment)
    if not (on_round is None or callable(on_round)):
        raise InputError(f"on_round: it should be a function, not a {type(on_round).__name__}.")
    folder = output_folder(out, name, resume)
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
    )

    with showing_notices() if verbose else nullcontext():
        setup = prepare_in(folder, resume, experiment, objects)
        return run_prepared(setup, folder, resume, [] if on_round is None else [on_round], verbose)


def stored_task(folders: Iterable[Path]) -> str | None:
    """The `data.task` that these runs share. Guessed anew, it might now come out otherwise."""
    runs = (load_run(folder) for folder in folders if (folder / "summary.json").exists())
    tasks = {TASKS.get(run.summary["target"]["kind"]) for run in runs}
    return tasks.pop() if len(tasks) == 1 else None


def prepare_in(folder: Path, resume: bool, experiment: Experiment, objects: Objects) -> Setup:
    if resume and (rules := stored_rules(folder / CHECKPOINT)):
        objects = replace(objects, data_rules=rules, stored_task=stored_task([folder]))
        if experiment.privacy and experiment.privacy.statistics_epsilon:
            objects = replace(objects, stored_scales=stored_scales(folder / CHECKPOINT))
        return prepare(experiment, objects, is_resumed=True)
    return prepare(experiment, objects)


def named_experiment(
    given: Experiment | Path | str | None, overrides: Mapping[str, Any] | None = None
) -> tuple[Experiment, str]:
    """The experiment, and a name for its folder. `overrides` apply to a file."""
    if isinstance(given, Path | str):
        return Experiment.load(given, overrides), Path(given).stem
    if not isinstance(given, Experiment | None):
        kind = type(given).__name__
        raise InputError(f"Expected a fedsim.Experiment or the path of a file, not a {kind}.")
    return given or Experiment(), "run"


def run_prepared(
    setup: Setup,
    folder: Path,
    resume: bool,
    observers: Sequence[Callable[[Round], object]],
    verbose: bool,
    reports: bool = True,
) -> Run:
    with claiming(folder, resume):
        runner = Runner(setup, folder, resume, reports)
        logger.info("%s", setup.describe())
        with progress_bar(runner.rounds_done, setup.experiment.rounds, verbose) as show:
            runner.run([show, *observers])
    return load_run(folder)
