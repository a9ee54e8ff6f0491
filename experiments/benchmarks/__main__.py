"""The benchmarks, as Markdown tables. From the repository's root:

    python -m experiments.benchmarks --parts peers --models mlp

A machine's speed drifts, so the sides of a ratio take turns, and their medians are compared.
Memory is the host's, from Linux's /proc.
"""

import argparse
import subprocess
import sys
import time
import traceback
from pathlib import Path

import torch

from fedsim.preparation.clients import find_device

from . import (
    cliffs,
    memory,
    methods,
    overheads,
    peers,
    population,
    privacy,
    ranks,
    shares,
    sweep,
    waits,
)
from .common import Options


def script(name: str, *arguments: str) -> None:
    """A benchmark that stands alone, and has options of its own."""
    if (path := Path(__file__).with_name(name)).exists():
        subprocess.run([sys.executable, path, *arguments], check=True)
    else:
        print(f"Skipped, as there is no {name}.")


PARTS = {
    "peers": peers.compare,
    "silos": privacy.silos,
    "skew": overheads.skew,
    "tiny": overheads.tiny_clients,
    "methods": methods.compare,
    "long": overheads.long_run,
    "start": overheads.start,
    "sweep": sweep.compare,
    "company": overheads.company,
    "shares": shares.split,
    "waits": waits.profile_all,
    "client-privacy": privacy.client_level,
    "calibration": privacy.calibration,
    "memory": memory.follow,
    "cliffs": cliffs.compare,
    "population": population.compare,
    "ranks": ranks.compare,
    "learner": lambda options: script("learner.py", "--device", options.device),
    "tables": lambda options: script("tables.py"),
    "deployment": lambda options: script("deployment.py"),
}


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m experiments.benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    models = sorted({*peers.ROUNDS, *privacy.SILO_MODELS, *cliffs.MODELS})
    for name, choices in {
        "parts": list(PARTS),
        "models": models,
        "partitions": list(peers.PARTITIONS),
        "sides": list(peers.SIDES),
    }.items():
        parser.add_argument(
            f"--{name}", nargs="+", default=choices, choices=choices, metavar="NAME",
            help=f"some of: {', '.join(choices)}",
        )  # fmt: skip
    parser.add_argument("--repeats", type=positive, default=3, help="turns for each side")
    parser.add_argument("--rounds", type=positive, help="in a turn; each workload has its own")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    try:
        arguments.device = str(find_device(arguments.device))
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    return arguments


def main() -> None:
    arguments = vars(parse())
    parts, options, failed = arguments.pop("parts"), Options(**arguments), []
    print(f"torch {torch.__version__} on {options.device}, threads: {torch.get_num_threads()}")
    for part in parts:
        print(f"\n## {part}", flush=True)
        started = time.perf_counter()
        try:
            PARTS[part](options)
        except Exception:  # the other parts are still worth having
            traceback.print_exc()
            failed.append(part)
        print(f"({part} took {time.perf_counter() - started:.0f} s)", file=sys.stderr)
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
