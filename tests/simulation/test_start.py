"""What a small run need not wait for."""

import subprocess
import sys

PROGRAM = """
import os, sys, fedsim

def report(round):
    print(*{"torch._dynamo", "pandas", "sklearn", "scipy", "matplotlib"} & {*sys.modules}, "done")
    sys.stdout.flush()
    os._exit(0)

experiment = fedsim.Experiment(data={"source": "digits", "clients": 50}, engine="batched")
fedsim.simulate(experiment, out=sys.argv[1], on_round=report)
"""


def test_the_first_round_imports_no_slow_library(tmp_path):
    command = [sys.executable, "-c", PROGRAM, tmp_path / "run"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "done\n"
