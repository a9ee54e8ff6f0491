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
    entries = [
        (f"{path}.{key}" if path else key, table, key, tensor)
        for path, module in model.named_modules()
        for table in (vars(module)["_parameters"], vars(module)["_buffers"])
        for key, tensor in table.items()
    ]
    names = {id(tensor): name for name, _, _, tensor in entries if name in tensors}
    places = [(table, key, t, names[id(t)]) for _, table, key, t in entries if id(t) in names]
    for table, key, _, name in places:
        table[key] = tensors[name]
    try:
        yield
    finally:
        for table, key, original, name in places:
            tensors[name], table[key] = table[key], original
