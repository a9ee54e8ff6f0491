"""Choosing an output folder, and holding it against other runs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedsim.errors import InputError
from fedsim.files import PARTIAL_SUFFIX

CHECKPOINT = Path("checkpoint/state.safetensors")

_LOCK = Path(".lock")
# All that a run can leave if it is killed before its first checkpoint.
_BEGINNINGS = {_LOCK, CHECKPOINT.parent, Path(f"{CHECKPOINT}{PARTIAL_SUFFIX}")}


def default_folder(name: str, resume: bool) -> Path:
    """The next of runs/NAME, runs/NAME-2 and so on; or, to resume, the latest."""
    runs = Path("runs")
    pattern = re.compile(rf"{re.escape(name)}(?:-([0-9]+))?")
    matches = (pattern.fullmatch(path.name) for path in runs.glob("*"))
    latest = max((int(match[1] or 1) for match in matches if match), default=0)
    number = latest if resume else latest + 1
    return runs / (name if number <= 1 else f"{name}-{number}")


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """The operating system drops the lock with the process, so a killed run leaves none."""
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"{folder} is in use by another run. Choose another --out.") from None
    except OSError as error:
        raise InputError(f"{folder} cannot be the output folder: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def claiming(folder: Path, resume: bool) -> Iterator[None]:
    """Hold a folder that is new or empty, or else holds a run that is to be resumed."""
    if not (folder / _LOCK).exists():
        _check_contents(folder, resume)  # before a lock file is left among someone's own files
    with holding(folder):
        _check_contents(folder, resume)
        yield


def _check_contents(folder: Path, resume: bool) -> None:
    if (folder / CHECKPOINT).exists():
        if not resume:
            raise InputError(
                f"{folder} already holds a run. Continue it with --resume, or choose another --out."
            )
    elif any(path.relative_to(folder) not in _BEGINNINGS for path in folder.rglob("*")):
        lack = f", and has no {CHECKPOINT} to resume from" if resume else ""
        raise InputError(f"{folder} is not empty{lack}. Choose another --out.")
