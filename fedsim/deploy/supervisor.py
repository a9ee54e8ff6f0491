"""Runs a command, and ends it and all that it started once standard input closes.

The operating system closes that pipe however its other end dies, so even a kill leaves nothing.
"""

import os
import signal
import subprocess
import sys
import time
from select import select

_GRACE_SECONDS = 10


def supervise(command: list[str]) -> None:
    """The caller has made this process the leader of a new group."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # unlike SIG_IGN, this is not inherited
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        while child.poll() is None and not select([sys.stdin], [], [], 0.1)[0]:
            pass
        os.killpg(0, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while child.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", flush=True)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    supervise(sys.argv[1:])
