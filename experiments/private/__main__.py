"""Tune private training on Fashion-MNIST, and score the result. See docs/defaults.md."""

import argparse
import time
from functools import partial
from pathlib import Path

import fedsim

from .cases import CLIENTS, MOVES, STARTS, Case
from .report import draw, scores_in, to_markdown
from .search import climb, inputs_for, training_images, validation_accuracy

STEPS = ("search", "score", "report")


def search(starts: list[Case], folder: Path) -> None:
    """Write each case's experiment file."""
    images = training_images(folder)
    for model in dict.fromkeys(start.model for start in starts):
        accuracy = partial(validation_accuracy, rows=inputs_for(model, images))
        for start in starts:
            if start.model == model:
                best = climb(start, MOVES[model], accuracy)
                best.path.parent.mkdir(exist_ok=True)
                best.path.write_text(best.to_toml())


def score(cases: list[Case], seeds: list[int], folder: Path, out: Path) -> None:
    """Run each case's file as it is, on all the training images."""
    for seed in seeds:
        for case in cases:
            started = time.process_time()
            experiment = fedsim.Experiment.load(
                case.path, {"seed": seed, "data.folder": str(folder)}
            )
            run_folder = out / case.name / f"seed-{seed}"
            run = fedsim.simulate(experiment, out=run_folder, resume=True, verbose=False)
            accuracy, seconds = run.summary["test_accuracy"], time.process_time() - started
            print(f"{case.name}, seed {seed}: test {accuracy:.2%}, {seconds:.0f} CPU s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.private", description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--models", nargs="+", choices=MOVES, default=MOVES)
    parser.add_argument("--levels", nargs="+", choices=CLIENTS, default=CLIENTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="to score")
    parser.add_argument(
        "--folder",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="with Fashion-MNIST's four .gz files (default: %(default)s)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default="runs/private",
        help="for the scored runs and the picture (default: %(default)s)",
    )
    options = parser.parse_args()
    cases = [c for c in STARTS if c.model in options.models and c.level in options.levels]
    try:
        if "search" in options.steps:
            search(cases, options.folder)
        if "score" in options.steps:
            score(cases, options.seeds, options.folder.resolve(), options.out)
        if "report" in options.steps:
            scores = scores_in(options.out, cases)
            print(to_markdown(scores))
            draw(scores, options.out / "defaults.svg")
    except (FileNotFoundError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
