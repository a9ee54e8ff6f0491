"""A run's guarantee, in plain words."""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context

PUBLIC = "The columns, categories, classes and scaling are public."
_NOT_COVERED = (
    "Training loss, per-client metrics and class counts, the share clipped, the signal-to-noise "
    "ratio, cohort sizes, clients' own models and their scores, and scores on clients' held-out "
    "rows or own test sets: these are diagnostics. Nor scaling or classes learnt from the data, or "
    "the tuning of settings."
)
_SEEDED = (
    "The noise is seeded, and whoever knows the seed can subtract it. This run measures the cost "
    "of privacy, and is not itself a private release. For one, set privacy.secure = true."
)
_SECURE = (
    "The noise comes from a cryptographic generator keyed by the operating system. Release the "
    "model, and keep the rest of the run folder private."
)


@dataclass(frozen=True)
class ThreatModel:
    unit: str
    adversary: str
    assumptions: str


def guarantee(
    level: str, threat: ThreatModel, epsilon: float | None, delta: float, secure: bool
) -> dict[str, str]:
    """Sentences under headings, for a spend of `epsilon`."""
    if epsilon is None or math.isinf(epsilon):
        return {"Guarantee": f"None. This run clips at the {level} level, with no noise."}
    return {
        "Guarantee": (
            f"Epsilon {rounded_up(epsilon)} at delta {delta:g}, for every round's "
            "model and whatever is computed from the models and public test data."
        ),
        "Protects": threat.unit,
        "Against": threat.adversary,
        "Assumes": f"{threat.assumptions} {PUBLIC}",
        "Not covered": _NOT_COVERED,
        "Randomness": _SECURE if secure else _SEEDED,
    }


def rounded_up(epsilon: float, digits: int = 4) -> str:
    """Up, since a smaller number would claim more privacy than there is."""
    rounded = Context(prec=digits, rounding=ROUND_CEILING).create_decimal(repr(float(epsilon)))
    return f"{float(rounded):g}"
