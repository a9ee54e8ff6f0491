"""Repeat published results, and print ours beside them. From the repository's root:

    python -m experiments.papers --only flamby_heart --heart FOLDER

Runs that an earlier call left are continued, or read if they are finished. The exit status is 1 if
a result misses the published one.
"""

import argparse
import glob
import statistics
import sys
from pathlib import Path

import fedsim

from ..benchmarks.common import row
from .published import RESULTS, Result

HERE = Path(__file__).parent
HEART_FILES = "processed.*.data"


def reproduce(result: Result, out: Path, heart: Path) -> bool:
    settings, accuracies, seconds = dict(result.settings), [], 0.0
    if result.file == "flamby_heart":
        settings["data.source"] = str(Path(glob.escape(str(heart)), HEART_FILES))
    for seed in range(result.seeds):
        experiment = fedsim.Experiment.load(HERE / f"{result.file}.toml", settings | {"seed": seed})
        folder = out / result.file / (result.run or result.variant) / f"seed-{seed}"
        rounds = fedsim.simulate(experiment, out=folder, resume=True).rounds
        scores = 100 * rounds[result.column]
        accuracies.append(scores.max() if result.is_best_round else scores.iloc[-1])
        seconds += rounds["seconds"].sum()

    mean = statistics.mean(accuracies)
    ours = f"{mean:.2f}" + (f" ± {statistics.stdev(accuracies):.2f}" if result.seeds > 1 else "")
    lands = result.is_matched_by(mean)
    figures = result.accuracy, ours, result.seeds, f"{seconds:.0f}", lands
    row(result.file, result.variant, *map(str, figures))
    return lands


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m experiments.papers",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    files = list(dict.fromkeys(result.file for result in RESULTS))
    parser.add_argument("--only", nargs="+", choices=files)
    parser.add_argument("--heart", type=Path, help="the folder of the UCI Heart Disease files")
    parser.add_argument("--out", type=Path, default=Path("runs/papers"))
    arguments = parser.parse_args()

    chosen, heart = arguments.only or files, arguments.heart or HERE.parent / "heart"
    if "flamby_heart" in chosen and not any(heart.glob(HEART_FILES)):
        missing = f"{heart} has no {HEART_FILES}. experiments/heart.toml says where to get them."
        if arguments.only or arguments.heart:
            parser.error(missing)
        print(f"FLamby is left out: {missing}", file=sys.stderr)
        chosen.remove("flamby_heart")

    row("experiment", "variant", "published, %", "ours, %", "seeds", "seconds", "lands")
    row(*["---"] * 7)
    landed = [reproduce(each, arguments.out, heart) for each in RESULTS if each.file in chosen]
    sys.exit(0 if all(landed) else 1)


if __name__ == "__main__":
    main()
