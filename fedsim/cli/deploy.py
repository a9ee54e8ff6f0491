"""`fedsim deploy`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli.common import (
    Assignments,
    ExperimentFile,
    Out,
    Resume,
    say,
    say_result,
    stopping_on_ctrl_c,
    working_on,
)
from fedsim.errors import InputError
from fedsim.terminal import showing_notices

app = typer.Typer(no_args_is_help=True, help="Run an experiment across machines, on Flower.")

ServerPath = Annotated[Path, typer.Argument(metavar="DIR", help="The server's folder, from init.")]

SitePath = Annotated[Path, typer.Argument(metavar="DIR", help="This site's folder, from init.")]


@app.command()
def local(
    file: ExperimentFile, assignments: Assignments = None, out: Out = None, resume: Resume = False
) -> None:
    """Rehearse on this machine, with a real SuperLink and a SuperNode for each client."""
    with working_on(file, assignments) as experiment, showing_notices():
        from fedsim.deploy.local import rehearse
        from fedsim.results.folder import default_folder

        folder = out or default_folder(file.stem, resume)
        rehearse(experiment, folder, resume)
    say_result(folder)


@app.command()
def init(
    file: ExperimentFile,
    hosts: Annotated[
        list[str],
        typer.Option(
            "--host", metavar="HOST", help="The server's name or address. Sites use the first."
        ),
    ],
    port: Annotated[
        int, typer.Option(min=1, max=65534, help="For the sites. The next is used on loopback.")
    ] = 9092,
    sites: Annotated[
        list[str] | None,
        typer.Option(
            "--site", metavar="NAME", help="Once for each site. By default, the source's clients."
        ),
    ] = None,
    public_keys: Annotated[
        list[str] | None,
        typer.Option("--public-key", metavar="NAME=FILE", help="For a site that made its own key."),
    ] = None,
    assignments: Assignments = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")] = Path("deployment"),
) -> None:
    """Write a folder for the server, and one for each site."""
    own_keys = {}
    for pair in public_keys or ():
        name, _, path = pair.partition("=")
        if not (name and path) or name in own_keys:
            raise InputError(f"--public-key {pair}: write NAME=FILE, once for a site.")
        own_keys[name] = Path(path).expanduser()
    with working_on(file, assignments) as experiment, showing_notices():
        from fedsim.deploy.setup import set_up

        names = set_up(experiment, out, hosts, (port, port + 1), sites or [], own_keys)
    say(f"Wrote {out / 'server'}, and under {out / 'sites'}: {', '.join(names)}.")
    say("Send each site its own folder and no other, by a way that you trust. Then:")
    say(f"  fedsim deploy server {shlex.quote(str(out / 'server'))}")
    if experiment.server.secure_aggregation:
        say("  fedsim deploy fingerprint FOLDER    (at each site, which tells the others itself)")
        say("  fedsim deploy approve FOLDER NAME=FINGERPRINT ...    (at each site)")
    say("  fedsim deploy client FOLDER --data PATH    (at each site)")
    say(f"  fedsim deploy start {shlex.quote(str(out / 'server'))}")


@app.command()
def server(folder: ServerPath) -> None:
    """Run the SuperLink and its proxy, until Ctrl-C."""
    with stopping_on_ctrl_c(), showing_notices():
        from fedsim.deploy.server.superlink import serve

        serve(folder)


@app.command()
def fingerprint(folder: SitePath) -> None:
    """For secure aggregation: make this site's signing key, once, and show its fingerprint."""
    from fedsim.deploy.folders import SiteFolder
    from fedsim.deploy.site.signing import own_fingerprint

    site = SiteFolder.open(folder)
    say(f"{site.settings.name}={own_fingerprint(site)}")


@app.command()
def approve(
    folder: SitePath,
    pairs: Annotated[
        list[str],
        typer.Argument(metavar="NAME=FINGERPRINT...", help="From each site, not from the server."),
    ],
) -> None:
    """For secure aggregation: trust these other sites' signing keys."""
    from fedsim.deploy.folders import SiteFolder
    from fedsim.deploy.site import signing

    given = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        if not (name and value) or name in given:
            raise InputError(f"{pair}: write NAME=FINGERPRINT, once for a site.")
        given[name] = value
    missing = signing.approve(SiteFolder.open(folder), given)
    say(f"Yet to approve: {', '.join(missing)}." if missing else "Every site is approved.")


@app.command()
def client(
    folder: SitePath,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="This site's own data. It stays here.")
    ] = None,
) -> None:
    """Check this site's data, and take part in the server's runs until Ctrl-C."""
    with stopping_on_ctrl_c(), showing_notices():
        from fedsim.deploy.site.join import join

        join(folder, data)


@app.command()
def start(
    folder: ServerPath, assignments: Assignments = None, out: Out = None, resume: Resume = False
) -> None:
    """On the server's machine: start a run, and follow it to its end."""
    from fedsim.deploy.bundle import EXPERIMENT
    from fedsim.deploy.folders import ServerFolder
    from fedsim.deploy.server.submit import start
    from fedsim.results.folder import default_folder

    server, out = ServerFolder.open(folder), out or default_folder("deployed", resume)
    with working_on(folder / "app" / EXPERIMENT, assignments) as experiment, showing_notices():
        start(server, experiment, out, resume)
    say_result(out)
