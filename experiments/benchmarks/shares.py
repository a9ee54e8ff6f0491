"""Where a round's time goes, from sampling the call stack every millisecond. For a CPU."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from itertools import product
from pathlib import Path
from traceback import walk_stack
from types import FrameType

from .common import SILOS, SMALL_CLIENTS, Options, Settings, header, length, row, simulate
from .peers import PARTITIONS

_ROUNDS = {"linear": 150, "mlp": 30, "lenet": 8}
_REST = "the server and the run folder"
# A sample goes to the first part for which all the names in one of its lines are on the stack.
_PARTS = {
    "statistics": ["learning.statistics"],
    "reading batches' rows": ["ClientData batch"],
    "drawing batches": ["steps", "batch_size_table", "_steps", "SampleLevel plan"],
    "products with weights that clients share": [
        "batched.low_rank vmap.matmul",
        "batched.low_rank weighted_sum",
    ],
    "each client's past rows: products, and storing": ["batched.low_rank"],
    "each client's own weights: products, and steps": ["linear", "_Product", "optimizer_step"],
    "private clipping: products": ["dpsgd.ghost_clipping vmap.matmul"],
    "private clipping: patches and norms": [
        "Window",
        "_Patches",
        "dpsgd.ghost_clipping dpsgd.norms",
    ],
    "noise": ["dpsgd.noise"],
    "convolution and pooling, forward": ["vmap.rules"],
    "the rest of the backward pass, with convolutions": ["_engine_run_backward"],
    "the rest of a step: activations, loss, vmap": ["_train_chunk"],
}


def _names_on_stack(frame: FrameType | None) -> set[str]:
    """Each function's name, its class's, and the last two parts of its module's."""
    names = set()
    for each, _ in walk_stack(frame):
        module = each.f_globals.get("__name__", "")
        names |= {*each.f_code.co_qualname.split("."), ".".join(module.split(".")[-2:])}
    return names


def _part_of(frame: FrameType) -> str:
    names = _names_on_stack(frame)
    parts = (p for p, each in _PARTS.items() if any(set(n.split()) <= names for n in each))
    return next(parts, _REST)


def shares(file: Path, settings: Settings, rounds: int) -> Counter[str]:
    return sampled(file, settings | {"device": "cpu"}, rounds, _part_of)


def sampled(
    file: Path, settings: Settings, rounds: int, label: Callable[[FrameType], str]
) -> Counter[str]:
    """The seconds under each label of the call stack.

    From a thread. A signal would wait for the end of a torch call, and miss who made it.
    """
    seconds: Counter[str] = Counter()
    main, is_over = threading.get_ident(), threading.Event()

    def sample() -> None:
        last = time.perf_counter()
        while not is_over.wait(0.001):
            found, now = label(sys._current_frames()[main]), time.perf_counter()
            seconds[found] += now - last
            last = now

    def tick(facts: Settings) -> None:
        if facts["round"] == 1:
            sampler.start()
        elif facts["round"] > rounds:
            is_over.set()

    sampler, usual = threading.Thread(target=sample, daemon=True), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # or Python's own time would go to the next torch call
    simulate(file, settings | length([rounds]), tick)
    sys.setswitchinterval(usual)
    return seconds


def split(options: Options) -> None:
    columns = {
        f"`{model}`, {PARTITIONS[partition]}": shares(
            SMALL_CLIENTS, {"model.name": model, "data.partition": partition}, _ROUNDS[model]
        )
        for model, partition in product(options.chosen(_ROUNDS), options.partitions)
    }
    for model in options.chosen(["mlp", "tanh-cnn"]):
        columns[f"`{model}`, private"] = shares(SILOS, {"model.name": model}, rounds=1)
    header(["share of a round, %"], list(columns))
    for part in (*_PARTS, _REST):
        row(part, *(f"{100 * c[part] / c.total():.0f}" * (part in c) for c in columns.values()))
