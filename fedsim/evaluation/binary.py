"""How well scores tell a yes from a no, as a validation study reports it.

Every function takes each row's log odds and whether it is positive. A figure that is not defined
is None. Intervals are at 95%, and take the rows to be independent.
"""

from typing import Any

import numpy as np
from scipy import optimize, special, stats

_Z = float(stats.norm.ppf(0.975))
_GROUPS = 10
_ROWS_PER_GROUP = 10  # at least, or a group's observed share would be mostly noise


def discrimination(logits: np.ndarray, is_positive: np.ndarray, cutoff: float) -> dict[str, Any]:
    is_called = logits > cutoff
    tp, fp, fn, tn = (
        int(np.count_nonzero((is_called == called) & (is_positive == positive)))
        for called in (True, False)
        for positive in (True, False)
    )
    return {
        "positives": tp + fn,
        "true_positives": tp,
        "false_positives": fp,
        "false_negatives": fn,
        "true_negatives": tn,
        "auc": _auc(logits, is_positive),
        "sensitivity": _share(tp, tp + fn),
        "specificity": _share(tn, tn + fp),
        "ppv": _share(tp, tp + fp),
        "npv": _share(tn, tn + fn),
    }


def calibration(logits: np.ndarray, is_positive: np.ndarray) -> dict[str, Any]:
    risks = special.expit(logits)
    count = int(np.clip(len(risks) // _ROWS_PER_GROUP, 1, _GROUPS))
    edges = np.quantile(risks, np.arange(1, count) / count)
    groups = np.searchsorted(edges, risks)  # so equal risks share a group
    members = (groups == group for group in np.unique(groups))
    return {
        "brier": float(np.mean((risks - is_positive) ** 2)),
        "mean_predicted": float(risks.mean()),
        "calibration_intercept": _intercept(logits, is_positive),
        "calibration_slope": _slope(logits, is_positive),
        "calibration": [
            {
                "rows": int(rows.sum()),
                "predicted": float(risks[rows].mean()),
                "observed": float(is_positive[rows].mean()),
            }
            for rows in members
        ],
    }


def _share(count: int, total: int) -> dict[str, float | None] | None:
    """With Wilson's interval."""
    if not total:
        return None
    interval = stats.binomtest(count, total).proportion_ci(method="wilson")
    return {"value": count / total, "low": float(interval.low), "high": float(interval.high)}


def _auc(logits: np.ndarray, is_positive: np.ndarray) -> dict[str, float | None] | None:
    """With DeLong's interval, from the share of the other class that each row outranks."""
    if is_positive.all() or not is_positive.any():
        return None
    ranks = stats.rankdata(logits)
    shares = [
        (ranks[own] - stats.rankdata(logits[own])) / np.count_nonzero(~own)
        for own in (is_positive, ~is_positive)
    ]
    auc = float(shares[0].mean())
    variance = sum(s.var(ddof=1) / len(s) for s in shares) if min(map(len, shares)) > 1 else 0
    if not variance:  # an interval of no width would claim certainty
        return {"value": auc, "low": None, "high": None}
    margin = _Z * float(variance) ** 0.5
    return {"value": auc, "low": max(0.0, auc - margin), "high": min(1.0, auc + margin)}


def _intercept(logits: np.ndarray, is_positive: np.ndarray) -> float | None:
    """What must be added to the log odds for the mean risk to be the observed share."""
    if (share := is_positive.mean()) in (0, 1):
        return None
    bound = np.abs(logits).max() + abs(special.logit(share)) + 1
    return optimize.brentq(lambda a: special.expit(logits + a).mean() - share, -bound, bound)


def _slope(logits: np.ndarray, is_positive: np.ndarray) -> float | None:
    """Of a logistic regression on the log odds. It has none unless the two classes overlap."""
    from sklearn.linear_model import LogisticRegression  # slow to import

    yes, no = logits[is_positive], logits[~is_positive]
    if not (len(yes) and len(no) and yes.min() < no.max() and no.min() < yes.max()):
        return None
    standard = (logits - logits.mean()) / logits.std()
    fitted = LogisticRegression(C=1e12, tol=1e-8, max_iter=1000).fit(standard[:, None], is_positive)
    return float(fitted.coef_[0, 0] / logits.std())
