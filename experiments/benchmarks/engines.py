"""Whole rounds of "many small clients" on both engines, with statistics and checkpoints on.

The engines take turns in one process, because only a ratio taken in one run means anything.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch

import fedsim

WORKLOAD = Path(__file__).parents[1] / "fashion_mnist.toml"
WARM_UP_ROUNDS = 2
ROUNDS = {"linear": 30, "mlp": 10, "lenet": 5}


def run(settings: dict[str, object], rounds: int) -> tuple[float, float]:
    """Mean milliseconds a round, and the accuracy reached, so that a fast wrong answer shows."""
    total = WARM_UP_ROUNDS + rounds + 1  # the last round also scores the model
    settings = settings | {"rounds": total, "server.evaluate_every": total}
    with tempfile.TemporaryDirectory(dir=".") as folder:
        result = fedsim.simulate(
            fedsim.Experiment.load(WORKLOAD, settings), out=folder, verbose=False
        )
        seconds = result.rounds.seconds[WARM_UP_ROUNDS:-1]
        return 1000 * seconds.mean(), result.summary["test_accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--models", nargs="+", default=list(ROUNDS), choices=ROUNDS)
    parser.add_argument("--partitions", nargs="+", default=["iid", "dirichlet"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| model | partition | loop, ms | batched, ms | ratio | accuracy: loop, batched |")
    print("| --- | --- | ---: | ---: | ---: | --- |")
    for model in options.models:
        for partition in options.partitions:
            settings = {"device": options.device, "model.name": model, "data.partition": partition}
            turns = [
                [run(settings | {"engine": name}, ROUNDS[model]) for name in ("loop", "batched")]
                for _ in range(options.repeats)
            ]
            loop, batched = (statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
            accuracies = ", ".join(f"{accuracy:.1%}" for _, accuracy in turns[0])
            print(
                f"| {model} | {partition} | {loop:,.0f} | {batched:,.0f} | {loop / batched:.1f} "
                f"| {accuracies} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
