"""Optimisers: validated, immutable configurations, and the arithmetic of their steps.

A step function serves many copies of a parameter at once, so both engines take the same steps. Its
`values` and `gradient` are `[copies, ...]`, and `values` changes in place. `state` starts empty,
and is carried from step to step. Later steps may cover only the first few copies.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from enum import StrEnum
from itertools import groupby
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fedsim.errors import InputError, suggestion
from fedsim.learning.state import trainable

Settings = Mapping[str, Any]
Step = Callable[[Tensor, Tensor, dict[str, Any], Settings], None]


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
            if each.name != "params" and each.default is not MISSING:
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
        return ClippingOptimizer(groups, self.defaults, STEPS[self.name])

    def _with(self, options: Mapping[str, Any]) -> "OptimizerConfig":
        return from_options(self.name, options)

    def _stacked_step(self) -> Step | None:
        return STEPS[self.name]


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

    def effective_steps(self, steps: int) -> float:
        """How far so many steps on a constant gradient move a weight, in steps of plain SGD."""
        velocity, total = 1.0, 0.0
        for _ in range(steps):
            total += 1 + self.momentum * velocity if self.nesterov else velocity
            if self.momentum:
                velocity = self.momentum * velocity + 1 - self.dampening
        return total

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
    places = _group_of_each(model, config.params)
    configs = [*_of_groups(config), replace(config, params=())]
    return {name: configs[places.get(p, -1)] for name, p in trainable(model).items()}


def can_stack(config: OptimizerConfig) -> bool:
    return config._stacked_step() is not None


def step_of(config: OptimizerConfig) -> Step:
    step = config._stacked_step()
    assert step is not None
    return step


def scaled(config: OptimizerConfig, factor: float) -> OptimizerConfig:
    """With every rate, a group's too, multiplied by `factor`."""
    groups = [{**g, "lr": g["lr"] * factor} if "lr" in g else g for g in config.params]
    return replace(config, lr=config.lr * factor, params=groups)


def _of_groups(config: OptimizerConfig) -> list[OptimizerConfig]:
    options = ({**config.defaults, **group, "params": ()} for group in config.params)
    return [config._with(each) for each in options]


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


class Group(Mapping[str, Any]):
    """`params`, a tuple of names, and the settings that they get. It cannot be changed."""

    def __init__(self, given: Any) -> None:
        names = given.get("params") if isinstance(given, Mapping) else None
        if not (isinstance(names, list | tuple) and names and all(type(n) is str for n in names)):
            raise InputError(
                f'params: a group looks like {{"params": ["fc1.weight"], "lr": 0.1}}, not {given!r}'
            )
        self._items = {**given, "params": tuple(names)}

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def _matching(model: nn.Module, name: str) -> list[nn.Parameter]:
    """The parameter of this name, or all those in the module of this name."""
    known = dict(model.named_parameters(remove_duplicate=False))
    found = [p for own, p in known.items() if f"{own}.".startswith(f"{name}.")]
    if not found:
        raise InputError(f"{name!r} matches no parameter. {suggestion(name, known)}")
    return found


def _group_of_each(
    model: nn.Module, groups: Sequence[Mapping[str, Any]]
) -> dict[nn.Parameter, int]:
    """For each parameter that is in a group, that group's place in the list."""
    places: dict[nn.Parameter, int] = {}
    for place, group in enumerate(groups):
        for name in group["params"]:
            for parameter in _matching(model, name):
                if places.setdefault(parameter, place) != place:
                    raise InputError(f"{name!r} is in two groups. Leave it in one.")
    return places


# Steps


def sgd(values: Tensor, gradient: Tensor, state: dict[str, Any], settings: Settings) -> None:
    """As `torch.optim.SGD`."""
    if decay := settings["weight_decay"]:
        gradient = gradient.add(values, alpha=decay)
    if momentum := settings["momentum"]:
        if state:
            velocity = state["velocity"][: len(values)]
            velocity.mul_(momentum).add_(gradient, alpha=1 - settings["dampening"])
        else:
            velocity = state["velocity"] = gradient.clone(memory_format=torch.contiguous_format)
        gradient = gradient.add(velocity, alpha=momentum) if settings["nesterov"] else velocity
    values.add_(gradient, alpha=-settings["lr"])


def adam(values: Tensor, gradient: Tensor, state: dict[str, Any], settings: Settings) -> None:
    mean, deviation, correction = _moments(gradient, state, settings)
    kept = 1 - settings["lr"] * settings["lambda_coef"]
    decays_first = settings["weight_decay_mode"] == "before_weight_update"
    if kept != 1 and decays_first:
        values.mul_(kept)
    values.addcdiv_(mean, deviation, value=-settings["lr"] * correction)
    if kept != 1 and not decays_first:
        values.mul_(kept)


def lamb(values: Tensor, gradient: Tensor, state: dict[str, Any], settings: Settings) -> None:
    """You et al., arXiv 1904.00962. Where either norm is zero, their ratio counts as one."""
    mean, deviation, correction = _moments(gradient, state, settings)
    step = torch.div(mean, deviation, out=deviation).mul_(correction)
    step.add_(values, alpha=settings["lambda_coef"])
    weight_norm, step_norm = (t.reshape(len(t), -1).norm(dim=1) for t in (values, step))
    ratio = torch.where((weight_norm > 0) & (step_norm > 0), weight_norm / step_norm, 1)
    ratio = ratio.clamp(settings["ratio_min"], settings["ratio_max"])
    values.addcmul_(step, ratio.view(-1, *[1] * (step.ndim - 1)), value=-settings["lr"])


STEPS: dict[str, Step] = {"sgd": sgd, "adam": adam, "lamb": lamb}


def _moments(
    gradient: Tensor, state: dict[str, Any], settings: Settings
) -> tuple[Tensor, Tensor, float]:
    """Adam's direction is the first over the second, times the third."""
    if not state:
        zeros = gradient.new_zeros
        state.update(count=0, mean=zeros(gradient.shape), square=zeros(gradient.shape))
    state["count"] += 1
    alpha, beta = settings["alpha"], settings["beta"]
    mean = state["mean"][: len(gradient)].lerp_(gradient, 1 - alpha)
    square = (
        state["square"][: len(gradient)].mul_(beta).addcmul_(gradient, gradient, value=1 - beta)
    )
    mean_bias, root_bias = 1.0, 1.0
    if settings["do_bias_correction"]:
        mean_bias, root_bias = 1 - alpha ** state["count"], math.sqrt(1 - beta ** state["count"])
    return mean, square.sqrt().add_(settings["epsilon"] * root_bias), root_bias / mean_bias


class ClippingOptimizer(torch.optim.Optimizer):
    """A torch optimiser that bounds the global gradient norm, and then takes a `Step`."""

    def __init__(self, groups: list[dict[str, Any]], defaults: dict[str, Any], step: Step) -> None:
        super().__init__(groups, defaults)
        self._take_step = step

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_take_step": self._take_step}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        work = [
            (parameter, parameter.grad.to_dense(), group)
            for group in self.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        limit, scale = self.defaults["max_norm_clip"], None
        if work and limit < math.inf:
            norm = torch.nn.utils.get_total_norm([gradient for _, gradient, _ in work])
            scale = (limit / norm).clamp(max=1)
        for parameter, gradient, group in work:
            clipped = gradient if scale is None else gradient * scale
            self._take_step(parameter[None], clipped[None], self.state[parameter], group)
        return loss
