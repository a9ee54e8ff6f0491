"""Sharing a machine's cores: no more threads than it grants, and none that spin beside others."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

import torch

_SECONDS = 0.2  # between looks
_CROWDED, _FREE = 0.15, 0.02  # shares of the time that the run's thread waits for a core


def limit_threads() -> None:
    """torch counts the machine's cores, of which a container may be granted only a few."""
    if "OMP_NUM_THREADS" not in os.environ:
        from joblib import cpu_count

        torch.set_num_threads(min(torch.get_num_threads(), cpu_count()))


@contextmanager
def yielding_cores() -> Iterator[None]:
    """Between operations, OpenMP's idle threads spin. Alone that is fastest. Beside other busy
    processes, a thread spins on the core that the one which it waits for needs.

    So this watches how long the calling thread waits for a core, which only Linux tells. It
    changes no result.
    """
    record = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    is_over = threading.Event()
    if torch.get_num_threads() > 1 and record.exists():
        threading.Thread(target=_watch, args=(record, is_over), daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _watch(record: Path, is_over: threading.Event) -> None:
    parked: threading.Event | None = None
    waited, then = _seconds_waited(record), monotonic()
    while not is_over.wait(_SECONDS):
        latest, now = _seconds_waited(record), monotonic()
        share, waited, then = (latest - waited) / (now - then), latest, now
        if share > _CROWDED and parked is None:
            parked = _park_teams()
        elif share < _FREE and parked:
            parked.set()
            parked = None
    if parked:
        parked.set()


def _seconds_waited(record: Path) -> float:
    return int(record.read_text().split()[1]) / 1e9


def _park_teams() -> threading.Event:
    """Until the event is set, GNU OpenMP's threads sleep and do not spin.

    It reads its settings only as it loads. But it also stops spinning whenever it has more threads
    than the process has cores, and each thread that runs an operation gets a team of its own.
    """
    release, threads = threading.Event(), max(2, torch.get_num_threads())

    def hold_a_team() -> None:
        torch.ones(2**17, device="cpu")  # enough to be shared out
        release.wait()

    for _ in range(1 + max(0, len(os.sched_getaffinity(0)) - threads) // (threads - 1)):
        threading.Thread(target=hold_a_team, daemon=True).start()
    return release
