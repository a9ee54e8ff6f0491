"""`fedsim deploy`."""

import math
import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager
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

_CHANGE_OF_MEMBERS = (
    "Unless the sites add noise, a server that repeats a run with the old and the new members can "
    "subtract the two, and so see the update of the site that came or went."
)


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
    files = _pairs(public_keys, "--public-key ", "NAME=FILE")
    own_keys = {name: Path(path).expanduser() for name, path in files.items()}
    with working_on(file, assignments) as experiment, showing_notices():
        from fedsim.deploy.setup import set_up

        names = set_up(experiment, out, hosts, (port, port + 1), sites or [], own_keys)
    say(f"Wrote {out / 'server'}, and under {out / 'sites'}: {', '.join(names)}.")
    say("Send each site its own folder and no other, by a way that you trust. Then:")
    say(f"  fedsim deploy server {shlex.quote(str(out / 'server'))}")
    if experiment.server.secure_aggregation:
        say("  fedsim deploy fingerprint FOLDER    (at each site, which tells the others itself)")
        say("  fedsim deploy approve FOLDER NAME=FINGERPRINT ...    (at each site)")
    say("  fedsim deploy approve FOLDER    (at each site, to see what it is asked to run)")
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
        list[str] | None,
        typer.Argument(
            metavar="[NAME=FINGERPRINT]...",
            help="For secure aggregation. Get each from that site, and not from the server.",
        ),
    ] = None,
    code: Annotated[
        list[str] | None, typer.Option(metavar="HASH", help="Approve code that is asked for.")
    ] = None,
    add: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FINGERPRINT", help="For secure aggregation: a new member."),
    ] = None,
    revoke: Annotated[
        list[str] | None,
        typer.Option(metavar="HASH|NAME", help="Withdraw approval from code, or from a member."),
    ] = None,
    upgrade: Annotated[
        bool, typer.Option("--upgrade", help="Require approval in an earlier fedsim's folder.")
    ] = False,
) -> None:
    """At a site: show what the server asks to run, and approve code and other sites' keys."""
    from fedsim.deploy.folders import SITE_FORMAT, SiteFolder
    from fedsim.deploy.site import approval, review, signing

    site = SiteFolder.open(folder)
    given, added = (_pairs(each, "", "NAME=FINGERPRINT") for each in (pairs, add))
    chosen = review.find(site, code or [])
    hashes = approval.approved(site).keys() & set(revoke or ())
    if (names := set(revoke or ()) - hashes) or given or added:
        missing = signing.approve(site, given, added, names)
        say(f"Yet to approve: {', '.join(missing)}." if missing else "Every site is approved.")
    if names or added:
        say(_CHANGE_OF_MEMBERS)
    if hashes:
        approval.revoke(site, hashes)
        say("That code is no longer approved.")
    if upgrade:
        site = site.with_setting("format", SITE_FORMAT)
        say("This site now runs only approved code, and keeps its ledger beside its data.")
    if chosen:
        approval.approve(site, chosen)
        say(f"Approved: {', '.join(f'{each.key} = {each.function!r}' for each in chosen)}.")
    if not (pairs or code or add or revoke):
        say("\n".join(review.describe_approvals(site)))


def _pairs(texts: list[str] | None, flag: str, form: str) -> dict[str, str]:
    found = {}
    for pair in texts or ():
        name, _, value = pair.partition("=")
        if not (name and value) or name in found:
            raise InputError(f"{flag}{pair}: write {form}, once for a site.")
        found[name] = value
    return found


@app.command()
def client(
    folder: SitePath,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="This site's own data. It stays here.")
    ] = None,
) -> None:
    """Check this site's data, and take part in the server's runs until Ctrl-C."""
    with stopping_on_ctrl_c(), _stopping_when_terminated(), showing_notices():
        from fedsim.deploy.site.join import join

        join(folder, data)


@contextmanager
def _stopping_when_terminated() -> Iterator[None]:
    """As after Ctrl-C, so that its node has signed out by the time that it exits."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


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


Epsilon = Annotated[
    float | None,
    typer.Option(help="Have each site add noise, and spend this much of its budget on it."),
]
Only = Annotated[
    list[str] | None,
    typer.Option("--site", metavar="NAME", help="Ask only this site. May be repeated."),
]


@app.command()
def describe(
    folder: ServerPath,
    epsilon: Epsilon = None,
    only: Only = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new CSV file.")] = Path("cohort.csv"),
) -> None:
    """On the server's machine: a table of each site's rows, missing values, means and counts."""
    _ask(folder, None, None, epsilon, only, out)


@app.command()
def evaluate(
    folder: ServerPath,
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a deployed run.")],
    epsilon: Epsilon = None,
    only: Only = None,
    assignments: Assignments = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default, site_scores.csv in RUN.")
    ] = None,
) -> None:
    """On the server's machine: score a run's model at the sites, those that joined later too."""
    _ask(folder, run, assignments, epsilon, only, out or run / "site_scores.csv")


def _ask(
    folder: Path,
    run: Path | None,
    assignments: list[str] | None,
    epsilon: float | None,
    only: list[str] | None,
    out: Path,
) -> None:
    if epsilon is not None and not 0 < epsilon < math.inf:
        raise InputError(f"--epsilon must be above 0, not {epsilon:g}.")
    from fedsim.deploy.answers import as_table
    from fedsim.deploy.bundle import EXPERIMENT
    from fedsim.deploy.folders import ServerFolder
    from fedsim.deploy.server import cohort, site_scores
    from fedsim.deploy.server.submit import ask
    from fedsim.experiment import Experiment
    from fedsim.experiment.loader import parse_assignments

    server = ServerFolder.open(folder)
    given = Experiment.load(server.app / EXPERIMENT, parse_assignments(assignments or ()))
    experiment = site_scores.experiment_for(run, given) if run else cohort.experiment_for(given)
    with stopping_on_ctrl_c(), showing_notices():
        named = str(run.expanduser().absolute()) if run else None
        ask(server, experiment, out, epsilon=epsilon, only=only or [], run=named)
    say(as_table(out))
    say(f"Wrote {out}.")


@app.command()
def status(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The server's folder, or a site's.")
    ],
) -> None:
    """Show the server's sites and run, or what a site has spent and was last asked."""
    from fedsim.deploy.folders import ServerFolder, SiteFolder

    if (folder / "site.toml").exists():
        from fedsim.deploy.site.review import site_status

        say("\n".join(site_status(SiteFolder.open(folder))))
    else:
        from fedsim.deploy.server.status import server_status

        say("\n".join(server_status(ServerFolder.open(folder))))


@app.command()
def stop(folder: ServerPath) -> None:
    """On the server's machine: stop the run that is under way. It can be resumed."""
    from fedsim.deploy.folders import ServerFolder
    from fedsim.deploy.server.submit import stop
    from fedsim.results.folder import how_to_resume

    stopped = stop(ServerFolder.open(folder))
    lines = (f"Stopped. {how_to_resume(out)}" if out.is_dir() else "Stopped." for out in stopped)
    say("\n".join(lines) or "No run is under way.")


@app.command()
def add_site(
    folder: ServerPath,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The new site's.")],
    public_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="If the site made its own key.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default, sites/NAME beside the server's.")
    ] = None,
) -> None:
    """On the server's machine: write a folder for one more site, and let it in."""
    from fedsim.deploy import members
    from fedsim.deploy.folders import ServerFolder

    server = ServerFolder.open(folder)
    out = out or server.path.parent / "sites" / name
    members.add_site(server, name, out, public_key)
    say(f"Wrote {out}. Send it to {name}, which takes part from the next new run.")
    say(
        "For secure aggregation, it approves every other site's fingerprint, and each of them runs:"
    )
    say(f"  fedsim deploy approve FOLDER --add {name}=FINGERPRINT")


@app.command()
def remove_site(
    folder: ServerPath, name: Annotated[str, typer.Argument(metavar="NAME", help="The site's.")]
) -> None:
    """On the server's machine: turn a site's key away, and leave it out of new runs."""
    from fedsim.deploy import members
    from fedsim.deploy.folders import ServerFolder

    members.remove_site(ServerFolder.open(folder), name)
    say(f"{name} is no longer a member. For secure aggregation, each other site runs:")
    say(f"  fedsim deploy approve FOLDER --revoke {name}")
