"""What an experiment will spend, from the mechanism that would run it."""

from typing import Any

from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import prepare
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.plan import PrivacyPlan
from fedsim.privacy.secure_aggregation import WITHOUT_NOISE


def forecast(experiment: Experiment) -> dict[str, Any]:
    """Where clients differ, the plain keys are those of the one that spends most."""
    # Neither the device nor the engine bears on the spend.
    experiment = experiment.updated({"device": "cpu", "engine": "loop"})
    if experiment.server.secure_aggregation and not experiment.privacy:
        prepare(experiment, Objects())  # for what it refuses
        return {"epsilon": None, "delta": None, "guarantee": WITHOUT_NOISE}
    return of_plan(prepare(experiment, Objects()).privacy if experiment.privacy else None)


def of_plan(mechanism: PrivacyPlan | None) -> dict[str, Any]:
    if not isinstance(mechanism, Mechanism):
        raise InputError("There is no [privacy] table. Add one, with a level and an epsilon.")
    allowed = mechanism.allowed_steps
    steps = allowed - allowed % mechanism.steps_per_round.clip(1)  # only whole rounds are taken
    charged = steps > 0 if steps.any() else slice(None)
    epsilon = mechanism.accounts.largest(steps) if mechanism.has_noise else None
    columns = {
        "noise_multiplier": mechanism.noise_multipliers,
        "sample_rate": mechanism.rates,
        "steps": steps,
    }
    ranges = {k: [v[charged].min().item(), v[charged].max().item()] for k, v in columns.items()}
    worst = mechanism.accounts.each(steps).argmax() if mechanism.has_noise else steps.argmax()
    statistics = {
        "noise_multiplier": mechanism.releases.noise_multiplier,
        "steps": mechanism.planned_statistics,
    }
    return {
        "epsilon": epsilon,
        "delta": mechanism.terms.delta if mechanism.has_noise else None,
        **{key: column[worst].item() for key, column in columns.items()},
        "ranges": ranges,
        **({"statistics": statistics} if mechanism.planned_statistics else {}),
        "level": mechanism.level,
        "stops_early": mechanism.falls_short,
        "guarantee": mechanism.statement(epsilon, steps, mechanism.planned_statistics),
    }
