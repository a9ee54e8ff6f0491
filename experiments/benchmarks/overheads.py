"""What is not arithmetic: the host's work for each client, long runs, starting, and company."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import mean, median

from .common import (
    EXPERIMENTS,
    SMALL_CLIENTS,
    Options,
    Settings,
    fedsim_side,
    header,
    ms,
    row,
    simulate,
)
from .peers import PARTITIONS, ROUNDS
from .turns import take_turns

DIGITS = EXPERIMENTS / "digits.toml"
TINY: Settings = {"privacy": None, "data.clients": 1000, "data.test_fraction": 0.0}
VARIANTS: dict[str, Settings] = {
    "FedAvg": {},
    **{
        f"{level}-level privacy": {"privacy": {"level": level, "noise_multiplier": 1.0}}
        for level in ("client", "sample", "local")
    },
    "the median": {"server.strategy": "FedMedian"},
    "SCAFFOLD": {"client.method": "SCAFFOLD"},
    "FedPer": {"client.method": "FedPer"},
}


def tiny_clients(options: Options) -> None:
    """The digits over 1,000 clients, all in every round."""
    header(["1,000 tiny clients a round"], ["ms a round", "time over FedAvg's"])
    turns = options.turns(20)
    sides = {n: fedsim_side(DIGITS, TINY | s, turns, options.device) for n, s in VARIANTS.items()}
    results = take_turns(sides, turns)
    for name, result in results.items():
        row(name, ms(result.seconds), f"{result.seconds / results['FedAvg'].seconds:.1f}")


def skew(options: Options) -> None:
    header(["model"], ["equal, ms", "skewed, ms", "time over the equal one"])
    for model in options.chosen(ROUNDS):
        turns = options.turns(ROUNDS[model])
        settings = {each: {"model.name": model, "data.partition": each} for each in PARTITIONS}
        sides = {
            n: fedsim_side(SMALL_CLIENTS, s, turns, options.device) for n, s in settings.items()
        }
        equal, skewed = (result.seconds for result in take_turns(sides, turns).values())
        row(f"`{model}`", ms(equal), ms(skewed), f"{skewed / equal:.2f}")


def long_run(options: Options) -> None:
    """Sample-level privacy, with epsilon and a score in every round."""
    header(["rounds"], ["ms a round", "over the first 300"])
    seconds: list[float] = []
    settings = {"rounds": 3000, "server.evaluate_every": 1, "device": options.device}
    settings |= {
        "data.clients": 1,
        "client.steps": 2,
        "privacy": {"level": "sample", "noise_multiplier": 4.0},
    }
    simulate(DIGITS, settings, lambda facts: seconds.append(facts["seconds"]))
    for first in 0, 900, 2700:
        part = mean(seconds[first : first + 300])
        row(f"{first + 1:,} to {first + 300:,}", ms(part), f"{part / mean(seconds[:300]):.2f}")


def start(options: Options) -> None:
    header(["from the start of Python to"], ["s", "over `import torch`"])
    runs = {
        "the digits' first round": (DIGITS, {"privacy": None}),
        "the same, at epsilon 3": (DIGITS, {}),
        "Fashion-MNIST's first round": (SMALL_CLIENTS, {}),
    }
    seconds: dict[str, list[float]] = {name: [] for name in ("`import torch`", *runs)}
    for _ in range(options.repeats):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
        seconds["`import torch`"].append(time.perf_counter() - began)
        for name, (file, settings) in runs.items():
            side = fedsim_side(file, settings, [13], options.device)
            seconds[name].append(take_turns({name: side}, [])[name].first_round)
    for name, each in seconds.items():
        row(name, f"{median(each):.1f}", f"{median(each) / median(seconds['`import torch`']):.1f}")


def company(options: Options) -> None:
    """Two runs on the cores that one would use. In proportion, each takes twice as long."""
    header(["runs at once"], ["ms a round", "over one"])
    turns = options.turns(15)
    side = fedsim_side(SMALL_CLIENTS, {}, turns, options.device)

    def one_run(_: int) -> float:
        return take_turns({"run": side}, turns)["run"].seconds

    alone = one_run(0)
    with ThreadPoolExecutor(2) as pool:
        together = mean(pool.map(one_run, range(2)))
    row("1", ms(alone), "1.00")
    row("2", ms(together), f"{together / alone:.2f}")
