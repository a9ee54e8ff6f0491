"""The table and the picture of the scored runs."""

import math
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

import fedsim

from .cases import CLIENTS, Case

_COLOURS = {"sample": "#c8620c", "client": "#2a6fbb"}
_LINES = {"edges": ("-", "fixed features"), "linear": ("--", "pixels")}


def scores_in(out: Path, cases: list[Case]) -> pd.DataFrame:
    """A row for each case that has finished runs. Accuracy is in percent."""
    rows = []
    for case in cases:
        summaries = [fedsim.load_run(path).summary for path in (out / case.name).glob("seed-*")]
        if finished := [summary for summary in summaries if summary["status"] == "finished"]:
            runs = pd.DataFrame(finished)
            accuracy = (100 * runs["test_accuracy"]).agg(["mean", "std"])
            rows.append(
                {**vars(case), **accuracy, "spent": runs["epsilon"].max(), "seeds": len(runs)}
            )
    if not rows:
        raise ValueError(f"{out} has no finished runs. Run the step `score` first.")
    return pd.DataFrame(rows)


def to_markdown(scores: pd.DataFrame) -> str:
    lines = ["| model | level | epsilon spent | test accuracy, % | seeds |", "| --- " * 5 + "|"]
    for row in scores.itertuples():
        spent = math.ceil(1000 * row.spent) / 1000
        accuracy = f"{row.mean:.1f}" + (f" ± {row.std:.1f}" if row.seeds > 1 else "")
        lines.append(f"| `{row.model}` | {row.level} | {spent:.3f} | {accuracy} | {row.seeds} |")
    return "\n".join(lines)


@matplotlib.rc_context({"font.size": 9, "svg.hashsalt": "fedsim"})
def draw(scores: pd.DataFrame, path: Path) -> None:
    """On a white ground of its own, so that it reads on a dark page too."""
    figure = Figure(figsize=(5.6, 2.7), layout="constrained", facecolor="white")
    axes = figure.subplots()
    for model, (dashes, inputs) in _LINES.items():
        for level, line in scores[scores["model"] == model].groupby("level"):
            label = f"{level} level, {CLIENTS[level]:,} clients\n{inputs}"
            style = {"color": _COLOURS[level], "linestyle": dashes, "marker": "o", "markersize": 4}
            axes.plot(line["epsilon"], line["mean"], label=label, **style)
    axes.set(xscale="log", xlabel="epsilon, at delta 1e-5", ylabel="test accuracy, %")
    axes.set_title("A private linear model on Fashion-MNIST", loc="left", fontsize=10)
    epsilons = scores["epsilon"].unique()
    axes.set_xticks(epsilons, map(str, epsilons))
    axes.minorticks_off()
    axes.grid(axis="y", color="#e4e7eb")
    axes.spines[["top", "right"]].set_visible(False)
    if axes.lines:
        figure.legend(loc="outside right center", frameon=False, labelspacing=1.2, handlelength=3)
    figure.savefig(path, metadata={"Date": None})
