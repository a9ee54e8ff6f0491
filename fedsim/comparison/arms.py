"""The arms of a comparison: what each is called, and the experiment that it runs."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor

from fedsim import limits
from fedsim.errors import InputError, suggestion
from fedsim.experiment import Experiment, loader
from fedsim.experiment.loader import Settings
from fedsim.preparation.baselines import FEDERATING

PLAIN, CLIPPING, FEDERATED = "plain", "clipping", "federated"
BASELINES = POOLED, ALONE = "pooled", "alone"
_PRIVATE = "private"  # in [compare], every arm that clips, with noise or without
_BUDGET = ("privacy.epsilon", "privacy.noise_multiplier")
_UNUSED = {PLAIN: ("privacy",), **dict.fromkeys(BASELINES, ("privacy", *FEDERATING))}
_RESERVED = {
    "seed": "Every arm runs the same seeds: see --seeds.",
    **dict.fromkeys(["arms", "compare"], "Remove it."),
}


@dataclass(frozen=True)
class Arm:
    """A treatment, such as `plain` or `epsilon-3`, of a variant, such as `data.alpha=0.1`."""

    treatment: str  # empty where privacy is left as the experiment has it
    variant: Settings
    named: str = ""  # its table in [arms], if it has one
    overrides: Settings = field(default_factory=dict)  # that table's, by dotted key

    @property
    def labels(self) -> list[str]:
        return [f"{key}={spelt(value)}" for key, value in self.variant.items()]

    @property
    def parts(self) -> list[str]:
        return list(filter(None, [self.treatment, self.named, *self.labels]))

    @property
    def name(self) -> str:
        return ", ".join(self.parts)

    def reference(self, arms: Sequence["Arm"], asked: str | None = None) -> "Arm":
        """What this arm is measured against: the most alike of those that `asked` names."""
        asked = asked or default_reference(arms)
        known = dict.fromkeys(name for arm in arms for name in (arm.name, *arm.parts))
        if asked not in known:
            raise InputError(
                f"reference: there is no arm {asked!r}. {suggestion(str(asked), known)}"
            )
        named = (arm for arm in arms if asked in (arm.name, *arm.parts))
        return min(named, key=lambda arm: len({*arm.parts} ^ {*self.parts}))

    def uses(self, key: str) -> bool:
        return not any(covers(unused, key) for unused in _UNUSED.get(self.treatment, ()))

    def trimmed(self) -> "Arm":
        """Without what its treatment has no use for, so that it runs only once."""
        variant = {key: value for key, value in self.variant.items() if self.uses(key)}
        overrides = {key: value for key, value in self.overrides.items() if self.uses(key)}
        is_named = overrides or not (self.overrides or self.treatment in BASELINES)
        return Arm(self.treatment, variant, self.named if is_named else "", overrides)


def default_reference(arms: Sequence[Arm]) -> str:
    first = arms[0]
    return PLAIN if first.treatment == PLAIN else first.named or first.name


def spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def short_keys(keys: Iterable[str]) -> dict[str, str]:
    """The last word of each, where that is enough to tell it from the others."""
    ends = {key: key.removesuffix(".name").rpartition(".")[2] for key in keys}
    return {key: end if [*ends.values()].count(end) == 1 else key for key, end in ends.items()}


def design(
    experiment: Experiment,
    epsilons: Iterable[float] | None,
    vary: Mapping[str, Iterable[Any]],
    baselines: Iterable[str] | None = None,
    is_tuned: bool = False,
) -> list[tuple[Arm, Experiment]]:
    """Every treatment of every named arm and variant, and then the baselines."""
    named = {name: dict(leaves(table)) for name, table in (experiment.arms or {}).items()}
    if any(not name.strip() for name in named):
        raise InputError("arms: one has no name.")
    beside = _baselines(experiment, baselines)
    treatments = _treatments(experiment, epsilons, bool(vary or named), bool(beside) or is_tuned)
    fixed = [*(() if "" in treatments else _BUDGET), *["baseline"] * bool(beside)]
    for key in vary:
        check_free(f"vary {key}", key, fixed)
    variants = list(itertools.islice(_variants(vary), limits.ARMS + 1))
    count = len(variants) * len(treatments) * max(len(named), 1)
    limits.check("arms", count, limits.ARMS, "or more arms", "Vary fewer keys or values.")
    by_name: dict[str, Arm] = {}
    for group, variant, name in itertools.product((treatments, beside), variants, named or [""]):
        for treatment in group:
            arm = Arm(treatment, variant, name, named.get(name, {})).trimmed()
            if by_name.setdefault(arm.name, arm).parts != arm.parts or name in beside:
                raise InputError(f"arms: two would be called {name or arm.name!r}. Rename one.")
    arms = list(by_name.values())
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
        broad, *narrow = selectors[arm.name]
        overrides |= _overrides(arm, broad, tables.get(broad, {}), fixed)
        for key, value in arm.overrides.items():
            check_free(f"arms.{arm.named}.{key}", key, [*_stated(arm), *fixed])
            overrides[key] = value
        for name in narrow:
            overrides |= _overrides(arm, name, tables.get(name, {}), fixed)
        try:
            overrides |= {**treatments[arm.treatment], "arms": None, "compare": None}
            designed.append((arm, experiment.updated(overrides)))
        except InputError as error:
            raise InputError(f"arm {arm.name}: {error}") from None
    every = experiment, *(own for _, own in designed)
    if any(each.privacy and each.privacy.statistics_epsilon for each in every):
        return [(arm, _with_scales(own)) for arm, own in designed]
    return designed


def _with_scales(own: Experiment) -> Experiment:
    """An arm without privacy learns exactly the scales that the private ones find with noise."""
    if own.privacy or not own.data.schema or own.data.normalize or own.data.learn_scales is False:
        return own
    return own.updated({"data.learn_scales": True})


def placeholder_budget(file: Path, overrides: Settings, epsilons: Any) -> Settings:
    """An override with which a [privacy] table that leaves its budget to `epsilons` will load."""
    privacy = loader.overridden(loader.read(file), overrides).get("privacy")
    if epsilons is None or not isinstance(privacy, dict) or "noise_multiplier" in privacy:
        return {}
    return {} if "epsilon" in privacy else {"privacy.epsilon": 1.0}  # every arm replaces it


def _baselines(experiment: Experiment, given: Iterable[str] | None) -> dict[str, Settings]:
    if given is None:
        return {}
    names = distinct("baselines", given)
    for name in names:
        if name not in BASELINES:
            raise InputError(f"baselines: there is no {name!r}. {suggestion(str(name), BASELINES)}")
    if experiment.baseline:
        raise InputError("baseline: with it, no arm would be federated. Remove the key.")
    return {name: {"baseline": name, "privacy": None} for name in names}


def _treatments(
    experiment: Experiment, epsilons: Iterable[float] | None, is_varied: bool, may_be_one: bool
) -> dict[str, Settings]:
    """Each one's name and overrides."""
    if epsilons is None and is_varied:
        return {"": {}}
    has_levels = any("privacy.level" in dict(leaves(t)) for t in (experiment.arms or {}).values())
    if (privacy := experiment.privacy) is None and not has_levels:
        if epsilons is None and may_be_one:
            return {FEDERATED: {}}
        needs = (
            "use --vary or --baselines, name some [arms], or add one"
            if epsilons is None
            else "add one"
        )
        raise InputError(
            "there is no [privacy] table to say what an epsilon should protect. To compare, "
            f"{needs}, or pass --set privacy.level=sample (or client, or local) with --epsilon."
        )
    treatments = {PLAIN: {"privacy": None}, CLIPPING: _budget(noise_multiplier=0.0)}
    if epsilons is not None:
        return treatments | {f"epsilon-{_exact(e)}": _budget(e) for e in _checked(epsilons)}
    assert privacy is not None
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
    values = distinct("epsilons", epsilons)
    for value in values:
        if (
            isinstance(value, bool)
            or not isinstance(value, Real)
            or not 0 < float(value) < math.inf
        ):
            raise InputError(f"epsilons: each should be a finite number above 0, not {value!r}.")
    return [float(value) for value in values]


def _variants(vary: Mapping[str, Iterable[Any]]) -> Iterator[Settings]:
    choices = [distinct(f"vary {key}", values) for key, values in vary.items()]
    for values in itertools.product(*choices):
        yield dict(zip(vary, values, strict=True))


def distinct(what: str, given: Any) -> list[Any]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    listed = given.tolist() if isinstance(given, Tensor) else given
    values = list(itertools.islice(listed, limits.ARMS + 1)) if is_list else []
    limits.check(what, len(values), limits.ARMS, "or more values")
    values = loader.without_numpy(values)
    if not values:
        raise InputError(f"{what}: should be a list of one value or more, not {given!r}.")
    spellings = Counter(_exact(v) if type(v) is float else spelt(v) for v in values)
    if repeated := [spelling for spelling, times in spellings.items() if times > 1]:
        raise InputError(f"{what}: {repeated[0]} is given twice.")
    return values


def _selectors(arm: Arm, experiment: Experiment) -> list[str]:
    """The names in [compare] that reach this arm. The narrowest is last, and wins."""
    settings = loader.overridden(experiment.model_dump(), arm.variant | arm.overrides)
    is_private = arm.treatment not in _UNUSED and settings.get("privacy") not in (None, "none")
    names = [_PRIVATE if is_private else PLAIN, arm.named, *arm.labels, arm.treatment, arm.name]
    return list(dict.fromkeys(filter(None, names)))


def _overrides(arm: Arm, selector: str, table: Settings, fixed: list[str]) -> Settings:
    overrides = dict(leaves(table))
    for key in overrides:
        where = f"compare.{selector}.{key}"
        check_free(where, key, [*_stated(arm), *fixed])
        is_own = selector in (PLAIN, arm.treatment, arm.name)
        if arm.treatment in (*_UNUSED, FEDERATED) and is_own and covers("privacy", key):
            raise InputError(
                f"{where}: the {arm.treatment} arm has no privacy. Move it to [compare.private]."
            )
    return overrides


def _stated(arm: Arm) -> list[str]:
    """The keys whose values its name states."""
    return [*arm.variant, *(f"{key}.name" for key in arm.variant)]


def leaves(table: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Tables merge key by key. A quoted, dotted key replaces what it names, as `--set` does."""
    for key, value in table.items():
        if isinstance(value, dict) and value and "." not in key:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def check_free(where: str, key: str, taken: Iterable[str]) -> None:
    """An arm's name must stay true of what it runs."""
    if cure := _RESERVED.get(key.partition(".")[0]):
        raise InputError(f"{where}: this cannot differ between arms. {cure}")
    for other in taken:
        if covers(key, other):
            raise InputError(f"{where}: the arm's name already fixes {other}. Remove one of them.")


def covers(key: str, other: str) -> bool:
    return f"{other}.".startswith(f"{key}.")
