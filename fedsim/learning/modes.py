"""A model in training or evaluation mode, with some of its modules held still."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from fedsim.errors import suggestion
from fedsim.learning.state import trainable

Modules = Iterable[nn.Module | str] | None


def enter_training(model: nn.Module, frozen_modules: Modules) -> list[nn.Parameter]:
    """Switch to training mode, and return the parameters that must not move."""
    model.train()
    if isinstance(frozen_modules, nn.Module | str):
        frozen_modules = [frozen_modules]
    frozen = [_submodule(model, module) for module in frozen_modules or ()]
    for module in (inner for outer in frozen for inner in outer.modules()):
        if any(True for _ in module.buffers(recurse=False)):
            module.training = False  # holds its running statistics still
    return [parameter for module in frozen for parameter in module.parameters()]


def _submodule(model: nn.Module, module: nn.Module | str) -> nn.Module:
    known = dict(model.named_modules(remove_duplicate=False))
    if isinstance(module, str):
        if module not in known:
            raise ValueError(f"The model has no module {module!r}. {suggestion(module, known)}")
        return known[module]
    if not any(module is own for own in known.values()):
        raise ValueError(f"The frozen {type(module).__name__} is not part of this model.")
    return module


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """The modes are put back, so that a hook can evaluate in the middle of training."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def training_only(model: nn.Module, optimizer: Any, frozen: list[nn.Parameter]) -> Iterator[None]:
    """For private steps: what will not be stepped takes no part in any norm, and gets no noise."""
    groups = getattr(optimizer, "param_groups", [{"params": model.parameters()}])
    stepped = {parameter for group in groups for parameter in group["params"]} - set(frozen)
    idle = [parameter for parameter in trainable(model).values() if parameter not in stepped]
    for parameter in idle:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in idle:
            parameter.requires_grad_(True)
