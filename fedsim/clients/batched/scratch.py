"""Memory that one chunk hands on to the next.

It serves the blocks that are too large for the C library to keep. A GPU's allocator keeps them all.
"""

import math
import weakref

import torch
from torch import Tensor

from fedsim.clients.heap import LARGEST_KEPT_BLOCK


class Scratch:
    def __init__(self) -> None:
        self._spare: list[Tensor] = []

    def empty(self, owner: object, like: Tensor, *shape: int) -> Tensor:
        """`like.new_empty(shape)`, to be used only while `owner` lives."""
        size = math.prod(shape) * like.element_size()
        if not like.is_cpu or size < LARGEST_KEPT_BLOCK:
            return like.new_empty(shape)
        block = self._spare.pop() if self._spare else None
        if block is None or not size <= len(block) <= 2 * size:
            del block  # first, so that the two are never held together
            block = like.new_empty(size, dtype=torch.uint8)
        weakref.finalize(owner, self._spare.append, block)
        return block[:size].view(like.dtype).view(shape)
