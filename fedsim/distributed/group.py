"""The process group, and the two ways in which its ranks talk."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# torch's optimisers import this later, when its default arguments would keep the group alive for
# good. gloo's threads would then outlive Python, and now and then abort a run that has finished.
import torch.distributed.nn

from fedsim.errors import InputError, describe

# The others wait while rank 0 scores and reports. A rank that dies is noticed at once regardless.
_PATIENCE = timedelta(days=1)


@contextmanager
def joined(device_name: str) -> Iterator[None]:
    """With CUDA, each rank of a machine takes the device of its own number."""
    is_cuda = device_name.startswith("cuda") or (
        device_name == "auto" and torch.cuda.is_available()
    )
    if is_cuda:
        wanted, present = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        if ":" in device_name or wanted > present:
            raise InputError(
                f"device: each of this machine's {wanted} ranks needs a CUDA device of its own, "
                f'and torch finds {present}. Use "cuda", and choose with CUDA_VISIBLE_DEVICES.'
            )
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    # Ranks exchange objects on the host. NCCL would copy those to the devices and back, and does
    # not notice that a rank has died.
    dist.init_process_group("gloo", timeout=_PATIENCE)
    try:
        yield
    finally:
        dist.destroy_process_group()


def scatter(each: Sequence[Any] | None) -> Any:
    """Rank 0 passes a value for each rank, and every rank gets its own."""
    own = [None]
    with _noticing_loss():
        dist.scatter_object_list(own, None if each is None else list(each))
    return own[0]


def gather(own: Any) -> list[Any]:
    """Rank 0 gets every rank's value. The others get none."""
    each = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    with _noticing_loss():
        dist.gather_object(own, each)
    return each or []


@contextmanager
def _noticing_loss() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(f"another rank has gone ({describe(error)})") from error
