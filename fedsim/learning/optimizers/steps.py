"""One step of each optimiser, for many copies of a parameter at once.

`values` and `gradient` are `[copies, ...]`, and `values` changes in place. `state` starts empty,
and is carried from step to step. Later steps may cover only the first few copies.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Settings = Mapping[str, Any]
Step = Callable[[Tensor, Tensor, dict[str, Any], Settings], None]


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


BY_NAME: dict[str, Step] = {"sgd": sgd, "adam": adam, "lamb": lamb}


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
