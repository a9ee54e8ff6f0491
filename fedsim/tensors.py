"""Tensors on the host and on a device: moving and masking them without making the host wait."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Nest = TypeVar("Nest")  # tensors in tuples, lists and dicts, beside anything else

_MOST_QUEUED = 2**30  # bytes; they are pinned, so the system cannot swap them


def sent(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """An array, a list or a tensor, on `device`."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:  # CUDA may wait for memory that is not pinned
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))


def row_index(places: list[int], device: torch.device) -> slice | Tensor:
    """A slice if `places` are consecutive, so that indexing gives a view and sends nothing."""
    is_consecutive = places == list(range(places[0], places[0] + len(places)))
    return slice(places[0], places[-1] + 1) if is_consecutive else sent(places, device)


class Downloads(Generic[Nest]):
    """Copies from `like`'s device to the host, in a queue, so that one wait serves many."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._queue: deque[Nest] = deque()
        self._bytes = 0

    def add(self, nest: Nest) -> Iterable[Nest]:
        """Returns those that can be read now."""
        if self._like.is_cpu or self._like.is_mps:  # MPS's queued copies are not known to be safe
            return [nest]
        self._queue.append(tree_map_only(Tensor, self._copy, nest))
        return self.rest() if self._bytes > _MOST_QUEUED else []

    def rest(self) -> Iterator[Nest]:
        if self._queue:
            torch.accelerator.synchronize(self._like.device)
        self._bytes = 0
        while self._queue:
            yield self._queue.popleft()

    def _copy(self, tensor: Tensor) -> Tensor:
        self._bytes += tensor.nbytes
        return tensor.detach().to("cpu", non_blocking=True)


def silenced(rows: Tensor, scales: Tensor) -> Tensor:
    """With zeros in each row whose scale is zero, since NaN times zero is NaN.

    A CPU can be asked whether there is such a row. If not, this is `rows` itself.
    """
    if scales.is_cpu and scales.all():
        return rows
    return rows.where(scales.reshape(-1, *[1] * (rows.ndim - 1)) != 0, 0)


def widened(values: Tensor) -> Tensor:
    """`values` in a type that can be added up: bfloat16 cannot count past 256."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def raw_bytes(tensor: Tensor) -> memoryview:
    """For a digest. As bytes, since numpy lacks some of torch's types."""
    values = tensor.detach().cpu().contiguous()  # whose stride may be any, if it has one value
    return values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data


def identical(a: Tensor, b: Tensor) -> bool:
    """In shape, type and values. Here NaN equals NaN."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return a.equal(b) or bool(((a == b) | (a.isnan() & b.isnan())).all())
