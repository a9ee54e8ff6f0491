"""What privacy costs in time: beside Opacus, beside a plain round, and to calibrate."""

import time
from functools import partial

import fedsim
from fedsim.simulation.forecast import forecast

from .common import SILOS, SMALL_CLIENTS, Options, fedsim_side, header, ms, row
from .turns import Side, take_turns
from .with_opacus import NOISE_MULTIPLIER, private_epochs

SILO_MODELS = ("mlp", "tanh-cnn")
CLIENT_LEVEL_ROUNDS = {"linear": 20, "mlp": 8, "lenet": 4}  # in a turn


def silos(options: Options) -> None:
    header(["model", "Opacus's fastest mode"], ["Opacus, ms", "fedsim, ms", "times as fast"])
    turns, device = options.turns(1), options.device
    for model in options.chosen(SILO_MODELS):
        privacy = {"level": "sample", "noise_multiplier": NOISE_MULTIPLIER}
        sides = {
            "Opacus": Side(partial(private_epochs, model, device), device),
            "fedsim": fedsim_side(SILOS, {"model.name": model, "privacy": privacy}, turns, device),
        }
        theirs, ours = take_turns(sides, turns).values()
        ratio = f"{theirs.seconds / ours.seconds:.2f}"
        row(f"`{model}`", theirs.facts["mode"], ms(theirs.seconds), ms(ours.seconds), ratio)


def client_level(options: Options) -> None:
    header(["model"], ["plain, ms", "client-level privacy, ms", "change"])
    variants = {"plain": {}, "private": {"privacy": {"level": "client", "noise_multiplier": 1.0}}}
    for model in options.chosen(CLIENT_LEVEL_ROUNDS):
        turns = options.turns(CLIENT_LEVEL_ROUNDS[model])
        sides = {
            name: fedsim_side(SMALL_CLIENTS, {"model.name": model} | more, turns, options.device)
            for name, more in variants.items()
        }
        plain, private = (result.seconds for result in take_turns(sides, turns).values())
        row(f"`{model}`", ms(plain), ms(private), f"{private / plain - 1:+.0%}")


def calibration(options: Options) -> None:
    settings = {"data.partition": "dirichlet", "privacy": {"level": "sample", "epsilon": 3.0}}
    started = time.perf_counter()
    answer = forecast(fedsim.Experiment.load(SMALL_CLIENTS, settings))
    seconds = time.perf_counter() - started
    header(["workload"], ["epsilon", "to load and calibrate, s"])
    row("1,000 unequal clients, sample level", f"{answer['epsilon']:.3f}", f"{seconds:.1f}")
