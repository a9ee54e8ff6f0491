"""What a comparison will run, and the folder that keeps that plan.

Making the plan tries every arm and seed, so bad input ends here.
"""

import copy
import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fedsim.comparison.arms import Arm
from fedsim.data.rules import DataRules
from fedsim.errors import InputError, describe, refuse_newer
from fedsim.experiment import Experiment
from fedsim.files import reading, write_atomically
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import Setup, prepare
from fedsim.results import folder as folders
from fedsim.rounds.strategy_adapter import copy_strategy
from fedsim.simulation.identity import changed_contents, changed_settings, identify
from fedsim.tensors import raw_bytes

FORMAT = 1
PLAN = Path("comparison.json")

_LONGEST_FOLDER = 80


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

    def run_folder(self, seed: int) -> Path:
        return Path(self.folder, f"seed-{seed}")


@dataclass(frozen=True)
class Plan:
    seeds: list[int]
    arms: list[PlannedArm]
    data_rules: DataRules | None = None


def make_plan(design: Sequence[tuple[Arm, Experiment]], seeds: range, objects: Objects) -> Plan:
    arms = [arm for arm, _ in design]
    trials = {
        arm.name: [_try(arm, experiment, seed, objects) for seed in seeds]
        for arm, experiment in design
    }
    if len({trial["is_regression"] for own in trials.values() for trial in own}) > 1:
        raise InputError("some arms predict numbers and others classes. Compare each kind apart.")
    planned: list[PlannedArm] = []
    for arm in arms:
        own, reference = trials[arm.name], arm.reference(arms).name
        unshared = [
            what
            for ours, theirs in zip(own, trials[reference], strict=True)
            for what, digest in ours["shared"].items()
            if digest != theirs["shared"][what]
        ]
        planned.append(
            PlannedArm(
                name=arm.name,
                treatment=arm.treatment,
                variant=json.loads(json.dumps(arm.variant, default=str)),
                folder=_folder(arm.name, [earlier.folder for earlier in planned]),
                reference=reference,
                unshared=list(dict.fromkeys(unshared)),
                settings=own[0]["settings"],
                contents=[trial["contents"] for trial in own],
            )
        )
    return Plan(list(seeds), planned, objects.data_rules)


def _changes(old: Plan, new: Plan, experiments: Mapping[str, Experiment]) -> list[str]:
    """What keeps `new` from resuming `old`. More seeds do not."""
    was, now = ({arm.name: arm for arm in plan.arms} for plan in (old, new))
    if list(was) != list(now):
        return [f"the arms were {list(was)} and are now {list(now)}"]
    if len(new.seeds) < len(old.seeds):
        return [f"seeds was {len(old.seeds)} and is now {len(new.seeds)}"]
    settings, contents = [], []
    for name in was:
        settings += changed_settings(was[name].settings, now[name].settings, experiments[name])
        for before, after in zip(was[name].contents, now[name].contents, strict=False):
            contents += changed_contents(before, after)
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


def _try(arm: Arm, experiment: Experiment, seed: int, objects: Objects) -> dict[str, Any]:
    """Only digests are kept, so that one copy of the data is in memory at a time."""
    try:
        setup = prepare(experiment.updated({"seed": seed}), for_one_run(objects))
        if setup.federation.test is None:
            raise InputError("there are no test rows to compare on. Raise data.test_fraction.")
    except InputError as error:
        raise InputError(f"arm {arm.name}, seed {seed}: {error}") from error
    is_regression = setup.federation.target.kind == "number"
    return identify(setup) | {"shared": _what_pairs(setup), "is_regression": is_regression}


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
    stem = re.sub(r"[^A-Za-z0-9.=-]+", "_", name)[:_LONGEST_FOLDER].strip("._")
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
) -> Iterator[None]:
    """`experiments` has each arm's, as it was asked for."""
    with folders.claiming(folder, resume, "comparison", PLAN):
        if (folder / PLAN).exists() and (changed := _changes(read_plan(folder), plan, experiments)):
            raise InputError(
                f"{folder} cannot resume: {'; '.join(changed)}. Only the number of seeds may "
                "change, upwards. Put it back, or choose another --out."
            )
        text = json.dumps({"format": FORMAT, **asdict(plan)}, indent=2)
        write_atomically(folder / PLAN, text + "\n")
        yield


def read_plan(folder: Path) -> Plan:
    file = folder / PLAN
    with reading(file):
        saved = json.loads(file.read_bytes())
        refuse_newer(file, saved["format"], FORMAT)
        rules = DataRules(saved.get("data_rules") or DataRules.POSITIONAL)
        return Plan(saved["seeds"], [PlannedArm(**arm) for arm in saved["arms"]], rules)
