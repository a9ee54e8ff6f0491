"""Reusing host memory from one training step to the next, and from one chunk to the next.

By default glibc hands freed memory back to the system, and touching those pages again can take a
quarter of a round. A GPU's allocator keeps it all.
"""

import ctypes
import math
import os
import platform
import weakref

import torch
from torch import Tensor

LARGEST_KEPT_BLOCK = 2**25  # bytes; glibc allows no more
_MOST_KEPT = 2**28
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_USERS_SETTINGS = ("GLIBC_TUNABLES", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")


def keep_freed_memory() -> None:
    """It holds for the whole process, so it is left alone if the user has tuned malloc."""
    if platform.libc_ver()[0] == "glibc" and not any(map(os.environ.get, _USERS_SETTINGS)):
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK):
            mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)


class Scratch:
    """Hands on to the next chunk the blocks that are too large for the C library to keep."""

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
