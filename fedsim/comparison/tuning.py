"""Choosing each arm's settings on validation data, by trials that are never shown a test row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedsim.comparison import search
from fedsim.comparison.arms import Arm, check_free, covers, leaves, spelt
from fedsim.comparison.jobs import Job, Pool
from fedsim.comparison.plan import Plan, PlannedArm, prepared, write_plan
from fedsim.comparison.results import find_run
from fedsim.comparison.search import Space, Trial
from fedsim.errors import InputError
from fedsim.experiment import Experiment, loader
from fedsim.experiment.loader import Settings
from fedsim.preparation.data import calls_code
from fedsim.preparation.objects import Objects
from fedsim.results.metrics import Metric
from fedsim.results.run import COMPLETE

SEED_OFFSET = 1_000_000  # from the first run's seed to the trials'
VALIDATION_FRACTION = 0.2  # for trials, where the experiment has no validation rows

# Tuning would pick the easiest rows, or the weakest guarantee.
_FIXED = ("data", "baseline", "faults", "privacy")
_FREE = (
    *("data.augment", "data.normalize", "data.image_size"),
    *("privacy.clip", "privacy.microbatch_size", "privacy.count_noise"),
)


@dataclass(frozen=True)
class Tuning:
    """One arm's."""

    space: Space
    budget: int
    experiment: Experiment  # of its trials, but for their own settings


def plan_tuning(
    design: Sequence[tuple[Arm, Experiment]],
    space: Space,
    trials: int | None,
    seeds: Sequence[int],
    objects: Objects,
) -> tuple[list[tuple[Arm, Experiment]], dict[str, Tuning]]:
    """The design, with its split fixed if need be, and each arm's tuning. Bad input ends here."""
    _check_keys(space, [arm for arm, _ in design])
    if (seed := (seeds[0] + SEED_OFFSET) % 2**63) in seeds:
        raise InputError(f"seeds: tuning's trials use {seed}, so it is not fresh. Leave it out.")
    filled, validated, moves_test = {}, set(), False
    for arm, experiment in design:
        setup = prepared(f"arm {arm.name}", experiment.updated({"seed": seeds[0]}), objects)
        filled[arm.name] = dict(leaves(setup.experiment.model_dump(exclude_none=True)))
        validated |= {arm.name} if setup.federation.validation else set()
        moves_test |= "test" not in setup.federation.separate or calls_code(experiment.data)
    if moves_test:  # or the rows that one seed tunes on would be another's test rows
        design = [
            (arm, each if each.data.seed is not None else each.updated({"data.seed": seeds[0]}))
            for arm, each in design
        ]

    tunings = {}
    for arm, experiment in design:
        own = {key: values for key, values in space.items() if _has(arm, key, filled)}
        fraction = (
            {} if arm.name in validated else {"data.validation_fraction": VALIDATION_FRACTION}
        )
        base = experiment.updated({"seed": seed, **fraction})
        for settings in search.extremes(own):
            _check_trial(arm, base, settings, objects)
        tunings[arm.name] = Tuning(own, search.budget(own, trials), base)
    if unused := [key for key in space if not any(key in each.space for each in tunings.values())]:
        raise InputError(f"tune {unused[0]}: no arm has a use for it.")
    return list(design), tunings


def _check_keys(space: Space, arms: Sequence[Arm]) -> None:
    for key in space:
        if any(covers(fixed, key) for fixed in _FIXED) and key not in _FREE:
            raise InputError(
                f"tune {key}: this sets the problem, so it cannot be tuned. Try --vary. Of data "
                f"and privacy, these can be: {', '.join(_FREE)}."
            )
        for arm in arms:
            # A named arm is known by what it picks, such as a method, and not by its numbers.
            picked = [k for k, v in arm.overrides.items() if isinstance(v, str)]
            named = [*arm.variant, *picked]
            check_free(f"tune {key}", key, [*named, *(f"{k}.name" for k in named)])


def _has(arm: Arm, key: str, filled: Mapping[str, Settings]) -> bool:
    """An option of one method is tuned where that method is. A key that none has set is for all."""
    holders = [name for name, keys in filled.items() if any(covers(key, k) for k in keys)]
    is_option = key.count(".") > 1 and not key.endswith(".name")
    is_private = any(covers("privacy", known) for known in filled[arm.name])
    if not arm.uses(key) or (covers("privacy", key) and not is_private):
        return False
    return arm.name in holders or not (is_option and holders)


def _check_trial(arm: Arm, base: Experiment, settings: Settings, objects: Objects) -> None:
    what = f"arm {arm.name}, trial with {_spelt(settings)}, which sees no test rows"
    try:
        experiment = with_settings(base, settings)
    except InputError as error:
        raise InputError(f"arm {arm.name}, tune {_spelt(settings)}: {error}") from None
    if not prepared(what, experiment, replace(objects, hides_test=True)).federation.validation:
        raise InputError(f"{what}: there are no validation rows. Raise data.validation_fraction.")


def with_settings(experiment: Experiment, settings: Settings) -> Experiment:
    return experiment.updated({k: loader.anchored(k, v, Path.cwd()) for k, v in settings.items()})


def with_tuning(plan: Plan, tunings: Mapping[str, Tuning]) -> Plan:
    if not tunings:
        return plan
    own = [tunings[arm.name] for arm in plan.arms]
    arms = [replace(a, space=t.space, budget=t.budget) for a, t in zip(plan.arms, own, strict=True)]
    return replace(plan, arms=arms, trial_seed=own[0].experiment.seed)


def run_trials(plan: Plan, tunings: Mapping[str, Tuning], folder: Path, pool: Pool) -> Plan:
    """Run the trials that the plan lacks, and give it its winners. A choice, once made, stands."""
    trials = {arm.name: list(arm.trials) for arm in plan.arms}
    open_arms = [arm for arm in plan.arms if arm.winner is None and arm.budget]
    total, tried = sum(arm.budget for arm in open_arms), set[Path]()
    winners, metric = {arm.name: arm.winner for arm in plan.arms}, plan.ranked_by

    def saved() -> Plan:
        arms = [
            replace(arm, trials=trials[arm.name], winner=winners[arm.name]) for arm in plan.arms
        ]
        return write_plan(folder, replace(plan, arms=arms))

    while True:
        places: dict[Path, tuple[str, int]] = {}
        jobs = []
        for arm in open_arms:
            for number in _due(arm, tunings[arm.name], trials[arm.name], tried, metric.is_error):
                settings, home = (
                    trials[arm.name][number].settings,
                    folder / arm.trial_folder(number),
                )
                name = f"{arm.name}, trial {number} ({_spelt(settings)})"
                experiment = with_settings(tunings[arm.name].experiment, settings)
                jobs.append(Job(name, experiment, home, is_trial=True))
                places[home] = arm.name, number
                tried.add(arm.trial_folder(number))
        if not jobs:
            break
        saved()
        for job in pool.run(
            jobs, sum(len(trials[arm.name]) for arm in open_arms) - len(jobs), total
        ):
            name, number = places[job.folder]
            trials[name][number] = _scored(trials[name][number], job.folder, metric)
            saved()
    for arm in open_arms:
        winners[arm.name] = search.best(trials[arm.name], metric.is_error)
    return saved()


def _due(
    arm: PlannedArm, tuning: Tuning, trials: list[Trial], tried: set[Path], is_error: bool
) -> list[int]:
    """Those that an earlier command left or, once there are none, new ones, added to `trials`."""
    left = [
        number
        for number, trial in enumerate(trials)
        if not trial.has_ended and arm.trial_folder(number) not in tried
    ]
    if left:
        return left
    first, seed = len(trials), tuning.experiment.seed
    trials += map(Trial, search.propose(tuning.space, tuning.budget, trials, is_error, seed))
    return list(range(first, len(trials)))


def _scored(trial: Trial, folder: Path, metric: Metric) -> Trial:
    summary: dict[str, Any] = run.summary if (run := find_run(folder)) else {}
    if (status := summary.get("status")) not in COMPLETE:
        return Trial(trial.settings, "diverged" if status == "diverged" else "failed")
    score = summary[f"validation_{metric.name}"]
    return Trial(trial.settings, summary["status"], score, summary["validation_loss"])


def _spelt(settings: Settings) -> str:
    return ", ".join(f"{key}={spelt(value)}" for key, value in settings.items())
