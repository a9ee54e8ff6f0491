"""Where the host is while a card has nothing to do, and which kernels fill the rest of a round.

A CPU is its own host, so there every sample counts, and the kernels are torch's operations.
"""

from pathlib import Path
from traceback import walk_stack
from types import FrameType

import torch
from torch.autograd import DeviceType
from torch.profiler import profile

from .common import SILOS, SMALL_CLIENTS, Options, Settings, header, length, ms, row, simulate
from .shares import sampled

_WORKLOADS: dict[str, tuple[Path, Settings, int]] = {
    "mlp": (SMALL_CLIENTS, {}, 20),
    "lenet": (SMALL_CLIENTS, {}, 6),
    "resnet20": (SMALL_CLIENTS, {"server.clients_per_round": 8}, 2),
    "tanh-cnn": (SILOS, {"client.steps": 3}, 3),
}
_BUSY, _LISTED = "(nowhere: the card is busy)", 12


def profile_all(options: Options) -> None:
    for model in options.chosen(_WORKLOADS):
        file, settings, rounds = _WORKLOADS[model]
        settings = settings | {"model.name": model, "engine": "batched", "device": options.device}
        print(f"\n### `{model}` in {file.name}")
        _idle_time(file, settings, options.rounds or rounds)
        _kernels(file, settings)


def _idle_time(file: Path, settings: Settings, rounds: int) -> None:
    device = torch.device(settings["device"])
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def place(frame: FrameType) -> str:
        if stream and not stream.query():
            return _BUSY
        names = ((f.f_globals.get("__name__", ""), f.f_code.co_name) for f, _ in walk_stack(frame))
        return next((":".join(name) for name in names if name[0].startswith("fedsim.")), "other")

    seconds = sampled(file, settings, rounds, place)
    header(["the card waits while the host is in"], ["% of a round", "ms a round"])
    total, busy = seconds.total(), seconds.pop(_BUSY, 0)
    for name, spent in [(_BUSY, busy), *seconds.most_common(_LISTED)]:
        row(name, f"{100 * spent / total:.0f}", ms(spent / rounds))


def _kernels(file: Path, settings: Settings) -> None:
    """Of the second round. The profiler slows the host, so it runs apart from the sampling."""
    profiler, on_host = profile(), settings["device"] == "cpu"
    edges = {1: profiler.start, 2: profiler.stop}
    simulate(file, settings | length([1]), lambda facts: edges.get(facts["round"], lambda: None)())
    events = profiler.key_averages()
    spent = {
        event.key: (
            event.self_cpu_time_total if on_host else event.self_device_time_total,
            event.count,
        )
        for event in events
        if on_host or event.device_type == DeviceType.CUDA
    }
    header(["kernel"], ["calls in a round", "ms a round"])
    totals = [sum(column) for column in zip(*spent.values(), strict=True)] or [0, 0]
    longest = sorted(spent.items(), key=lambda item: item[1], reverse=True)[:_LISTED]
    for name, (microseconds, calls) in [("(all)", totals), *longest]:
        row(f"`{name[:90]}`", f"{calls:,}", ms(microseconds / 1e6))
    calls = sum(event.count for event in events if "Synchronize" in event.key)
    print(f"\nThe host waited for the card {calls} times in that round.")
