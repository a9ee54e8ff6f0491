"""`fedsim audit`."""

import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from fedsim.cli.common import AsJson, Assignments, ExperimentFile, say, say_guarantee, working_on
from fedsim.errors import counted
from fedsim.terminal import console, showing_notices

if TYPE_CHECKING:
    from fedsim.audit import Audit

_CANARIES = {
    "sample": "rows, each present or removed on the toss of a coin",
    "client": "clients, each present or removed on the toss of a coin",
    "person": "persons with three rows, each present or removed on the toss of a coin",
    "local": "clients, each with one of two opposite data sets on the toss of a coin",
}


def audit(file: ExperimentFile, assignments: Assignments = None, as_json: AsJson = False) -> None:
    """Test a claimed epsilon by attacking one run, which gives a lower bound on epsilon.

    Exits with 1 if that bound is above the claim.
    """
    with showing_notices(), working_on(file, assignments) as experiment:
        from rich.progress import Progress

        from fedsim import audit as auditing

        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("auditing", total=experiment.rounds)
            result = auditing.audit(experiment, on_round=lambda: bar.advance(task))
    if as_json:
        say(json.dumps(asdict(result) | {"refuted": result.is_refuted}))
    else:
        is_shared = bool(experiment.privacy and experiment.privacy.noise == "shared")
        say_guarantee(_findings(result, is_shared or result.level == "client"))
    if result.is_refuted:
        raise typer.Exit(1)


def _findings(result: "Audit", saw_only_means: bool) -> dict[str, str]:
    from fedsim.privacy.guarantee import rounded_up

    claim = "Nothing, as there is no noise."
    if result.epsilon is not None:
        claim = f"Epsilon {rounded_up(result.epsilon)} at delta {result.delta:g}, for this run."
    clients = f"{result.clients:,} clients"
    if result.clients != result.own_clients:
        clients += f" in place of {result.own_clients:,}, at the same sampling rates"
    kind = "person" if result.unit == "person" else result.level
    seen = "each round's noised mean" if saw_only_means else "each client's replies"
    spread, further = "", {}
    if result.clients_per_canary > 1:
        spread = f", and is at {result.clients_per_canary} clients"
    if result.turns_beyond_limits is not None:
        seen += " and its cohort"
        further["Cohorts"] = (
            f"{counted(result.turns_beyond_limits, 'turn')} broke privacy.min_separation or "
            "max_participations."
        )
    if result.statistics_epsilon is not None:
        further["Statistics"] = (
            f"The private scales and scores are charged epsilon "
            f"{rounded_up(result.statistics_epsilon)}. Their measured sensitivity and noise give "
            f"{_rounded_down(result.statistics_epsilon_measured or 0)} or more. They were left "
            "out of the run with canaries."
        )
    return {
        "Audited": (
            f"The {result.level} level on the {result.engine} engine, for "
            f"{counted(result.rounds, 'round')}, with {clients}."
        ),
        "Canaries": (
            f"{result.canaries:,} {_CANARIES[kind]}. Each moves one weight that was added "
            f"to the model for it{spread}."
        ),
        "Attack": f"From {seen}, {result.right_guesses:,} of {result.guesses:,} guesses hit.",
        "Claimed": claim,
        "Lower bound": f"Epsilon {_rounded_down(result.epsilon_lower_bound)}, at 95% confidence.",
        "Gaussian fit": (
            f"Epsilon {_rounded_down(result.epsilon_fitted)} or more, if the canaries' scores are "
            "independent and Gaussian."
        ),
        "Loader": (
            f"With one {'person' if kind == 'person' else 'row'} or client more or less, "
            f"{result.other_rows_changed:,} of the other training rows changed."
        ),
        **further,
        "Verdict": _verdict(result),
    }


def _verdict(result: "Audit") -> str:
    if result.epsilon is None:
        return "There is no claim to test."
    if result.other_rows_changed:
        return (
            "FAILED. One row or client decides how others are read or held out, so the clip does "
            "not bound it. Do not rely on this epsilon. A warning above may name the cure."
        )
    if result.turns_beyond_limits:
        return (
            "FAILED. Clients took part sooner or more often than the accountant assumes. Do not "
            "rely on this epsilon."
        )
    if result.statistics_leak:
        return (
            "FAILED. The private statistics have too little noise for what they are charged. Do "
            "not rely on this epsilon."
        )
    if result.is_refuted:
        return (
            "FAILED. The run leaked more than it claims. A correct mechanism fails at most one "
            "audit in 20, so try another seed. Do not rely on this epsilon until that is "
            "explained."
        )
    if result.ceiling <= result.epsilon:
        return (
            "The bound is within the claim. That is evidence, not proof, and weak evidence: with "
            f"every guess right it would be {_rounded_down(result.ceiling)}, so the guesses could "
            "not have failed. For some that can, set privacy.epsilon to 1, and delta to 1e-5."
        )
    return "Passed. That is evidence, not proof: a small fault, or another attack, may still leak."


def _rounded_down(epsilon: float) -> str:
    return f"{math.floor(epsilon * 1000) / 1000:g}"
