"""Any of torch's optimisers, or a user's factory of one, as a configuration."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, optim

from fedsim.errors import InputError, suggestion
from fedsim.learning.optimizers import OptimizerConfig, Settings, Step
from fedsim.user_code import complete_options, describe_located

BY_NAME: dict[str, Any] = {
    f"torch.optim.{name}": kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
}
# These treat each value by itself, so one of them steps a whole stack of copies.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.Rprop, optim.ASGD),
)


@dataclass(frozen=True, kw_only=True)
class TorchConfig(OptimizerConfig):
    """`make(parameters, lr=lr, **options)`."""

    label: str
    make: Callable[..., Any]
    options: Mapping[str, Any] = field(hash=False)

    @classmethod
    def of(
        cls,
        key: str,
        label: str,
        make: Callable[..., Any],
        lr: float | None,
        options: Mapping[str, Any],
    ) -> "TorchConfig":
        """With the factory's own defaults filled in."""
        taken = list(inspect.signature(make).parameters.values())
        if not any(each.name == "lr" or each.kind is each.VAR_KEYWORD for each in taken[1:]):
            raise InputError(f"{key}: a factory must take the parameters, and then `lr` by name.")
        given = {k: v for k, v in options.items() if k != "params"} | ({"lr": lr} if lr else {})
        filled, _ = complete_options(make, given, key, {taken[0].name: None})
        try:
            rate, groups = filled.pop("lr", cls.lr), options.get("params", ())
            return cls(rate, label=label, make=make, options=filled, params=groups)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "name", self.label)

    @property
    def defaults(self) -> dict[str, Any]:
        return {"lr": self.lr, **self.options}

    def _optimizer(self, groups: list[dict[str, Any]]) -> optim.Optimizer:
        if self.params:
            return self.make(groups, **self.defaults)
        return self.make(groups[0]["params"], **self.defaults)

    def _with(self, options: Mapping[str, Any]) -> "TorchConfig":
        known = [*inspect.signature(self.make).parameters, *self.options, "params"]
        if odd := [key for key in options if key not in known]:
            hint = suggestion(odd[0], known)
            raise InputError(f"{odd[0]!r} is not an option of {self.label}. {hint}")
        rest = {key: value for key, value in options.items() if key not in ("lr", "params")}
        return replace(self, lr=options["lr"], params=(), options=rest)

    def _stacked_step(self) -> Step | None:
        return self._step if self.make in _ELEMENTWISE else None

    def _step(
        self, values: Tensor, gradient: Tensor, state: dict[str, Any], settings: Settings
    ) -> None:
        if not state:
            state["stack"] = values.detach()
            state["optimizer"] = self.make([state["stack"]], **settings)
        stack, optimizer = state["stack"], state["optimizer"]
        if len(values) < len(stack):  # some copies have finished
            stack.grad, stack.data, own = None, values, optimizer.state[stack]
            own |= {n: t[: len(values)] for n, t in own.items() if torch.is_tensor(t) and t.ndim}
        stack.grad = gradient.contiguous()
        optimizer.step()

    def try_on(self, key: str, model: torch.nn.Module) -> None:
        """`model` is a copy. Some optimisers need a closure, sparse gradients or matrices."""
        try:
            optimizer = self.build(model)
            if not isinstance(optimizer, optim.Optimizer):
                raise TypeError(f"it gave a {type(optimizer).__name__}, and not a torch optimiser")
            for parameter in (each for each in model.parameters() if each.requires_grad):
                parameter.grad = torch.ones_like(parameter)
            optimizer.step()
        except Exception as error:
            cause = describe_located(error)
            raise InputError(f"{key}: a trial step raised {cause}") from error
