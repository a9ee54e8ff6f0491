"""Moving values between the host and a device, without making the host wait."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Nest = TypeVar("Nest")  # tensors in tuples, lists and dicts, beside anything else


def sent(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """An array, a list or a tensor, on `device`."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:  # CUDA may wait for memory that is not pinned
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))


def fetched(nests: Iterable[Nest], like: Tensor) -> Iterator[Nest]:
    """Ready for the host to read. From `like`'s device they come together, after one wait."""
    if not _can_queue(like):
        yield from nests
        return
    if copies := deque(map(_queued_copy, nests)):
        torch.accelerator.synchronize(like.device)
    while copies:
        yield copies.popleft()


@contextmanager
def after_fetching(function: Callable[..., None], like: Tensor) -> Iterator[Callable[..., None]]:
    """`function`, for which the block never waits: its calls are put off until the block ends."""
    if not _can_queue(like):
        yield function
        return
    calls: list[Any] = []
    yield lambda *arguments: calls.append(_queued_copy(arguments))
    for arguments in fetched(calls, like):
        function(*arguments)


def _can_queue(like: Tensor) -> bool:
    """A CPU has no need to, and MPS's queued copies are not known to be safe."""
    return not (like.is_cpu or like.is_mps)


def _queued_copy(nest: Nest) -> Nest:
    return tree_map_only(Tensor, lambda tensor: tensor.to("cpu", non_blocking=True), nest)


def raw_bytes(tensor: Tensor) -> memoryview:
    """For a digest. As bytes, since numpy lacks some of torch's types."""
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
