"""`fedsim deploy local`: the server and every site on this machine, each reading its share."""

import logging
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedsim.deploy.bundle import EXPERIMENT
from fedsim.deploy.deployable import deployable
from fedsim.deploy.folders import ServerFolder, SiteFolder, occupying
from fedsim.deploy.keys import LOOPBACK
from fedsim.deploy.outline import Outline
from fedsim.deploy.processes import free_ports, running
from fedsim.deploy.server.submit import start
from fedsim.deploy.server.superlink import control, linking
from fedsim.deploy.setup import set_up
from fedsim.deploy.site.allowed import code_in, data_code_in
from fedsim.deploy.site.approval import approve
from fedsim.experiment import Experiment
from fedsim.results.folder import CHECKPOINT, claiming

logger = logging.getLogger(__name__)


def rehearse(experiment: Experiment, out: Path, resume: bool) -> None:
    """The sites' folders and all logs are kept beside the run's, in `{out}.deployment`."""
    deployable(experiment)
    home = out.resolve().with_name(f"{out.resolve().name}.deployment")
    if out.exists():
        with claiming(out, resume):
            pass  # only to refuse it before anything starts
    with federation(experiment, home, resume and (out / CHECKPOINT).exists()) as server:
        if schema := Experiment.load(server.app / EXPERIMENT).data.schema:
            experiment = experiment.updated({"data.schema": schema})
        start(server, experiment, out, resume)


@contextmanager
def federation(experiment: Experiment, home: Path, resume: bool) -> Iterator[ServerFolder]:
    """Nothing leaves loopback, so there is no proxy, and the sites use the SuperLink's own port."""
    (port,) = free_ports(1)
    if not resume:
        _clear(home)
        set_up(experiment, home, [LOOPBACK], (port, port), is_rehearsal=True)
    server = ServerFolder.open(home / "server")
    server = replace(server, settings=server.settings.model_copy(update={"control_port": port}))
    names = Outline.read(server.app).sites
    logger.info("Starting a SuperLink and %d SuperNodes. Their logs are in %s.", len(names), home)
    with ExitStack() as stack:
        stack.enter_context(linking(server))
        sites = {}
        for name in names:
            site = SiteFolder.open(home / "sites" / name).with_setting(
                "server", f"{LOOPBACK}:{port}"
            )
            approve(site, code_in(experiment) + data_code_in(experiment))  # it is the user's own
            command = [sys.executable, "-P", "-m", "fedsim", "deploy", "client", site.path]
            sites[name] = stack.enter_context(running("client", command, site.path))
        with closing(control(server)) as api:
            for name, process in sites.items():
                process.wait_until(partial(lambda name: name in api.connected(), name))
        yield server


def _clear(home: Path) -> None:
    """What a rehearsal left whose run is gone. A real deployment's ports differ, so it stays."""
    if (home / "server" / "server.toml").exists():
        server = ServerFolder.open(home / "server")
        if server.settings.port == server.settings.control_port:
            with occupying(server.path):
                shutil.rmtree(home)
