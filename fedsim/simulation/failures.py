"""Telling the user of clients that fail: each traceback once, and a count when the run ends."""

import logging
from collections.abc import Mapping, Sequence

from fedsim.clients.engine import describe_failures
from fedsim.errors import RunError
from fedsim.user_code import Raised

logger = logging.getLogger(__name__)

_MOST_TRACEBACKS = 5


class Tracebacks:
    def __init__(self, stops: bool, may_stop: bool, names: Sequence[str] | None) -> None:
        self._stops, self._names = stops, names
        self._offer = '\nTo stop at the first error, set client.on_error = "stop".' * may_stop
        self._shown: set[str] = set()

    def show(self, round: int, failures: Mapping[int, str]) -> None:
        for client, reason in sorted(failures.items()):
            if not isinstance(reason, Raised) or reason.place in self._shown:
                continue
            who = describe_failures({client: reason}, self._names)
            if self._stops:
                error = RunError(f"Round {round} stops at {who}.")
                error.add_note(reason.traceback)
                raise error
            if len(self._shown) < _MOST_TRACEBACKS:
                self._shown.add(reason.place)
                logger.warning("The first such error:\n%s%s", reason.traceback, self._offer)
