"""Flower's strategies without Flower's runtime."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from flwr.supercore.task_identity import TaskIdentity

_FIELDS = ("_task_id", "_run_id", "_node_id")


@contextmanager
def standalone_flower() -> Iterator[None]:
    """Let strategies make messages outside a Flower runtime, and without chatter.

    The identity of a real ServerApp is left alone.
    """
    missing = [field for field in _FIELDS if getattr(TaskIdentity, field) is None]
    logger = logging.getLogger("flwr")
    level = logger.level
    for field in missing:
        setattr(TaskIdentity, field, 1)
    logger.setLevel(max(level, logging.WARNING))
    # QFedAvg and Bulyan collect garbage after each reply. With torch's objects in the heap that
    # takes a fifth of a second, so hide all that exists by now from the collector.
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()
        logger.setLevel(level)
        for field in missing:
            setattr(TaskIdentity, field, None)
