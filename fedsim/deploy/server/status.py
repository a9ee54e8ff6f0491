"""`fedsim deploy status`, of the server's folder."""

from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from fedsim.deploy import keys
from fedsim.deploy.folders import ServerFolder
from fedsim.deploy.outline import Outline
from fedsim.deploy.server.superlink import control, is_running
from fedsim.errors import InputError
from fedsim.results.run import load_run


def server_status(server: ServerFolder) -> Iterator[str]:
    sites = Outline.read(server.app).sites
    if is_running(server):
        with closing(control(server)) as api:
            connected, runs = api.connected(), api.unfinished()
        yield f"The server is running, on port {server.settings.port}."
        yield f"{len(connected & set(sites))} of {len(sites)} sites are connected."
        for name in sites:
            yield f"  {name}: {'connected' if name in connected else 'not connected'}"
        yield from [_describe_run(*each) for each in runs.values()] or ["No run is under way."]
    else:
        yield f"The server is not running. Its sites are {', '.join(sites)}."
    certificate = keys.read_certificate(server.path / "server.crt")
    yield f"Its certificate lasts until {certificate.expires}."


def _describe_run(out: Path, is_question: bool) -> str:
    if is_question:
        return f"The sites are being asked for the figures of {out}."
    with suppress(InputError):  # its folder is written once the sites have joined
        run = load_run(out)
        return f"The run in {out} has done {len(run.rounds)} of {run.settings['rounds']} rounds."
    return f"The run in {out} is starting."
