"""Starting Flower's processes and the proxy, watching them, and leaving none behind."""

import os
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import fedsim
from fedsim.deploy import supervisor
from fedsim.deploy.keys import LOOPBACK
from fedsim.errors import InputError, RunError

_START_SECONDS = 300


@dataclass(frozen=True)
class Process:
    name: str
    log: Path
    _supervisor: subprocess.Popen[bytes]

    @property
    def is_alive(self) -> bool:
        return self._supervisor.poll() is None

    def check(self) -> None:
        if not self.is_alive:
            last = self.log.read_text(errors="replace").strip().splitlines()[-3:]
            raise RunError("\n".join([f"{self.name} has stopped. {self.log} ends:", *last]))

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not is_ready():
            self.check()
            if time.monotonic() > deadline:
                raise RunError(f"{self.name} did not start in {_START_SECONDS} s. See {self.log}.")
            time.sleep(0.1)


@contextmanager
def running(name: str, command: Sequence[object], folder: Path) -> Iterator[Process]:
    """Run `command` in `folder`, with its output added to `logs/{name}.log` there."""
    if os.name != "posix":
        raise InputError("Deployment needs Linux or macOS. On Windows, use WSL.")
    log = folder / "logs" / f"{name}.log"
    log.parent.mkdir(mode=0o700, exist_ok=True)
    with log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-I", supervisor.__file__, *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=environment(folder / "flower"),
            start_new_session=True,
        )
    try:
        yield Process(name, log, process)
    finally:
        assert process.stdin is not None
        process.stdin.close()
        process.wait()
        with suppress(ProcessLookupError, PermissionError):  # in case the supervisor was killed
            os.killpg(process.pid, signal.SIGKILL)


def environment(flower_home: Path) -> dict[str, str]:
    """Flower calls nobody and installs nothing, and its processes find this very fedsim."""

    def extended(name: str, first: str, separator: str = os.pathsep) -> dict[str, str]:
        return {name: separator.join(filter(None, [first, os.environ.get(name)]))}

    home = Path(fedsim.__file__).parents[1]
    is_installed = home == Path(sysconfig.get_path("purelib"))
    return {
        **{name: value for name, value in os.environ.items() if "FLWR_INTERNAL" not in name},
        **extended("PATH", sysconfig.get_path("scripts")),
        **({} if is_installed else extended("PYTHONPATH", str(home))),
        **extended("no_proxy", LOOPBACK, ","),
        "FLWR_HOME": str(flower_home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25",
        "PYTHONUNBUFFERED": "1",
    }


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
