"""From a CSV file of 50 columns to rows that are ready to train on, against `pandas.read_csv`.

Each reading runs in a process of its own, and is timed after its imports. Reads Linux's /proc.
"""

import argparse
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import fedsim.data.tables.loader
from fedsim.preparation.data import load_federation
from fedsim.preparation.objects import Objects

NUMBERS, CATEGORIES, BLOCK = 40, 7, 50_000  # and a date, a site and a label


def write_table(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    for start in range(0, rows, BLOCK):
        size = min(BLOCK, rows - start)
        numbers = rng.normal(50, 20, (size, NUMBERS)).round(3)
        numbers[:, :5][rng.random((size, 5)) < 0.05] = np.nan
        frame = pd.DataFrame(numbers).add_prefix("number ")
        for at in range(CATEGORIES):
            frame[f"category {at}"] = rng.choice(["north", "south", "east", "west"], size)
        frame["date"] = np.datetime64("2020-01-01") + rng.integers(1500, size=size)
        frame["site"] = rng.choice([f"site {at}" for at in range(100)], size)
        frame["label"] = rng.choice(["no", "yes"], size)
        frame.to_csv(path, mode="a", header=not start, index=False)


def megabytes(field: str) -> float:
    kibibytes = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kibibytes) * 1024 / 1e6


def measure(reader: str, path: Path) -> tuple[float, float]:
    """Seconds, and the peak of the memory that it added."""
    data = {"source": str(path), "label": "label", "client_column": "site"}
    settings = fedsim.Experiment(data=data).data
    before, start = megabytes("VmRSS"), time.perf_counter()
    if reader == "pandas":
        pd.read_csv(path)
    else:
        load_federation(settings, Objects(), 0, torch.device("cpu"))
    return time.perf_counter() - start, megabytes("VmHWM") - before


def best_of(repeats: int, reader: str, path: Path) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        return min(pool.map(measure, [reader] * repeats, [path] * repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    print("| rows | file, MB | pandas, s | fedsim, s | ratio | pandas, MB | fedsim, MB |")
    print("| --- " * 7 + "|")
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for rows in (options.rows // 10, options.rows):
            write_table(path := Path(folder, f"{rows}.csv"), rows)
            theirs, ours = (best_of(options.repeats, name, path) for name in ("pandas", "fedsim"))
            results.append(ours)
            print(
                f"| {rows:,} | {path.stat().st_size / 1e6:,.0f} | {theirs[0]:.2f} | {ours[0]:.2f} "
                f"| {ours[0] / theirs[0]:.2f} | {theirs[1]:,.0f} | {ours[1]:,.0f} |"
            )
    seconds, memory = (large / small for small, large in zip(*results, strict=True))
    print(f"Ten times the rows take {seconds:.1f} times the time and {memory:.1f} the memory.")


if __name__ == "__main__":
    main()
