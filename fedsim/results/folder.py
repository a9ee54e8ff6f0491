"""Choosing an output folder, and holding it against other runs."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedsim.errors import InputError
from fedsim.files import PARTIAL_SUFFIX

CHECKPOINT = Path("checkpoint/state.safetensors")

_LOCK = Path(".lock")


def default_folder(name: str, resume: bool) -> Path:
    """The next of runs/NAME, runs/NAME-2 and so on; or, to resume, the latest."""
    runs = Path("runs")
    pattern = re.compile(rf"{re.escape(name)}(?:-([0-9]+))?")
    matches = (pattern.fullmatch(path.name) for path in runs.glob("*"))
    latest = max((int(match[1] or 1) for match in matches if match), default=0)
    number = latest if resume else latest + 1
    return runs / (name if number <= 1 else f"{name}-{number}")


def output_folder(out: Path | str | None, name: str, resume: bool) -> Path:
    return default_folder(name, resume) if out is None else Path(out).expanduser()


def how_to_resume(folder: Path) -> str:
    return f"To continue, add: --out {shlex.quote(str(folder))} --resume"


@contextmanager
def holding(folder: Path, cure: str = "Choose another --out.") -> Iterator[None]:
    """The operating system drops the lock with the process, so a killed one leaves none."""
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"{folder} is in use by another process. {cure}") from None
    except OSError as error:
        raise InputError(f"{folder} cannot be written to: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def claiming(
    folder: Path, resume: bool, what: str = "run", mark: Path = CHECKPOINT
) -> Iterator[None]:
    """Hold a folder that `check_usable` accepts."""
    if not (folder / _LOCK).exists():
        check_usable(folder, resume, what, mark)  # before a lock is left among someone's own files
    with holding(folder):
        check_usable(folder, resume, what, mark)
        yield


def check_usable(folder: Path, resume: bool, what: str, mark: Path) -> None:
    """It must be new or empty, or else hold a `what` to resume, which its file `mark` shows."""
    beginnings = {_LOCK, *mark.parents, Path(f"{mark}{PARTIAL_SUFFIX}")}  # of one killed early
    if (folder / mark).exists():
        if not resume:
            raise InputError(
                f"{folder} already holds a {what}. Continue it with --resume, or choose another "
                "--out."
            )
    elif any(path.relative_to(folder) not in beginnings for path in folder.rglob("*")):
        lack = f", and has no {mark} to resume from" if resume else ""
        raise InputError(f"{folder} is not empty{lack}. Choose another --out.")
