"""Keeping a user's code on a client from changing the frozen parameters, which everyone shares."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fedsim.errors import RunError


@contextmanager
def holding_frozen(key: str, *models: nn.Module) -> Iterator[None]:
    """Undo any change to them, so that no saved model holds it, and end the run."""
    places = [
        (f"{path}.{name}".lstrip("."), module, name, parameter)
        for model in models
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if not parameter.requires_grad
    ]
    # By value, since a write through `.data` leaves a tensor's version as it was.
    before = {parameter: parameter.clone() for parameter in {place[-1] for place in places}}
    changed = []
    try:
        yield
    finally:
        for path, module, name, parameter in places:
            parameter.grad = None
            is_in_place = getattr(module, name, None) is parameter
            if parameter.requires_grad or not is_in_place or _differ(parameter, before[parameter]):
                changed.append(path)
                parameter.requires_grad_(False).data = before[parameter]
                setattr(module, name, parameter)
    if changed:
        raise RunError(
            f"{key}: a client changed or unfroze the frozen parameter {changed[0]!r}, which the "
            "server and all clients share. The change is undone. To train it, leave it unfrozen "
            "in the model."
        )


def _differ(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return True
    return not (a.equal(b) or torch.allclose(a, b, rtol=0, atol=0, equal_nan=True))
