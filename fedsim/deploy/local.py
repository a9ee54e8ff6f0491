"""`fedsim deploy local`: the server and every site on this machine, each reading its share."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Event

from fedsim.deploy.bundle import EXPERIMENT
from fedsim.deploy.folders import ServerFolder, SiteFolder
from fedsim.deploy.founding import found
from fedsim.deploy.keys import LOOPBACK
from fedsim.deploy.link import linking
from fedsim.deploy.node import stay_joined
from fedsim.deploy.outline import Outline
from fedsim.deploy.processes import free_ports
from fedsim.deploy.runs import start
from fedsim.errors import InputError
from fedsim.experiment import Experiment

logger = logging.getLogger(__name__)


def rehearse(experiment: Experiment, out: Path, resume: bool) -> None:
    """The sites' folders and all logs are kept beside the run's, in `{out}.deployment`."""
    home = out.resolve().with_name(f"{out.resolve().name}.deployment")
    (port,) = free_ports(1)
    if not resume and out.is_dir() and any(out.iterdir()):
        raise InputError(f"{out} is not empty. Continue it with --resume, or choose another --out.")
    if not (resume and home.exists()):
        found(experiment, home, [LOOPBACK], (port, port), is_rehearsal=True)

    # Nothing leaves loopback, so there is no proxy, and the sites use the SuperLink's own port.
    server = ServerFolder.open(home / "server")
    server = replace(server, settings=server.settings.model_copy(update={"control_port": port}))
    sites = [SiteFolder.open(home / "sites" / name) for name in Outline.read(server.app).sites]
    if schema := Experiment.load(server.app / EXPERIMENT).data.schema:
        experiment = experiment.updated({"data.schema": schema})
    logger.info("Starting a SuperLink and %d SuperNodes. Their logs are in %s.", len(sites), home)
    stop = Event()
    with linking(server), ThreadPoolExecutor(len(sites)) as pool:
        try:
            for site in sites:
                here = site.settings.model_copy(update={"server": f"{LOOPBACK}:{port}"})
                node = pool.submit(stay_joined, replace(site, settings=here), None, stop, False)
                node.add_done_callback(_report)
            start(server, experiment, out, resume)
        finally:
            stop.set()


def _report(node: Future[None]) -> None:
    if error := node.exception():
        logger.warning("%s", error)
