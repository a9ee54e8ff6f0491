"""Memory that one chunk hands on to the next.

The C library gives a large block back to the system when it is freed, and touching its pages again
costs more than filling them. A GPU's allocator keeps its blocks by itself.
"""

import math
import weakref

import torch
from torch import Tensor

_KEPT_BY_MALLOC = 2**25  # bytes, in glibc


class Scratch:
    def __init__(self) -> None:
        self._spare: list[Tensor] = []

    def empty(self, owner: object, like: Tensor, *shape: int) -> Tensor:
        """`like.new_empty(shape)`, to be used only while `owner` lives."""
        size = math.prod(shape) * like.element_size()
        if not like.is_cpu or size < _KEPT_BY_MALLOC:
            return like.new_empty(shape)
        block = self._spare.pop() if self._spare else None
        if block is None or not size <= len(block) <= 2 * size:
            del block  # first, so that the two are never held together
            block = like.new_empty(size, dtype=torch.uint8)
        weakref.finalize(owner, self._spare.append, block)
        return block[:size].view(like.dtype).view(shape)
