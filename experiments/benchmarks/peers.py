"""Many small clients: fedsim beside pfl, a plain torch loop and pooled training."""

import time
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import fedsim
from fedsim.clients.memory import keep_freed_memory

from .common import SMALL_CLIENTS, Options, fedsim_side, header, length, ms, own_model, row, scratch
from .replay import Replay, plain_loop, play, pooled
from .turns import Result, Side, take_turns
from .with_pfl import federated_averaging, pfl_python

ROUNDS = {"linear": 10, "mlp": 3, "lenet": 9}  # in a turn; lenet needs 28 in all to leave chance
PARTITIONS = {"iid": "IID", "dirichlet": "skewed"}
OWN_CLASSES = {"mlp": "Perceptron", "lenet": "LeNet"}
POOLED_BATCH_SIZES = (125, 250, 500, 1000, 2000, 6000)
SIDES = {
    "fedsim": "fedsim, {engine}",
    "own": "fedsim, {engine}, a user's class",
    "fastest": "fedsim, {engine}, fastest kernels",
    "loop": "fedsim, loop",
    "pfl": "pfl",
    "plain": "plain torch loop",
    "pooled": "pooled, batch {batch_size:,}",
}


def compare(options: Options) -> None:
    header(
        ["model", "partition", "side"],
        ["ms a round", "to the first round, s", "peak, MB", "rounds", "accuracy"],
    )
    measured = {}
    for model, partition in product(options.chosen(ROUNDS), options.partitions):
        turns, labels = options.turns(ROUNDS[model]), (f"`{model}`", PARTITIONS[partition])
        measured[labels] = measure(model, partition, turns, options)
        for name, result in measured[labels].items():
            row(
                *labels,
                SIDES[name].format(**result.facts),
                ms(result.seconds),
                f"{result.first_round:.1f}",
                f"{result.facts['peak']:,.0f}",
                str(length(turns)["rounds"]),
                f"{result.facts['accuracy']:.1%}",
            )

    ratios = {
        "times as fast as pfl": ("pfl", "fedsim"),
        "as the plain loop": ("plain", "fedsim"),
        "as the loop engine": ("loop", "fedsim"),
        "time over pooled": ("fedsim", "pooled"),
        "a user's class over the built-in": ("own", "fedsim"),
        "repeatable over fastest kernels": ("fedsim", "fastest"),
    }
    header(["model", "partition"], list(ratios))
    for labels, results in measured.items():
        row(*labels, *(ratio(results.get(a), results.get(b)) for a, b in ratios.values()))


def ratio(above: Result | None, below: Result | None) -> str:
    return f"{above.seconds / below.seconds:.2f}" if above and below else ""


def measure(model: str, partition: str, turns: list[int], options: Options) -> dict[str, Result]:
    settings, device = {"model.name": model, "data.partition": partition}, options.device
    variants = {"fedsim": {}, "loop": {"engine": "loop"}}
    if device.startswith("cuda"):
        variants["fastest"] = {"kernels": "fastest"}
    if model in OWN_CLASSES:
        variants["own"] = {"model.name": own_model(OWN_CLASSES[model])}
    sides = {
        name: fedsim_side(SMALL_CLIENTS, settings | variant, turns, device)
        for name, variant in variants.items()
    }
    with scratch() as folder:
        path = Path(folder, "replay.pt")
        Replay.of(fedsim.Experiment.load(SMALL_CLIENTS, settings | length(turns))).save(path)
        sides["plain"] = Side(partial(play, plain_loop, path, device), device)
        if "pfl" in options.sides:
            python = pfl_python()
            sides["pfl"] = Side(partial(play, federated_averaging, path, device), device, python)
        if "pooled" in options.sides:
            best = partial(pooled, batch_size=best_batch_size(Replay.load(path, device)))
            sides["pooled"] = Side(partial(play, best, path, device), device)
        chosen = {name: sides[name] for name in options.sides if name in sides}
        return take_turns(chosen, turns, finish=True)


def best_batch_size(replay: Replay) -> int:
    """Found here, so that the search costs the pooled side neither time nor memory."""
    keep_freed_memory()  # as each side does
    one_round = replace(replay, cohorts=replay.cohorts[:1])

    def seconds(batch_size: int) -> float:
        started = time.perf_counter()
        pooled(one_round, lambda _: None, batch_size)
        next(replay.model.parameters()).sum().item()  # waits for a GPU
        return time.perf_counter() - started

    return min((seconds(size), size) for size in 3 * POOLED_BATCH_SIZES)[1]
