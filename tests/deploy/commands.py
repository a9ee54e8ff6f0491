"""Running `fedsim deploy` as a user does, with real Flower processes."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from fedsim.cli import main

ROOT = Path(__file__).parents[2]
PATIENCE = 900  # seconds; the machine may be very busy


def wait_until(is_so, *commands):
    deadline = time.monotonic() + PATIENCE
    while not is_so():
        for command in commands:
            assert command.process.poll() is None or is_so(), command.output
        assert time.monotonic() < deadline, [command.output for command in commands]
        time.sleep(0.1)


def run_here(capsys, *arguments, status=0):
    """In this process, for a command that starts no other. Returns what it printed."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit:
        main(["deploy", *map(str, arguments)])
    said = "".join(capsys.readouterr())
    assert exit.value.code == status, said
    return said


class Command:
    def __init__(self, log, *arguments, cwd, host=()):
        self.log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [*host, sys.executable, "-m", "fedsim", "deploy", *map(str, arguments)],
                stdout=output,
                stderr=output,
                cwd=cwd,
                env=os.environ | {"PYTHONPATH": str(ROOT), "no_proxy": "*"},
                # A shell's background job ignores Ctrl-C, and its children would too.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def output(self):
        return self.log.read_text()

    def wait_for(self, text):
        wait_until(lambda: text in self.output, self)
        return self

    def ends_with(self, status):
        assert self.process.wait(PATIENCE) == status, self.output
        assert "Traceback" not in self.output
        return self.output

    def kill(self):
        self.process.kill()
        self.process.wait()

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        return self.ends_with(130)


def working_in(folder):
    """The processes whose working folder is under `folder`, as all that fedsim starts have."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cwd").readlink().is_relative_to(folder):
                found.append(int(process.name))
    return found
