"""What a comparison will run, and the folder that keeps that plan.

Making the plan tries every arm and seed, so bad input ends here.
"""

import copy
import functools
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from fedsim.comparison.arms import Arm, default_reference
from fedsim.comparison.search import Space, Trial
from fedsim.data.rules import DataRules
from fedsim.errors import InputError, describe, refuse_newer
from fedsim.experiment import Experiment
from fedsim.files import reading, write_atomically
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import Setup, prepare
from fedsim.results import folder as folders
from fedsim.results.metrics import ACCURACY, BY_NAME, RMSE, Metric, metric_for
from fedsim.results.outputs import unasked_bytes
from fedsim.rounds.strategy_adapter import copy_strategy
from fedsim.simulation.identity import changed_contents, changed_settings, identify
from fedsim.tensors import raw_bytes

logger = logging.getLogger(__name__)

FORMAT = 3
PLAN = Path("comparison.json")

_LONGEST_FOLDER = 80
_MOST_READY = 2**22  # parameters, rows and clients, of all the runs that wait prepared
_OF_NUMBERS = {"number", "image"}
_OWN_FILES = (
    "figures",
    "report.html",
    "tuning.csv",
    *(f"comparison.{e}" for e in ("csv", "json", "tex")),
)


@dataclass(frozen=True)
class PlannedArm:
    """Plain data, as comparison.json holds it."""

    name: str
    treatment: str
    variant: dict[str, Any]
    folder: str
    reference: str  # the name of the arm that this one is measured against
    unshared: list[str]  # what it does not share with that arm. Nothing, if they are paired
    settings: dict[str, Any]  # by dotted key, for the first seed
    contents: list[dict[str, Any]]  # for each seed, digests of the data and the code
    named: str = ""  # its table in [arms]
    # Tuning tries `budget` settings from `space`. It leaves `settings` and `contents` as they are.
    space: Space = field(default_factory=dict)
    budget: int = 0
    trials: list[Trial] = field(default_factory=list)
    winner: int | None = None

    @property
    def tuned(self) -> dict[str, Any]:
        return {} if self.winner is None else self.trials[self.winner].settings

    @property
    def is_ready(self) -> bool:
        """Whether its settings are known."""
        return self.winner is not None or not self.budget

    def trial_folder(self, number: int) -> Path:
        return Path(self.folder, f"trial-{number}")

    def run_folder(self, seed: int) -> Path:
        return Path(self.folder, f"seed-{seed}")


@dataclass(frozen=True)
class Plan:
    seeds: list[int]
    arms: list[PlannedArm]
    data_rules: DataRules | None = None
    reference: str | None = None  # an arm's name, or a part that several have
    target: float | None = None
    is_regression: bool = False
    trial_seed: int | None = None
    metric: str | None = None  # None before format 3, and where the arms' tasks differ

    @property
    def ranked_by(self) -> Metric:
        return BY_NAME[self.metric] if self.metric else self.plain_metric

    @property
    def plain_metric(self) -> Metric:
        """Of `target` and of the column `worst_tenth`, whatever the task."""
        return RMSE if self.is_regression else ACCURACY


def make_plan(
    design: Sequence[tuple[Arm, Experiment]],
    seeds: Sequence[int],
    objects: Objects,
    reference: str | None = None,
    target: float | None = None,
    ready: dict[tuple[str, int], Setup] | None = None,
    earlier: Plan | None = None,
) -> Plan:
    """It leaves small runs in `ready`, by arm and seed, so that they are not prepared twice.

    It keeps the metric of an `earlier` plan, whose trials were scored by that.
    """
    kinds: set[str] = set()
    frozen = 0
    arms = [arm for arm, _ in design]
    tried: dict[str, list[dict[str, Any]]] = {arm.name: [] for arm in arms}
    for seed, (arm, experiment) in itertools.product(seeds, design):  # a split at a time
        setup = _try(arm, experiment, seed, objects)
        frozen += unasked_bytes(setup.server.learner.model, experiment.save_frozen)
        kinds.add(setup.federation.target.kind)
        tried[arm.name].append(identify(setup) | {"shared": _what_pairs(setup)})
        if ready is not None:
            ready[arm.name, seed] = setup
            _keep_small(ready, objects)
        del setup  # before the next is made
    if (is_regression := kinds <= _OF_NUMBERS) != bool(kinds & _OF_NUMBERS):
        raise InputError("some arms predict numbers and others classes. Compare each kind apart.")
    if target is not None and target > 1 and not is_regression:
        raise InputError(f"target: an accuracy is from 0 to 1, such as 0.8, and not {target:g}.")
    metric = metric_for(kinds.pop()).name if len(kinds) == 1 else None
    if frozen:
        logger.warning(
            "Each run saves the model's frozen parameters, %s MB in all, and so does each trial of "
            "any tuning. save_frozen = false leaves them out.",
            f"{frozen / 1e6:,.0f}",
        )
    planned: list[PlannedArm] = []
    for arm in arms:
        own, other = tried[arm.name], arm.reference(arms, reference).name
        unshared = [
            what
            for ours, theirs in zip(own, tried[other], strict=True)
            for what, digest in ours["shared"].items()
            if digest != theirs["shared"][what]
        ]
        planned.append(
            PlannedArm(
                name=arm.name,
                treatment=arm.treatment,
                named=arm.named,
                variant=json.loads(json.dumps(arm.variant, default=str)),
                folder=_folder(arm.name, [*_OWN_FILES, *(earlier.folder for earlier in planned)]),
                reference=other,
                unshared=list(dict.fromkeys(unshared)),
                settings=own[0]["settings"],
                contents=[each["contents"] for each in own],
            )
        )
    return Plan(
        list(seeds),
        planned,
        objects.data_rules,
        reference or default_reference(arms),
        target,
        is_regression,
        metric=earlier.metric if earlier else metric,
    )


def _changes(old: Plan, new: Plan, experiments: Mapping[str, Experiment]) -> list[str]:
    """What keeps `new` from resuming `old`. More seeds do not."""
    was, now = ({arm.name: arm for arm in plan.arms} for plan in (old, new))
    if list(was) != list(now):
        return [f"the arms were {list(was)} and are now {list(now)}"]
    if len(new.seeds) < len(old.seeds):
        return [f"seeds was {len(old.seeds)} and is now {len(new.seeds)}"]
    settings, contents = [], []
    for name in was:
        if was[name].space != now[name].space:
            settings.append(f"tune was {was[name].space} and is now {now[name].space}")
        elif was[name].budget != now[name].budget:
            settings.append(f"trials was {was[name].budget} and is now {now[name].budget}")
        settings += changed_settings(was[name].settings, now[name].settings, experiments[name])
        for before, after in zip(was[name].contents, now[name].contents, strict=False):
            contents += changed_contents(before, after)
    if not settings and new.seeds[: len(old.seeds)] != old.seeds:
        return [f"the seeds were {old.seeds} and are now {new.seeds}"]
    # Other settings would explain other contents, so those are named only on their own.
    return list(dict.fromkeys(settings or contents))


def for_one_run(objects: Objects) -> Objects:
    """With its own copy of whatever keeps state, so that no run sees another's."""
    stateful = {key: getattr(objects, key) for key in ("method", "callbacks", "client_callbacks")}
    if make := objects.strategy:  # it may hand out one strategy again and again

        @functools.wraps(make, updated=())
        def copying(**options: Any) -> Any:
            made = make(**options)
            return copy_strategy(made) if made is make(**options) else made

        objects = replace(objects, strategy=make if isinstance(make, type) else copying)
    try:
        return replace(objects, **copy.deepcopy(stateful))
    except Exception as error:
        raise InputError(
            "each run needs its own copy of the callbacks and the method, but copy.deepcopy "
            f"raised {describe(error)}. Have them open files and the like in a hook."
        ) from error


def prepared(what: str, experiment: Experiment, objects: Objects) -> Setup:
    try:
        return prepare(experiment, for_one_run(objects))
    except InputError as error:
        raise InputError(f"{what}: {error}") from error


def _try(arm: Arm, experiment: Experiment, seed: int, objects: Objects) -> Setup:
    what = f"arm {arm.name}, seed {seed}"
    setup = prepared(what, experiment.updated({"seed": seed}), objects)
    if setup.federation.test is None:
        raise InputError(f"{what}: there are no test rows to compare on. Raise data.test_fraction.")
    return setup


def _keep_small(ready: dict[tuple[str, int], Setup], objects: Objects) -> None:
    """Preparing is a share worth saving only of a run that takes little memory."""
    size = 0
    for key, setup in list(ready.items()):
        train, cache = setup.federation.train, objects.data_cache
        own = setup.server.learner.model_dim + len(train.rows) + train.num_clients
        if size + own > _MOST_READY or not (cache and cache.holds(setup.federation)):
            del ready[key]
        else:
            size += own


def _what_pairs(setup: Setup) -> dict[str, Any]:
    model = setup.server.learner.model
    start = hashlib.sha256()
    for parameter in model.parameters():
        start.update(raw_bytes(parameter))
    layers = [type(module).__name__ for module in model.modules()]
    return {
        "split": setup.federation.fingerprint,
        "architecture": (layers, [parameter.shape for parameter in model.parameters()]),
        "initial weights": start.hexdigest(),
    }


def _folder(name: str, taken: list[str]) -> str:
    """One that any file system accepts and, whatever the case, can tell from those `taken`."""
    stem = re.sub(r"[^A-Za-z0-9.=-]+", "_", name)[:_LONGEST_FOLDER].strip("._") or "arm"
    folder, number = stem, 1
    while folder.lower() in map(str.lower, taken):
        number += 1
        folder = f"{stem}_{number}"
    return folder


def output_folder(out: Path | str | None, name: str, resume: bool) -> Path:
    return folders.output_folder(out, f"{name}-comparison", resume)


def check_usable(folder: Path, resume: bool) -> None:
    folders.check_usable(folder, resume, "comparison", PLAN)


@contextmanager
def claiming(
    folder: Path, plan: Plan, experiments: Mapping[str, Experiment], resume: bool
) -> Iterator[Plan]:
    """Gives the plan, with any trials so far. `experiments` has each arm's, as it was asked for."""
    with folders.claiming(folder, resume, "comparison", PLAN):
        if (folder / PLAN).exists():
            if changed := _changes(old := read_plan(folder), plan, experiments):
                raise InputError(
                    f"{folder} cannot resume: {'; '.join(changed)}. Only the reference and the "
                    "target may change, and seeds be added. Put it back, or choose another --out."
                )
            arms = [
                replace(arm, folder=was.folder, trials=was.trials, winner=was.winner)
                for was, arm in zip(old.arms, plan.arms, strict=True)
            ]
            plan = replace(plan, arms=arms)
        yield write_plan(folder, plan)


def write_plan(folder: Path, plan: Plan) -> Plan:
    write_atomically(folder / PLAN, json.dumps({"format": FORMAT, **asdict(plan)}, indent=2) + "\n")
    return plan


def read_plan(folder: Path) -> Plan:
    """Older formats lack the fields that have defaults."""
    file = folder / PLAN
    with reading(file):
        saved = {**json.loads(file.read_bytes())}
        refuse_newer(file, saved.pop("format"), FORMAT)
        saved["data_rules"] = DataRules(saved.get("data_rules") or DataRules.POSITIONAL)
        saved["arms"] = [
            PlannedArm(**arm | {"trials": [Trial(**trial) for trial in arm.get("trials", ())]})
            for arm in saved["arms"]
        ]
        if saved.get("metric") not in (None, *BY_NAME):
            raise ValueError(f"{saved['metric']!r} is no metric")
        return Plan(**saved)
