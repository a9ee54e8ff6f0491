"""Submitting a run to our own SuperLink, and following it to its true end."""

import json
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
from fedsim.deploy.server.superlink import control, is_running
from fedsim.errors import InputError, RunError, cannot_write, describe
from fedsim.experiment import Experiment
from fedsim.experiment.settings import DataSettings
from fedsim.files import create
from fedsim.results.folder import how_to_resume

_STOP_SECONDS = 30


def start(server: ServerFolder, experiment: Experiment, out: Path, resume: bool) -> None:
    """Returns once the run is complete. Ctrl-C stops the run, but a kill of this does not."""
    _follow(server, experiment, out, {"resume": resume}, how_to_resume(out))


def ask(server: ServerFolder, experiment: Experiment, out: Path, **question: object) -> None:
    """In place of a run. The answer may cost budget, so `out` must be new and writable."""
    try:
        create(out, "")
        out.unlink()
    except FileExistsError:
        raise InputError(f"{out} exists already. Name another file with --out.") from None
    except OSError as error:
        raise InputError(cannot_write(error, out)) from None
    advice = "What the sites have sent stays charged to them."
    _follow(server, experiment, out, {"question": json.dumps(question)}, advice)


def _follow(
    server: ServerFolder, experiment: Experiment, out: Path, config: dict, advice: str
) -> None:
    _check_data(Experiment.load(server.app / EXPERIMENT).data, experiment.data)
    _check_running(server)
    with closing(control(server)) as api:
        try:
            run = _submit(api, server, experiment, {"out": str(out.absolute()), **config})
            try:
                relay(_lines(api.output(run), server.path / "logs" / "runs.log"))
            except KeyboardInterrupt as interrupt:
                with suppress(httpx.HTTPError):
                    _stop(api, run, out)
                interrupt.add_note(f"Stopped. {advice}")
                raise
            failure = api.failure(run)
        except httpx.HTTPError as error:
            raise RunError(
                f"The server has gone ({type(error).__name__}). Start it again. {advice}"
            ) from error
    if failure and failure.startswith(REFUSED):
        raise InputError(failure.removeprefix(REFUSED))
    if failure:
        raise RunError(failure)


def stop(server: ServerFolder) -> list[Path]:
    """Returns the folders of the runs that it stopped."""
    _check_running(server)
    with closing(control(server)) as api:
        for run, (out, _) in (runs := api.unfinished()).items():
            _stop(api, run, out)
    return [each.out for each in runs.values()]


def _check_running(server: ServerFolder) -> None:
    if not is_running(server):
        path = shlex.quote(str(server.path))
        raise InputError(f"The server is not running here. Start it: fedsim deploy server {path}")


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
    with server.submitting(), tempfile.TemporaryDirectory() as app:
        for out, _ in api.unfinished().values():
            raise InputError(
                f"Another run is under way, in {out}. Wait for it, or end it: fedsim deploy stop "
                f"{shlex.quote(str(server.path))}"
            )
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
    api.stop(run)
    if (out / ".lock").exists():
        with suppress(Timeout), FileLock(out / ".lock", timeout=_STOP_SECONDS):
            pass
