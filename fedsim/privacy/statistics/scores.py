"""Private scores of one model on held-out rows: `measure` at a site, `estimate_scores` after it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fedsim.data.federation import ClientData, Indices, Target
from fedsim.device_errors import raise_device_error
from fedsim.evaluation.objective import Objective
from fedsim.privacy.statistics.moments import ask_for_moments, noise_errors
from fedsim.privacy.statistics.queries import Ask, Histograms, Moments, Noised

STEPS = 3
MOST_OUTPUTS = 100

_BATCH_SIZE = 500
_GROUPS = 10  # of the calibration curve
_LEAST_COUNT = 3.0  # deviations of its noise, below which a count is too unsure to divide by
# The columns for classes. A probability has 2 added where its class is the row's own.
_LOSS, _IS_RIGHT, _CALIBRATION, _EACH_CLASS = range(4)


def can_score(target: Target) -> bool:
    return target.kind in ("class", "number") and target.outputs <= MOST_OUTPUTS


def loss_cap(target: Target) -> float:
    """The cross-entropy of giving the right class a hundredth of an even chance."""
    return math.log(100 * target.outputs)


def value_count(target: Target) -> int:
    if target.kind == "number":
        return 2 * target.outputs
    return _EACH_CLASS + (target.outputs if target.outputs > 2 else 0)


def measure(
    model: nn.Module, objective: Objective, data: ClientData, rows: Indices, units: Indices | None
) -> np.ndarray:
    """[rows, values] for the queries. `units` names each row's, unless each row is one.

    The model sees one unit at a time. The rows of one that raises are NaN, and so count nowhere.
    """
    objective = replace(objective, metric=None, has_auc=True)
    values = np.full((len(rows), value_count(objective.target)), np.nan)
    units = np.arange(len(rows)) if units is None else units
    order = np.argsort(units, kind="stable")
    model.eval()
    for own in np.split(order, np.flatnonzero(np.diff(units[order])) + 1):
        try:
            for first in range(0, len(own), _BATCH_SIZE):
                places = own[first : first + _BATCH_SIZE]
                x, y = data.read(rows[places])
                with torch.no_grad():
                    found = objective.measure(model(objective.convention.prepared(x, y)), y)
                values[places] = _values({k: v.cpu().double().numpy() for k, v in found.items()})
        except Exception as error:
            raise_device_error(error)
            values[own] = np.nan
    return values


@np.errstate(all="ignore")
def _values(found: dict[str, np.ndarray]) -> np.ndarray:
    if "error" in found:
        return np.column_stack([np.abs(found["error"]), found["y"]])
    confidence, label, is_right = found["confidence"], found["label"], found["accuracy"]
    if confidence.shape[1] == 1:  # the log odds of the positive class
        marked = [1 / (1 + np.exp(-confidence[:, 0])) + 2 * label]
    else:
        chances, is_own = np.exp(confidence), label[:, None] == np.arange(confidence.shape[1])
        marked = [chances.max(axis=1) + 2 * is_right, chances + 2 * is_own]
    return np.column_stack([found["loss"], is_right, *marked])


def bins_for(units: float, noise: float) -> int:
    """Ties cost an AUC about 1 / bins^2, and noise sqrt(bins). Both arguments must be public."""
    return _GROUPS * int(np.clip((units / noise) ** 0.4 / 10 if noise else math.inf, 1, 20))


def estimate_scores(ask: Ask, target: Target, bins: int) -> dict[str, Any]:
    """In `STEPS` queries. `scores` is empty if the noise hides the rows. `errors` has the standard
    error that the noise gives each score. `bins` is a multiple of ten.
    """
    return _of_classes(ask, target, bins) if target.kind == "class" else _of_numbers(ask, target)


def _of_numbers(ask: Ask, target: Target) -> dict[str, Any]:
    estimates, sums = ask_for_moments(ask, range(value_count(target)))
    if None in estimates(sums):
        return {"scores": {}, "errors": {}}

    def read(sums: Noised) -> dict[str, float]:
        found = np.array([(e.count, e.mean, e.deviation) for e in estimates(sums) if e])
        (_, mean, deviation), (_, _, spread) = (half.T for half in np.split(found, 2))
        squared = mean**2 + deviation**2
        return {
            "count": float(found[:, 0].mean()),
            "rmse": float(target.scale * np.sqrt(squared).mean()),
            "mae": float(target.scale * mean.clip(min=0).mean()),
            "r2": float((1 - squared / (spread**2).clip(min=1e-30)).mean()),
        }

    return {"scores": read(sums), "errors": noise_errors(read, sums)}


def _of_classes(ask: Ask, target: Target, bins: int) -> dict[str, Any]:
    # Narrow near 0 and 1, where a good model's probabilities crowd.
    grid = np.sin(np.linspace(0, np.pi / 2, 2 * bins + 1)) ** 2
    inner, middles = grid[2:-1:2], grid[1::2]
    marked, half = [*inner.tolist(), 1.5, *(inner + 2).tolist()], loss_cap(target) / 2
    each = list(range(_EACH_CLASS, value_count(target)))
    queries = (
        Moments(columns=[_LOSS], centres=[half], radii=[half]),
        Histograms(columns=[_IS_RIGHT, _CALIBRATION], edges=[[0.5], marked])
        if each
        else Histograms(columns=[_IS_RIGHT], edges=[[0.5]]),
        Histograms(columns=each or [_CALIBRATION], edges=[marked] * max(len(each), 1)),
    )
    answers = [ask(query) for query in queries]

    def curve(outcomes: Noised, ranks: Noised) -> tuple[np.ndarray, ...]:
        """For each group of bins: its count, how many were true, how many the model expected to be,
        and the variance that the noise gives the difference.
        """
        held = outcomes if each else ranks
        false, true = held.vector[-2 * bins :].reshape(2, bins)
        variance = held.deviation**2 * (middles**2 + (1 - middles) ** 2)
        parts = false + true, true, (false + true) * middles, variance
        return tuple(part.reshape(_GROUPS, -1).sum(axis=1) for part in parts)

    def read(losses: Noised, outcomes: Noised, ranks: Noised) -> dict[str, float]:
        wrong, right = outcomes.vector[:2]
        count = max(wrong + right, outcomes.deviation, 1e-9)
        _, true, expected, variance = curve(outcomes, ranks)
        gaps = np.sqrt(((true - expected) ** 2 - variance).clip(min=0))
        least = ranks.deviation * math.sqrt(bins)  # a class this small could be noise alone
        areas = [_auc(part[:bins], part[bins:], least) for part in ranks.by_column(queries[2])]
        # A mean over only the classes that the noise happens to let through would mislead.
        defined = [] if least and None in areas else [a for a in areas if a is not None]
        found = {
            "loss": half * np.clip(1 + losses.vector[1] / max(losses.vector[0], 1e-9), 0, 2),
            "accuracy": np.clip(right / count, 0, 1),
            "auc": np.mean(defined).clip(0, 1) if defined else math.nan,
            "calibration_error": min(gaps.sum() / count, 1),
        }
        return {name: float(value) for name, value in ({"count": count} | found).items()}

    scores = read(*answers)
    if scores["count"] <= max(_LEAST_COUNT * math.sqrt(2) * answers[1].deviation, 1e-9):
        return {"scores": {}, "errors": {}}
    errors = noise_errors(read, *answers)
    errors = {name: error for name, error in errors.items() if math.isfinite(error + scores[name])}
    counts, true, expected, variance = curve(*answers[1:])
    noise = answers[1 if each else 2].deviation * math.sqrt(2 * bins / _GROUPS)
    lows, highs = grid[: -1 : 2 * bins // _GROUPS], grid[2 * bins // _GROUPS :: 2 * bins // _GROUPS]
    points = [
        {
            "count": float(counts[at]),
            "predicted": float(np.clip(expected[at] / counts[at], lows[at], highs[at])),
            "observed": float(np.clip(true[at] / counts[at], 0, 1)),
            "error": float(math.sqrt(variance[at]) / counts[at]),
        }
        for at in np.flatnonzero(counts > _LEAST_COUNT * noise)
    ]
    return {"scores": {n: scores[n] for n in errors}, "errors": errors, "calibration": points}


def _auc(outside: np.ndarray, inside: np.ndarray, least: float) -> float | None:
    """Pairs in one bin count half. Negative counts stay, as cutting them off would bias it."""
    if min(outside.sum(), inside.sum()) <= least:
        return None
    return float(inside @ (outside.cumsum() - outside / 2) / (outside.sum() * inside.sum()))
