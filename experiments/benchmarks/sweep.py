"""How much of a comparison's time is training."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import fedsim

from .common import EXPERIMENTS, Options, header, row, scratch

DIGITS = EXPERIMENTS / "digits.toml"
SWEEP = ("compare", "--epsilon", "1,3", "--vary", "client.optimizer.lr=0.5,1.0", "--seeds", "3")
ROUNDS = 35  # about half a second
WAYS = {
    "with a report for each run": (),
    "`--no-run-reports`": ("--no-run-reports",),
    "the same, with `--jobs 2`": ("--no-run-reports", "--jobs", "2"),
}


def compare(options: Options) -> None:
    """Whole commands. Start-up is a run of one round, from Python's start to its exit."""
    header(
        ["24 runs on the digits"], ["s", "start-up, s", "rounds, s", "less start-up, over rounds"]
    )
    settings = ("--set", f"rounds={options.rounds or ROUNDS}", "--set", f"device={options.device}")
    starts, taken = [], {name: [] for name in WAYS}
    for _ in range(options.repeats):
        with scratch() as folder:
            starts.append(timed(Path(folder), "run", *settings, "--set", "rounds=1"))
        for name, flags in WAYS.items():
            with scratch() as folder:
                seconds = timed(Path(folder), *SWEEP, *settings, *flags)
                rounds = fedsim.load_comparison(folder).scores["seconds"].sum()
                taken[name].append((seconds, starts[-1], rounds, (seconds - starts[-1]) / rounds))
    for name, turns in taken.items():
        *times, ratio = map(median, zip(*turns, strict=True))
        row(name, *(f"{seconds:.1f}" for seconds in times), f"{ratio:.2f}")


def timed(folder: Path, command: str, *arguments: str) -> float:
    words = [sys.executable, "-m", "fedsim", command, DIGITS, *arguments, "--out", folder]
    began = time.perf_counter()
    subprocess.run(words, check=True, capture_output=True)
    return time.perf_counter() - began
