"""`fedsim deploy add-site` and `remove-site`. No other site's folder, key or ledger changes."""

from contextlib import closing
from pathlib import Path

from fedsim.deploy import keys
from fedsim.deploy.bundle import EXPERIMENT
from fedsim.deploy.folders import ServerFolder
from fedsim.deploy.outline import MOST_SITES, Outline, check_names
from fedsim.deploy.server.superlink import control, is_running, known_keys
from fedsim.deploy.setup import check_empty, without_source, write_site
from fedsim.errors import InputError, cannot_write, suggestion
from fedsim.experiment import Experiment


def add_site(server: ServerFolder, name: str, out: Path, own_key: Path | None) -> None:
    """It takes part from the next new run."""
    with server.submitting():
        outline = Outline.read(server.app)
        if name in outline.sites:
            raise InputError(f"{name} is a member already. For a new key, first run remove-site.")
        if len(outline.sites) >= MOST_SITES:
            raise InputError(f"A deployment has at most {MOST_SITES:,} sites.")
        check_names((outline := outline.among([*outline.sites, name])).sites)
        check_empty(out)
        if key := keys.read_public_key(own_key) if own_key else None:
            keys.check_distinct(known_keys(server) | {name: key})
        experiment = without_source(Experiment.load(server.app / EXPERIMENT))
        try:
            write_site(out, name, server, experiment, outline, key)
            outline.write(server.app)
        except OSError as error:
            raise InputError(cannot_write(error, out)) from error
        if is_running(server):
            with closing(control(server)) as api:
                api.register(name, keys.read_public_key(server.key_of(name)))


def remove_site(server: ServerFolder, name: str) -> None:
    """The server turns its key away at once, in the middle of a run too."""
    with server.submitting():
        outline = Outline.read(server.app)
        if name not in outline.sites:
            raise InputError(f"No site is {name!r}. {suggestion(name, outline.sites)}")
        if outline.sites == (name,):
            raise InputError(f"{name} is the only site. Add another first.")
        server.key_of(name).unlink(missing_ok=True)
        outline.among([each for each in outline.sites if each != name]).write(server.app)
        if is_running(server):
            with closing(control(server)) as api:
                api.unregister(name)
