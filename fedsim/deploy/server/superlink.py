"""The server's processes: a SuperLink on loopback, and the proxy through which sites reach it."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey

from fedsim.deploy import keys
from fedsim.deploy.flower_internals import Control
from fedsim.deploy.folders import AUTHORITY, ServerFolder, is_occupied, occupying
from fedsim.deploy.keys import LOOPBACK
from fedsim.deploy.processes import Process, is_listening, running
from fedsim.deploy.server import proxy
from fedsim.errors import InputError

logger = logging.getLogger(__name__)


def serve(path: Path) -> None:
    """Until it is interrupted, or one of its processes dies."""
    server = ServerFolder.open(path)
    command, port = proxy.command(server.path), server.settings.port
    with linking(server) as processes:
        _check_free(port, server)
        # Last, so that no site is turned away because its key is not yet known.
        with running("nginx", command, server.path) as nginx:
            pid_file = server.path / "nginx.pid"  # written once it listens
            nginx.wait_until(pid_file.exists)
            logger.info("Listening for sites on port %d. Ctrl-C stops the server.", port)
            while True:
                for process in (*processes, nginx):
                    process.check()
                time.sleep(0.5)


@contextmanager
def linking(server: ServerFolder) -> Iterator[list[Process]]:
    """The SuperLink keeps all in memory, so no site's update is written to the server's disk."""
    port, folder = server.settings.control_port, server.path
    keys.check_secret(folder / "server.key")
    keys.check_distinct(known := known_keys(server))
    link = [
        *("flower-superlink", "--host", LOOPBACK, "--port", port, "--enable-supernode-auth"),
        *("--ssl-ca-certfile", AUTHORITY, "--ssl-certfile", "server.crt"),
        *("--ssl-keyfile", "server.key", "--disable-runtime-dependency-installation"),
        *("--isolation", "process"),  # else it starts the executor where we cannot end it
    ]
    executor = [
        *("flower-superexec", "--runtime-api-address", f"{LOOPBACK}:{port}"),
        *("--root-certificates", AUTHORITY),
    ]
    with occupying(folder), ExitStack() as stack:
        _check_free(port, server)
        (folder / "nginx.pid").unlink(missing_ok=True)
        superlink = stack.enter_context(running("superlink", link, folder))
        superlink.wait_until(lambda: is_listening(port))
        with closing(control(server)) as api:
            for name, key in known.items():
                api.register(name, key)
        yield [superlink, stack.enter_context(running("superexec", executor, folder))]


def known_keys(server: ServerFolder) -> dict[str, EllipticCurvePublicKey]:
    files = sorted(server.path.glob("keys/*.pub"))
    return {file.stem: keys.read_public_key(file) for file in files}


def is_running(server: ServerFolder) -> bool:
    """Another folder's server may be on the same port."""
    return is_occupied(server.path) and is_listening(server.settings.control_port)


def control(server: ServerFolder) -> Control:
    return Control(f"{LOOPBACK}:{server.settings.control_port}", server.path / AUTHORITY)


def _check_free(port: int, server: ServerFolder) -> None:
    if is_listening(port):
        raise InputError(
            f"Port {port} is in use. Stop what listens there, or change the port in both "
            f"server.toml and {proxy.CONFIGURATION} in {server.path}."
        )
