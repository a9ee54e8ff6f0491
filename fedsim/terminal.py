"""The one console for progress and notices, so that they do not write over each other."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

# Markup is off because messages quote users' text.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that it cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


@contextmanager
def showing_notices() -> Iterator[None]:
    """Print what the package logs."""
    logger = logging.getLogger("fedsim")
    before = logger.level, logger.propagate, logger.handlers
    logger.setLevel(logging.INFO)
    logger.propagate, logger.handlers = False, [*logger.handlers, _Notices()]
    try:
        yield
    finally:
        level, logger.propagate, logger.handlers = before
        logger.setLevel(level)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            console.print(f"Warning: {printable(record.getMessage())}", style="yellow")
        else:
            console.print(printable(record.getMessage()))
