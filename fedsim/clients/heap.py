"""Asking the C library to keep the memory that a training step frees, for the next step.

By default glibc hands it back to the system, and touching those pages again can take a quarter of a
round. The setting holds for the whole process, so it is left alone if the user has tuned malloc.
"""

import ctypes
import os
import platform

LARGEST_KEPT_BLOCK = 2**25  # bytes; glibc allows no more
_MOST_KEPT = 2**28
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_USERS_SETTINGS = ("GLIBC_TUNABLES", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc" and not any(map(os.environ.get, _USERS_SETTINGS)):
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK):
            mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
