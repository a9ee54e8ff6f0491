"""Validated, immutable descriptions of optimisers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from itertools import groupby
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import nn

from fedsim.errors import InputError, suggestion
from fedsim.learning.optimizers import steps
from fedsim.learning.optimizers.groups import Group, group_of_each
from fedsim.learning.state import trainable

_RANGES: dict[tuple[str, ...], tuple[str, Callable[[float], bool]]] = {
    ("lr", "weight_decay", "lambda_coef"): ("finite and 0 or more", lambda v: 0 <= v < math.inf),
    ("momentum", "dampening", "alpha", "beta"): ("from 0 to below 1", lambda v: 0 <= v < 1),
    ("epsilon",): ("finite and above 0", lambda v: 0 < v < math.inf),
    ("max_norm_clip", "ratio_max"): ("above 0, or infinite", lambda v: v > 0),
    ("ratio_min",): ("below infinity", lambda v: v < math.inf),
}
_FOR_TORCH_NAME = {"weight_decay": "lambda_coef", "eps": "epsilon"}


@dataclass(frozen=True)
class OptimizerConfig:
    """Its methods are public. What only the package needs is in the functions below."""

    name: ClassVar[str]

    lr: float = 0.001
    params: Sequence[Mapping[str, Any]] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        for each in fields(self):
            if each.name != "params":
                value = _checked(each.name, getattr(self, each.name), each.default)
                object.__setattr__(self, each.name, value)
        if not isinstance(self.params, list | tuple):
            raise InputError(f"params should be a list of groups, not {self.params!r}")
        object.__setattr__(self, "params", tuple(map(Group, self.params)))
        names = [name for group in self.params for name in set(group["params"])]
        if doubled := [name for name in names if names.count(name) > 1]:
            raise InputError(f"params: {doubled[0]!r} is in two groups. Leave it in one")
        if any("max_norm_clip" in group for group in self.params):
            raise InputError("params: max_norm_clip bounds all gradients at once. Move it out")
        _of_groups(self)  # checks each group's settings

    @property
    def defaults(self) -> dict[str, Any]:
        """The settings of a parameter that is in no group."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {k: str(v) if isinstance(v, str) else v for k, v in values.items() if k != "params"}

    def build(self, model: nn.Module) -> torch.optim.Optimizer:
        """A torch optimiser of the model's trainable parameters, in the model's order."""
        configs, parameters = by_parameter(self, model), trainable(model)
        groups = [
            {"params": [parameters[name] for name in names], **config.defaults}
            for config, names in groupby(parameters, configs.__getitem__)
        ]
        return self._optimizer(groups)

    def _optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return steps.ClippingOptimizer(groups, self.defaults, steps.BY_NAME[self.name])


@dataclass(frozen=True)
class SGDConfig(OptimizerConfig):
    """`torch.optim.SGD`."""

    name = "sgd"

    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (not self.momentum or self.dampening):
            raise InputError("nesterov needs a momentum above 0, and no dampening")

    def _optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.SGD(groups, **self.defaults)


@dataclass(frozen=True)
class AdamConfig(OptimizerConfig):
    """Adam with decoupled weight decay, `lambda_coef`. `alpha` and `beta` decay the moments."""

    class DecayMode(StrEnum):
        BEFORE_WEIGHT_UPDATE = "before_weight_update"  # as torch's AdamW
        AFTER_WEIGHT_UPDATE = "after_weight_update"

    name = "adam"

    alpha: float = 0.9
    beta: float = 0.999
    lambda_coef: float = 0.0
    epsilon: float = 1e-8
    max_norm_clip: float = 1.0
    do_bias_correction: bool = True
    weight_decay_mode: DecayMode = DecayMode.BEFORE_WEIGHT_UPDATE


@dataclass(frozen=True)
class LambConfig(OptimizerConfig):
    """Adam's step for each tensor, scaled by the weight's norm over the step's."""

    name = "lamb"

    alpha: float = 0.9
    beta: float = 0.999
    lambda_coef: float = 0.0
    ratio_min: float = -math.inf
    ratio_max: float = math.inf
    epsilon: float = 1e-6
    max_norm_clip: float = 1.0
    do_bias_correction: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ratio_min > self.ratio_max:
            raise InputError("ratio_min must not be above ratio_max")


CONFIGS: dict[str, type[OptimizerConfig]] = {
    kind.name: kind for kind in (SGDConfig, AdamConfig, LambConfig)
}


def from_options(name: str, options: Mapping[str, Any]) -> OptimizerConfig:
    """The configuration of this name. An unknown option gets a suggestion."""
    known = [each.name for each in fields(CONFIGS[name])]
    for key in options:
        if key not in known:
            hint = suggestion(_FOR_TORCH_NAME.get(key, key), known)
            raise InputError(f"{key!r} is not an option of {name}. {hint}")
    return CONFIGS[name](**options)


def by_parameter(config: OptimizerConfig, model: nn.Module) -> dict[str, OptimizerConfig]:
    """For each trainable parameter, a configuration without groups."""
    if not config.params:
        return dict.fromkeys(trainable(model), config)
    places = group_of_each(model, config.params)
    configs = [*_of_groups(config), replace(config, params=())]
    return {name: configs[places.get(p, -1)] for name, p in trainable(model).items()}


def scaled(config: OptimizerConfig, factor: float) -> OptimizerConfig:
    """With every rate, a group's too, multiplied by `factor`."""
    groups = [{**g, "lr": g["lr"] * factor} if "lr" in g else g for g in config.params]
    return replace(config, lr=config.lr * factor, params=groups)


def _of_groups(config: OptimizerConfig) -> list[OptimizerConfig]:
    options = ({**config.defaults, **group, "params": ()} for group in config.params)
    return [from_options(config.name, each) for each in options]


def _checked(key: str, value: Any, default: Any) -> Any:
    if isinstance(default, StrEnum):
        modes = [mode.value for mode in type(default)]
        if isinstance(value, str) and value.lower() in modes:
            return type(default)(value.lower())
        raise InputError(f"{key} should be {' or '.join(map(repr, modes))}, not {value!r}")
    if isinstance(default, bool):
        if isinstance(value, bool):
            return value
        raise InputError(f"{key} should be true or false, not {value!r}")
    words, holds = next(rule for keys, rule in _RANGES.items() if key in keys)
    if isinstance(value, bool) or not isinstance(value, Real) or not holds(float(value)):
        raise InputError(f"{key} should be a number, {words}, not {value!r}")
    return float(value)
