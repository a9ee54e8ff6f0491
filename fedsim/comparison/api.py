"""`fedsim.compare`."""

import logging
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from flwr.serverapp.strategy import Strategy
from torch import nn
from torch.utils.data import Dataset

from fedsim.comparison.arms import design, stand_in_budget
from fedsim.comparison.folder import check_usable, claiming
from fedsim.comparison.plan import draw_up
from fedsim.comparison.report import write_outputs
from fedsim.comparison.results import Comparison, load_comparison
from fedsim.comparison.runner import run_all, showing_notices_once
from fedsim.errors import InputError, RunError, describe
from fedsim.experiment import Experiment
from fedsim.learning.batches import Criterion, Metric
from fedsim.results.folder import default_folder
from fedsim.results.report.numbers import count
from fedsim.simulation.objects import Objects

logger = logging.getLogger(__name__)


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
    method: Any = None,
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
    name = "run"
    if isinstance(experiment, Path | str):
        file = Path(experiment)
        name, experiment = file.stem, Experiment.load(file, stand_in_budget(file, {}, epsilons))
    elif experiment is None:
        experiment = Experiment()
    elif not isinstance(experiment, Experiment):
        kind = type(experiment).__name__
        raise InputError(f"Expected a fedsim.Experiment or the path of a file, not a {kind}.")
    if type(seeds) is not int or seeds < 1:
        raise InputError(f"seeds: should be how many to run, 1 or more, not {seeds!r}.")
    if not isinstance(vary, Mapping | None):
        raise InputError(f'vary: should be a dict like {{"data.alpha": [0.1, 1]}}, not {vary!r}.')
    arms = design(experiment, epsilons, vary or {}, baselines)
    folder = Path(out).expanduser() if out is not None else default_comparison_folder(name, resume)
    check_usable(folder, resume)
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
    )

    with showing_notices_once() if verbose else nullcontext():
        logger.info("Preparing %s with %s.", count(len(arms), "arm"), count(seeds, "seed"))
        plan = draw_up(arms, range(experiment.seed, experiment.seed + seeds), objects)
        with _resumable(folder), claiming(folder, plan, resume):
            run_all(plan, {arm.name: settings for arm, settings in arms}, objects, folder, verbose)
            comparison = load_comparison(folder)
            write_outputs(comparison)
    return comparison


def default_comparison_folder(name: str, resume: bool) -> Path:
    return default_folder(f"{name}-comparison", resume)


@contextmanager
def _resumable(folder: Path) -> Iterator[None]:
    advice = f"To continue, add: --out {shlex.quote(str(folder))} --resume"
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.__notes__ = [f"Stopped. {advice}"]  # in place of advice about a single run
        raise
    except OSError as error:
        raise RunError(f"Stopped: {describe(error)}. {advice}") from error
