"""Resident memory over 500 rounds of "many small clients". Reads Linux's /proc."""

import argparse
import re
import statistics
import tempfile
from pathlib import Path

import fedsim

WORKLOAD = Path(__file__).parents[1] / "fashion_mnist.toml"
ROUNDS, WINDOW = 500, 100


def megabytes(field: str) -> float:
    kibibytes = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kibibytes) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mlp")
    parser.add_argument("--partition", default="iid")
    options = parser.parse_args()

    settings = {"rounds": ROUNDS, "model.name": options.model, "data.partition": options.partition}
    resident: list[float] = []
    with tempfile.TemporaryDirectory(dir=".") as folder:
        fedsim.simulate(
            fedsim.Experiment.load(WORKLOAD, settings | {"device": "cpu"}),
            out=folder,
            on_round=lambda _: resident.append(megabytes("VmRSS")),
            verbose=False,
        )
    means = [statistics.mean(resident[at : at + WINDOW]) for at in range(0, ROUNDS, WINDOW)]
    print(f"Mean MB in each {WINDOW} rounds:", ", ".join(f"{mean:,.0f}" for mean in means))
    print(f"Last over first: {means[-1] / means[0]:.2f}")
    print(f"Peak, from start to report: {megabytes('VmHWM'):,.0f} MB")


if __name__ == "__main__":
    main()
