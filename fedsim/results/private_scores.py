"""A run's noised scores, as a reader is shown them."""

from typing import Any

from fedsim.results.metrics import METRICS, Metric

HIDDEN = "There are too few held-out rows to show through the noise."

_OWN = Metric("calibration_error", "calibration error", is_share=True), Metric("mae", "MAE")


def shown(summary: dict[str, Any]) -> dict[str, str]:
    """By label, each score with the standard error that the noise gives it."""
    released = summary["private_scores"]
    scores, errors, found = released["scores"], released["errors"], {}
    for metric in (metric for metric in (*METRICS, *_OWN) if metric.name in scores):
        value, error = _show(metric, scores[metric.name], 3), _show(metric, errors[metric.name], 2)
        found[metric.label] = f"{value} ± {error}"
    if "accuracy" in scores:
        found.setdefault("AUC", "hidden by the noise")
    if scores:
        unit = summary["privacy"].get("unit", "row")
        unit = unit if summary["privacy"]["level"] == "sample" else "client"
        found[f"{unit}s"] = f"{scores['count']:,.0f} ± {errors['count']:,.0f}"
    return found


def _show(metric: Metric, value: float, digits: int) -> str:
    return metric.show(value if metric.is_share else float(f"{value:.{digits}g}"))
