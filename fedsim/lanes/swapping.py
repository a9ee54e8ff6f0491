"""Standing other tensors in for a model's own, for one call."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn


@contextmanager
def swapped(model: nn.Module, tensors: dict[str, Tensor]) -> Iterator[None]:
    """Tied names are swapped together. Afterwards, `tensors` holds what the model left in place.

    `torch.func.functional_call` does this too, but leaves the stand-in behind in a layer that the
    model holds under two names.
    """
    own = [*model.named_parameters(), *model.named_buffers()]
    names = {id(tensor): name for name, tensor in own if name in tensors}
    places = [
        (table, key, tensor, names[id(tensor)])
        for module in model.modules()
        for table in (vars(module)["_parameters"], vars(module)["_buffers"])
        for key, tensor in table.items()
        if id(tensor) in names
    ]
    for table, key, _, name in places:
        table[key] = tensors[name]
    try:
        yield
    finally:
        for table, key, original, name in places:
            tensors[name], table[key] = table[key], original
