"""How long to wait between polls. Flower has no way to wait for a message."""

import time

_SHORTEST, _SHARE = 0.03, 0.05


def pause(since: float, longest: float) -> float:
    """A twentieth of the time since the last news: quick during a run, and quiet when idle."""
    return min(longest, max(_SHORTEST, _SHARE * (time.monotonic() - since)))
