"""The GPU check's own workings."""

import time
from pathlib import Path

from tools.gpu import check, gather

LINGERING = """
import subprocess, sys, time
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid, flush=True)
time.sleep(600)
"""


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().split()[2] != "Z"


def test_a_part_that_fails_or_hangs_stops_no_other_and_leaves_no_process(tmp_path):
    parts = [
        check.Part("failing", "a.log", 20, ["-c", "1 / 0"]),
        check.Part("hanging", "b.log", 1, ["-c", LINGERING]),
        check.Part("sound", "a.log", 20, ["-c", "print('fine')"]),
    ]
    assert not check.run_all(parts, 40, tmp_path, {})
    endings = [
        line.rpartition("  ")[2] for line in (tmp_path / "summary.txt").read_text().split("\n")
    ]
    assert [e.strip() for e in endings] == ["failed with status 1", "ran out of time", "passed", ""]
    assert "ZeroDivisionError" in (log := (tmp_path / "a.log").read_text()) and "fine" in log
    child = int((tmp_path / "b.log").read_text().split()[-1])
    assert any(time.sleep(0.1) or not is_running(child) for _ in range(100))


def test_the_kit_has_what_a_host_lacks_and_nothing_large():
    names = {each.partition("==")[0] for each in gather.carried()}
    assert {"flwr", "opacus", "pydantic-core", "cffi", "typing-extensions", "pytest"} <= names
    assert not {"torch", "numpy", "pillow", "sympy", "uv", "fedsim"} & names
