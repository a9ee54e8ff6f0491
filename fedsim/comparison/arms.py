"""The arms of a comparison: what each is called, and the experiment that it runs."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from fedsim.errors import InputError, suggestion
from fedsim.experiment import Experiment, loader
from fedsim.experiment.loader import Settings
from fedsim.preparation.baselines import FEDERATING

PLAIN, CLIPPING, FEDERATED = "plain", "clipping", "federated"
BASELINES = POOLED, ALONE = "pooled", "alone"
_PRIVATE = "private"  # in [compare], every arm that clips, with noise or without
_BUDGET = ("privacy.epsilon", "privacy.noise_multiplier")
_UNUSED = {PLAIN: ("privacy",), **dict.fromkeys(BASELINES, ("privacy", *FEDERATING))}
_RESERVED = {"seed": "Every arm runs the same seeds: see --seeds.", "compare": "Remove it."}


@dataclass(frozen=True)
class Arm:
    """A treatment, such as `plain` or `epsilon-3`, of a variant, such as `data.alpha=0.1`."""

    treatment: str  # empty where privacy is left as the experiment has it
    variant: Settings

    @property
    def labels(self) -> list[str]:
        return [f"{key}={spelt(value)}" for key, value in self.variant.items()]

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.treatment, *self.labels]))

    def reference(self, arms: Sequence["Arm"]) -> "Arm":
        """What this arm is measured against: its plain arm, or else the first of `arms`."""
        plain = (arm for arm in arms if arm.treatment == PLAIN)
        if self.treatment in BASELINES:
            return next(
                (a for a in plain if Arm(self.treatment, a.variant).trimmed() == self), arms[0]
            )
        own = Arm(PLAIN, self.variant).trimmed()
        return own if own in plain else arms[0]

    def trimmed(self) -> "Arm":
        """Without the varied keys that its treatment has no use for, so that it runs only once."""
        unused = _UNUSED.get(self.treatment, ())
        used = {k: v for k, v in self.variant.items() if not any(_covers(u, k) for u in unused)}
        return Arm(self.treatment, used)


def spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def design(
    experiment: Experiment,
    epsilons: Iterable[float] | None,
    vary: Mapping[str, Iterable[Any]],
    baselines: Iterable[str] | None = None,
) -> list[tuple[Arm, Experiment]]:
    """Every treatment of every variant, and then the baselines."""
    beside = _baselines(experiment, baselines)
    treatments = _treatments(experiment, epsilons, bool(vary), bool(beside))
    fixed = [*(() if "" in treatments else _BUDGET), *["baseline"] * bool(beside)]
    for key in vary:
        _check_free(f"vary {key}", key, fixed)
    variants = list(_variants(vary))
    arms = [
        Arm(treatment, variant).trimmed()
        for group in (treatments, beside)
        for variant in variants
        for treatment in group
    ]
    arms = list({arm.name: arm for arm in arms}.values())
    treatments |= beside

    tables = experiment.compare or {}
    selectors = {arm.name: _selectors(arm, experiment) for arm in arms}
    known = dict.fromkeys(itertools.chain(*selectors.values()))
    for name in tables:
        if name not in known:
            raise InputError(f"compare.{name}: this names no arm. {suggestion(name, known)}")

    designed = []
    for arm in arms:
        overrides = {k: loader.anchored(k, v, Path.cwd()) for k, v in arm.variant.items()}
        for name in selectors[arm.name]:
            overrides |= _overrides(arm, name, tables.get(name, {}), fixed)
        try:
            overrides |= {**treatments[arm.treatment], "compare": None}
            designed.append((arm, experiment.updated(overrides)))
        except InputError as error:
            raise InputError(f"arm {arm.name}: {error}") from None
    return designed


def placeholder_budget(file: Path, overrides: Settings, epsilons: Any) -> Settings:
    """An override with which a [privacy] table that leaves its budget to `epsilons` will load."""
    privacy = loader.overridden(loader.read(file), overrides).get("privacy")
    if epsilons is None or not isinstance(privacy, dict) or "noise_multiplier" in privacy:
        return {}
    return {} if "epsilon" in privacy else {"privacy.epsilon": 1.0}  # every arm replaces it


def _baselines(experiment: Experiment, given: Iterable[str] | None) -> dict[str, Settings]:
    if given is None:
        return {}
    names = _distinct("baselines", given)
    for name in names:
        if name not in BASELINES:
            raise InputError(f"baselines: there is no {name!r}. {suggestion(str(name), BASELINES)}")
    if experiment.baseline:
        raise InputError("baseline: with it, no arm would be federated. Remove the key.")
    return {name: {"baseline": name, "privacy": None} for name in names}


def _treatments(
    experiment: Experiment, epsilons: Iterable[float] | None, is_varied: bool, has_baselines: bool
) -> dict[str, Settings]:
    """Each one's name and overrides."""
    if epsilons is None and is_varied:
        return {"": {}}
    if (privacy := experiment.privacy) is None:
        if epsilons is None and has_baselines:
            return {FEDERATED: {}}
        needs = "use --vary or --baselines, or add one" if epsilons is None else "add one"
        raise InputError(
            "there is no [privacy] table to say what an epsilon should protect. To compare, "
            f"{needs}, or pass --set privacy.level=sample (or client, or local) with --epsilon."
        )
    treatments = {PLAIN: {"privacy": None}, CLIPPING: _budget(noise_multiplier=0.0)}
    if epsilons is not None:
        return treatments | {f"epsilon-{_exact(e)}": _budget(e) for e in _checked(epsilons)}
    if privacy.epsilon is not None:
        return treatments | {f"epsilon-{_exact(privacy.epsilon)}": {}}
    if privacy.noise_multiplier:
        return treatments | {f"noise-{_exact(privacy.noise_multiplier)}": {}}
    return treatments


def _budget(epsilon: float | None = None, noise_multiplier: float | None = None) -> Settings:
    budget = dict(zip(_BUDGET, (epsilon, noise_multiplier), strict=True))
    return budget | {"privacy.calibrated_for": None}


def _exact(number: float) -> str:
    return repr(float(number)).removesuffix(".0")


def _checked(epsilons: Iterable[float]) -> list[float]:
    values = _distinct("epsilons", epsilons)
    for value in values:
        if (
            isinstance(value, bool)
            or not isinstance(value, Real)
            or not 0 < float(value) < math.inf
        ):
            raise InputError(f"epsilons: each should be a finite number above 0, not {value!r}.")
    return [float(value) for value in values]


def _variants(vary: Mapping[str, Iterable[Any]]) -> Iterator[Settings]:
    choices = [_distinct(f"vary {key}", values) for key, values in vary.items()]
    for values in itertools.product(*choices):
        yield dict(zip(vary, values, strict=True))


def _distinct(what: str, given: Any) -> list[Any]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    values = (
        list(given.tolist() if is_list and hasattr(given, "tolist") else given) if is_list else []
    )
    if not values:
        raise InputError(f"{what}: should be a list of one value or more, not {given!r}.")
    spellings = Counter(_exact(v) if type(v) is float else spelt(v) for v in values)
    if repeated := [spelling for spelling, times in spellings.items() if times > 1]:
        raise InputError(f"{what}: {repeated[0]} is given twice.")
    return values


def _selectors(arm: Arm, experiment: Experiment) -> list[str]:
    """The names in [compare] that reach this arm. The narrowest is last, and wins."""
    settings = loader.overridden(experiment.model_dump(), arm.variant)
    is_private = arm.treatment not in _UNUSED and settings.get("privacy") is not None
    names = [_PRIVATE if is_private else PLAIN, *arm.labels, arm.treatment, arm.name]
    return list(dict.fromkeys(filter(None, names)))


def _overrides(arm: Arm, selector: str, table: Settings, fixed: list[str]) -> Settings:
    overrides = dict(_leaves(table))
    named = [*arm.variant, *(f"{key}.name" for key in arm.variant)]
    for key in overrides:
        where = f"compare.{selector}.{key}"
        _check_free(where, key, [*named, *fixed])
        is_own = selector in (PLAIN, arm.treatment, arm.name)
        if arm.treatment in (*_UNUSED, FEDERATED) and is_own and _covers("privacy", key):
            raise InputError(
                f"{where}: the {arm.treatment} arm has no privacy. Move it to [compare.private]."
            )
    return overrides


def _leaves(table: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Tables merge key by key. A quoted, dotted key replaces what it names, as `--set` does."""
    for key, value in table.items():
        if isinstance(value, dict) and value and "." not in key:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _check_free(where: str, key: str, taken: Iterable[str]) -> None:
    """An arm's name must stay true of what it runs."""
    if cure := _RESERVED.get(key.partition(".")[0]):
        raise InputError(f"{where}: this cannot differ between arms. {cure}")
    for other in taken:
        if _covers(key, other):
            raise InputError(f"{where}: the arm's name already fixes {other}. Remove one of them.")


def _covers(key: str, other: str) -> bool:
    return f"{other}.".startswith(f"{key}.")
