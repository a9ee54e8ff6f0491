"""How what the apps log gets through Flower's output to the terminal of whoever started them."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

REFUSED = "Refused: "  # begins the reason of a run that ended on bad input

_NOTICE = "fedsim: "
_WARNING = f"{_NOTICE}Warning: "


def print_notices() -> None:
    """In an app's process."""
    package = logging.getLogger("fedsim")
    package.setLevel(logging.INFO)
    package.propagate, package.handlers = False, [_Printer()]


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = _WARNING if record.levelno >= logging.WARNING else _NOTICE
        print("".join(f"{prefix}{line}\n" for line in self.format(record).splitlines()), end="")


def relay(lines: Iterable[str]) -> None:
    """Ours are logged again. Flower's, and the user's prints, are not."""
    for line in lines:
        if line.startswith(_WARNING):
            logger.warning("%s", line.removeprefix(_WARNING).rstrip())
        elif line.startswith(_NOTICE):
            logger.info("%s", line.removeprefix(_NOTICE).rstrip())


@contextmanager
def quietly() -> Iterator[None]:
    """For a step whose notices are given when it is done at another time."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
