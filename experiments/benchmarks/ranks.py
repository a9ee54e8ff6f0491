"""Two ranks under torchrun beside one process, with one thread each."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

import pandas as pd
from safetensors.torch import load_file
from torch import Tensor

from .common import EXPERIMENTS, SMALL_CLIENTS, Options, Settings, header, length, ms, row, scratch

ROUNDS = 4  # in a turn, which here is a whole run
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
LAUNCHERS = ([], [*TORCHRUN, "--nproc-per-node", "2"])
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def compare(options: Options) -> None:
    header(["model"], ["one rank, ms", "two ranks, ms", "times as fast", "largest gap in a weight"])
    turns = options.turns(ROUNDS)
    for model in options.chosen(["lenet"]):
        settings = {"model.name": model, "device": options.device} | length(turns[:1])
        runs = [[run(launcher, settings) for launcher in LAUNCHERS] for _ in turns]
        one, two = (statistics.median(turn[side][0] for turn in runs) for side in (0, 1))
        (_, alone), (_, split) = runs[-1]
        gap = max(float((alone[key] - split[key]).abs().max()) for key in alone)
        row(f"`{model}`", ms(one), ms(two), f"{one / two:.2f}", f"{gap:.1g}")


def run(launcher: list[str], settings: Settings) -> tuple[float, dict[str, Tensor]]:
    """Mean seconds a round, and the model."""
    with scratch() as folder:
        command = [sys.executable, *launcher, "-m", "fedsim", "run", SMALL_CLIENTS, "--out", folder]
        command += [f"--set={key}={value}" for key, value in settings.items()]
        done = subprocess.run(
            command,
            cwd=EXPERIMENTS.parent,
            env=os.environ | ENVIRONMENT,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"A run failed:\n{done.stderr}")
        seconds = pd.read_csv(Path(folder, "rounds.csv")).seconds[1:-1].mean()
        return seconds, load_file(Path(folder, "model.safetensors"))
