"""Submitting a run to our own SuperLink, and following it to its true end."""

import shlex
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

import httpx
from filelock import FileLock, Timeout

from fedsim.deploy.bundle import EXPERIMENT, write_app
from fedsim.deploy.flower_internals import Control
from fedsim.deploy.folders import ServerFolder
from fedsim.deploy.notices import REFUSED, relay
from fedsim.deploy.outline import Outline
from fedsim.deploy.processes import is_listening
from fedsim.deploy.server.superlink import control
from fedsim.errors import InputError, RunError, describe
from fedsim.experiment import Experiment
from fedsim.experiment.settings import DataSettings

_STOP_SECONDS = 30


def start(server: ServerFolder, experiment: Experiment, out: Path, resume: bool) -> None:
    """Returns once the run is complete. Ctrl-C stops the run, but a kill of this does not."""
    _check_data(Experiment.load(server.app / EXPERIMENT).data, experiment.data)
    if not is_listening(server.settings.control_port):
        path = shlex.quote(str(server.path))
        raise InputError(f"The server is not running here. Start it: fedsim deploy server {path}")
    how_to_resume = f"To continue, add: --out {shlex.quote(str(out))} --resume"
    with closing(control(server)) as api:
        try:
            run = _submit(api, server, experiment, {"out": str(out.absolute()), "resume": resume})
            try:
                relay(_lines(api.output(run), server.path / "logs" / "runs.log"))
            except KeyboardInterrupt as interrupt:
                _stop(api, run, out)
                interrupt.add_note(f"Stopped. {how_to_resume}")
                raise
            failure = api.failure(run)
        except httpx.HTTPError as error:
            raise RunError(
                f"The server has gone ({type(error).__name__}). Start it again. {how_to_resume}"
            ) from error
    if failure and failure.startswith(REFUSED):
        raise InputError(failure.removeprefix(REFUSED))
    if failure:
        raise RunError(failure)


def _check_data(agreed: DataSettings, asked: DataSettings) -> None:
    """Sites read their data by their own copy of the table. The server's own files may move."""
    for key, was in agreed:
        now = getattr(asked, key)
        if now != was and not (key == "folder" or (key in ("test", "validation") and was and now)):
            raise InputError(
                f"data.{key}: the sites' folders say {was!r}. To change it, write new ones with "
                "fedsim deploy init."
            )


def _submit(api: Control, server: ServerFolder, experiment: Experiment, config: dict) -> int:
    with tempfile.TemporaryDirectory() as app:
        write_app(experiment, Outline.read(server.app), Path(app))
        try:
            return api.start(Path(app), config)
        except ValueError as error:
            raise InputError(f"Flower cannot send this experiment: {describe(error)}.") from error


def _lines(pieces: Iterable[str], log: Path) -> Iterator[str]:
    rest = ""
    with log.open("a", buffering=1, encoding="utf-8") as file:
        for piece in pieces:
            file.write(piece)
            *lines, rest = (rest + piece).split("\n")
            yield from lines


def _stop(api: Control, run: int, out: Path) -> None:
    """Waits for the ServerApp to save what it has and let go of the folder."""
    with suppress(httpx.HTTPError):
        api.stop(run)
        if (out / ".lock").exists():
            with suppress(Timeout), FileLock(out / ".lock", timeout=_STOP_SECONDS):
                pass
