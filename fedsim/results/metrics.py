"""The metrics that a run folder may hold, and how each is shown to a reader."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

MISSING = "n/a"


@dataclass(frozen=True)
class Metric:
    name: str  # as in the column `test_{name}`
    label: str
    is_share: bool = False
    is_error: bool = False  # lower is better

    @property
    def title(self) -> str:
        return self.label[0].upper() + self.label[1:]

    @property
    def column(self) -> str:
        return f"test_{self.name}"

    def show(self, value: float | None, decimals: int = 1) -> str:
        """`decimals` are those of a percentage."""
        if value is None or math.isnan(value):
            return MISSING
        if self.is_share:
            return f"{value:.{decimals}%}"
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


ACCURACY = Metric("accuracy", "accuracy", is_share=True)
RMSE = Metric("rmse", "RMSE", is_error=True)
LOSS = Metric("loss", "loss", is_error=True)
METRICS = (
    ACCURACY,
    RMSE,
    LOSS,
    Metric("top5_accuracy", "top-5 accuracy", is_share=True),
    Metric("auc", "AUC"),
    Metric("f1", "F1"),
    Metric("micro_f1", "micro F1"),
    Metric("exact_match", "exact match", is_share=True),
    Metric("iou", "IoU"),
    Metric("dice", "Dice"),
    Metric("perplexity", "perplexity", is_error=True),
    Metric("psnr", "PSNR"),
    Metric("r2", "R²"),
    Metric("metric", "own metric"),
)
BY_NAME = {metric.name: metric for metric in METRICS}
# What the field of each other kind of target goes by. An image has an RMSE too, so it comes first.
_HEADLINES = {
    "image": BY_NAME["psnr"],
    "number": RMSE,
    "labels": BY_NAME["micro_f1"],
    "tokens": BY_NAME["perplexity"],
    "pixels": BY_NAME["iou"],
}


def metric_for(kind: str) -> Metric:
    """The one that a run with such a target is judged by."""
    return _HEADLINES.get(kind, ACCURACY)


def main_metric(columns: Container[str]) -> Metric:
    """The one that a run is judged by, from the keys of its summary or the columns of a table."""
    return next((metric for metric in _HEADLINES.values() if metric.column in columns), ACCURACY)


def plain_metric(columns: Container[str]) -> Metric:
    """The one that all tasks with classes share, or all those with numbers."""
    return RMSE if RMSE.column in columns else ACCURACY


def measured(facts: Mapping[str, Any], split: str) -> dict[Metric, float]:
    values = {metric: facts.get(f"{split}_{metric.name}") for metric in METRICS}
    return {metric: value for metric, value in values.items() if value is not None}
