"""`fedsim privacy`."""

import json
import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedsim.cli.common import AsJson, Assignments, say, say_guarantee, working_on
from fedsim.errors import InputError
from fedsim.terminal import showing_notices

if TYPE_CHECKING:
    from fedsim.experiment import Experiment

logger = logging.getLogger(__name__)


def privacy(
    file: Annotated[
        Path | None, typer.Argument(metavar="[EXP.toml]", help="The experiment file.")
    ] = None,
    assignments: Assignments = None,
    sample_rate: Annotated[
        float | None, typer.Option(help="The chance that a step samples an example.")
    ] = None,
    steps: Annotated[int | None, typer.Option(help="The number of noised steps.")] = None,
    delta: Annotated[float | None, typer.Option(help="The guarantee's delta.")] = None,
    noise_multiplier: Annotated[
        float | None, typer.Option(help="Find the epsilon that this noise gives.")
    ] = None,
    epsilon: Annotated[
        float | None, typer.Option(help="Find the noise that this epsilon needs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print an experiment's noise and privacy guarantee, without training.

    With no file, give --sample-rate, --steps, --delta, and --noise-multiplier or --epsilon.
    """
    numbers = sample_rate, steps, delta, noise_multiplier, epsilon
    with showing_notices():
        if file is None:
            if assignments:
                raise InputError("--set needs an experiment file.")
            answer = _calculate(*numbers)
        elif any(number is not None for number in numbers):
            raise InputError("With a file, change a setting by its key: --set privacy.epsilon=3.")
        else:
            with working_on(file, assignments) as experiment:
                answer = _forecast(file, experiment)
    if as_json:
        say(json.dumps(answer))
    else:
        _print(answer)


def _forecast(file: Path, experiment: "Experiment") -> dict[str, Any]:
    from fedsim.deploy.forecast import forecast_without_data, lacks_data
    from fedsim.simulation.forecast import forecast

    if not lacks_data(file, experiment):
        return forecast(experiment)
    logger.info("No data is read. This is the guarantee of the experiment as it is deployed.")
    return forecast_without_data(file, experiment)


def _calculate(
    rate: float | None,
    steps: int | None,
    delta: float | None,
    sigma: float | None,
    goal: float | None,
) -> dict[str, Any]:
    from fedsim.privacy import accounting

    if rate is None or steps is None or delta is None or (sigma is None) == (goal is None):
        raise InputError(
            "Give an experiment file; or --sample-rate, --steps and --delta, with one of "
            "--noise-multiplier and --epsilon."
        )
    if sigma is None:
        assert goal is not None
        sigma = accounting.calibrate(rate, steps, goal, delta)
    spent = accounting.epsilon(rate, sigma, steps, delta)
    if math.isinf(spent):
        raise InputError(f"--noise-multiplier {sigma:g} gives no guarantee. Raise it.")
    return {
        "epsilon": spent,
        "delta": delta,
        "noise_multiplier": sigma,
        "sample_rate": rate,
        "steps": steps,
    }


def _print(answer: dict[str, Any]) -> None:
    from fedsim.privacy.guarantee import rounded_up

    for key in filter(answer.__contains__, ("noise_multiplier", "sample_rate", "steps")):
        low, high = answer.get("ranges", {}).get(key, [answer[key]] * 2)
        show = str if key == "steps" else rounded_up
        span = show(high) if low == high else f"{show(low)} to {show(high)}, by client"
        say(f"{key.replace('_', ' ').capitalize()}: {span}")
    if own := answer.get("statistics"):
        say(
            f"Beside those, for statistics: {own['steps']} steps at a sample rate of 1, with a "
            f"noise multiplier of {rounded_up(own['noise_multiplier'])}"
        )
    if answer.get("stops_early"):
        say("The budget will run out before the last round.")
    if "guarantee" in answer:
        say_guarantee(answer["guarantee"])
    else:
        say(f"Epsilon {rounded_up(answer['epsilon'])} at delta {answer['delta']:g}.")
