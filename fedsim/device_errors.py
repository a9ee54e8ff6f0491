"""Errors that say nothing about a client, so they end the run instead of setting it aside.

torch gives most of them no class of their own, so they are known by their text.
"""

import torch

from fedsim.errors import describe

_OUT_OF_MEMORY = (
    "can't allocate memory",  # the CPU's allocator
    "out of memory",  # MPS's, and CUDA's outside torch's allocator
    "_ALLOC_FAILED",  # cuBLAS, cuFFT, cuSPARSE and cuDNN 8
    "_ALLOCATION_FAILED",  # cuDNN 9
    "_STATUS_NOT_INITIALIZED",  # cuBLAS or cuDNN had no room for its handle
    "find an engine to execute this computation",  # no workspace fitted
    "find a valid cuDNN algorithm",
)
# After one of these, CUDA fails every call until the process ends.
_STICKY = (
    "device-side assert",
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "unspecified launch failure",
    "uncorrectable ECC error",
)


class DeviceError(RuntimeError):
    """The device cannot be used again by this process."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or _says(error, _OUT_OF_MEMORY)


def is_device_error(error: BaseException) -> bool:
    return is_out_of_memory(error) or _says(error, _STICKY)


def raise_device_error(error: BaseException) -> None:
    """Call this first wherever any exception is put down to a client, a row or a user's code."""
    if isinstance(error, MemoryError | DeviceError | torch.OutOfMemoryError):
        raise error
    if is_out_of_memory(error):
        raise MemoryError(describe(error)) from error
    if is_device_error(error):
        raise DeviceError(
            f"{describe(error)}. CUDA cannot go on, or tell which client caused it. An index may "
            'be out of range: with device = "cpu", the run names the client'
        ) from error


def _says(error: BaseException, signs: tuple[str, ...]) -> bool:
    is_torchs = type(error) in (RuntimeError, DeviceError) or type(error).__module__ == "torch"
    return is_torchs and any(sign in str(error) for sign in signs)
