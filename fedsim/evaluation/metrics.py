"""From what was measured of each row to metrics, by way of totals that add up over sites."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from fedsim.data.federation import Indices
from fedsim.evaluation.objective import Objective

# Each is `[groups]`, or `[groups, outputs]` where there is one for each class or number.
Totals = dict[str, np.ndarray]

_MEANS = ("loss", "accuracy", "top5_accuracy", "exact_match", "mse", "psnr", "metric")
_SUMS = (*_MEANS, "tokens", "right_tokens", "token_loss", "entropy")  # a pixel counts as a token


def add_up(values: Mapping[str, np.ndarray], groups: Indices, count: int, outputs: int) -> Totals:
    """`values` are from `Objective.measure`, and `groups` has each row's, from 0 up to `count`."""
    total = partial(np.bincount, groups, minlength=count)
    totals = {"rows": total(), **{name: total(values[name]) for name in _SUMS if name in values}}

    def by_output(output: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        cells = (groups * outputs + output.T).T.ravel()
        return np.bincount(cells, weights, count * outputs).reshape(count, outputs)

    if "label" in values:
        labels, predicted = values["label"], values["predicted"]
        totals["labelled"] = labelled = by_output(labels)
        totals["right"] = by_output(labels, values["accuracy"])
        # A model may give more scores than there are classes.
        totals["predicted"] = by_output(predicted.clip(max=outputs - 1), predicted < outputs)
        if "confidence" in values:
            totals["pairs"] = labelled * (totals["rows"][:, None] - labelled)
            totals["wins"] = _wins(values["confidence"], labels, groups, labelled)
    if "labelled" in values:  # a row has several classes: its labels, or those of its pixels
        each = np.broadcast_to(np.arange(outputs), values["labelled"].shape)
        for name in "labelled", "predicted", "right":
            totals[name] = by_output(each, values[name].ravel())
        if "confidence" in values:
            inside = totals["labelled"].astype(np.int64)
            outside = totals["rows"][:, None] - inside
            totals["pairs"], totals["wins"] = inside * outside, np.zeros(inside.shape)
            for at, labels in enumerate(values["labelled"].T):
                both = np.stack([outside[:, at], inside[:, at]], axis=1)
                wins = _wins(values["confidence"][:, at, None], labels, groups, both)
                totals["wins"][:, at] = wins[:, 1]
    if "error" in values:
        y, error = values["y"].astype(float), values["error"].astype(float)
        each = np.broadcast_to(np.arange(outputs), y.shape)
        for name, terms in {"y": y, "squared_y": y**2, "squared_error": error**2}.items():
            totals[name] = by_output(each, terms.ravel())
    return totals


@np.errstate(all="ignore")
def metrics_of(totals: Totals, objective: Objective) -> dict[str, np.ndarray]:
    """Each of the objective's metrics, for each group. NaN where it is not defined."""
    rows = totals["rows"]
    found = {name: totals[name] / rows for name in _MEANS if name in totals}
    if "tokens" in totals:
        found["accuracy"] = totals["right_tokens"] / totals["tokens"]
    if "token_loss" in totals:
        found["loss"] = totals["token_loss"] / totals["tokens"]
    if objective.target.kind == "tokens":
        entropy = totals["entropy" if "entropy" in totals else "token_loss"]
        found["perplexity"] = np.exp(entropy / totals["tokens"])
    over_classes = _mean_ratio if objective.target.kind == "labels" else _over_classes
    if "labelled" in totals:
        right, either = totals["right"], totals["labelled"] + totals["predicted"]
        found["f1"] = found["dice"] = over_classes(2 * right, either)
        found["iou"] = over_classes(right, either - right)
        found["micro_f1"] = 2 * right.sum(axis=1) / either.sum(axis=1)
    if "wins" in totals:
        found["auc"] = over_classes(totals["wins"], totals["pairs"])
    if "mse" in found:
        found["rmse"] = np.sqrt(found["mse"])
    if "squared_error" in totals:
        errors, squares = totals["squared_error"], totals["squared_y"]
        spread = squares - totals["y"] ** 2 / rows[:, None]
        spread[spread <= 1e-12 * squares] = np.nan  # labels that are all alike, but for rounding
        found["rmse"] = abs(objective.target.scale) * np.sqrt(errors / rows[:, None]).mean(axis=1)
        found["r2"] = (1 - errors / spread).mean(axis=1)
    return {name: found.get(name, np.full(len(rows), np.nan)) for name in objective.metrics}


def combine(sites: Sequence[Mapping[str, list[float]]], objective: Objective) -> dict[str, float]:
    """The metrics of all the sites' rows together, from each one's `Scores.totals()`.

    They are exact, except that AUC counts only the pairs of rows that are at the same site.
    """
    shared = set.intersection(*(set(site) for site in sites))
    totals = {name: np.sum([site[name] for site in sites], axis=0) for name in shared}
    totals |= {name: totals[name][None] for name in shared - {"rows", *_SUMS}}
    return {name: float(value[0]) for name, value in metrics_of(totals, objective).items()}


def _over_classes(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """The ratio for the second of two classes; of more, its mean over those that have one."""
    if numerators.shape[1] == 2:
        return numerators[:, 1] / denominators[:, 1]
    return _mean_ratio(numerators, denominators)


def _mean_ratio(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    is_defined = denominators > 0
    return (numerators / denominators).sum(axis=1, where=is_defined) / is_defined.sum(axis=1)


def _wins(
    confidence: np.ndarray, labels: Indices, groups: Indices, labelled: np.ndarray
) -> np.ndarray:
    """For each group and class, the pairs of a row in it and one outside that are in order.

    A tie counts half. This is Mann and Whitney's U, from ranks. Two classes have one column.
    """
    count, classes = labelled.shape
    sizes = labelled.sum(axis=1)
    starts = sizes.cumsum() - sizes
    wins = np.zeros(labelled.shape)
    for label, column in enumerate(confidence.T, start=classes - confidence.shape[1]):
        keys = (groups << 32) + _as_ordered_integers(column)
        members = np.sort(keys[labels == label])
        keys.sort()
        ranks = (keys.searchsorted(members) + keys.searchsorted(members, "right")) / 2
        inside = labelled[:, label]
        rank_sums = np.bincount(np.repeat(np.arange(count), inside), ranks, count)
        wins[:, label] = rank_sums - inside * starts - inside**2 / 2
    if (is_nan := np.isnan(confidence)).any():
        wins[groups[is_nan.any(axis=1)]] = np.nan
    return wins


def _as_ordered_integers(values: np.ndarray) -> np.ndarray:
    """So that one quick sort of integers ranks float32 values within every group."""
    bits = (values + np.float32(0)).view(np.int32)  # the sum turns -0 into 0
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
