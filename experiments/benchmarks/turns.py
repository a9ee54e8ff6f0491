"""Sides that take turns, each in a process of its own that waits while the others train."""

import math
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import torch

from fedsim.clients.memory import keep_freed_memory

Facts = dict[str, Any]
Tick = Callable[[Facts], None]


@dataclass(frozen=True)
class Side:
    train: Callable[[Tick], Facts]  # ticks after each round; it must pickle
    device: str
    python: str = sys.executable


@dataclass
class Result:
    first_round: float  # seconds from the start of the process to the end of its first round
    facts: Facts  # the latest of each
    turns: list[Facts] = field(default_factory=list)
    ending: float | None = None  # seconds from the last turn to the end of the run

    @property
    def seconds(self) -> float:
        """Of a round, in the median turn."""
        return statistics.median(turn["round_seconds"] for turn in self.turns)


def take_turns(
    sides: Mapping[str, Side], turns: list[int], finish: bool = False
) -> dict[str, Result]:
    """Start the sides one by one, then give each so many rounds in each turn."""
    with ExitStack() as stack:
        connections, results = {}, {}

        def ask(name: str, request: object) -> tuple[float, Facts]:
            started = time.perf_counter()
            try:
                connections[name].send(request)
                facts = connections[name].recv()
            except (EOFError, ConnectionError):
                raise RuntimeError(f"The side {name!r} ended early. Its error is above.") from None
            return time.perf_counter() - started, facts

        for name, side in sides.items():
            connections[name] = stack.enter_context(process(side.python))
            results[name] = Result(*ask(name, side))
        for rounds in turns:
            for name, result in results.items():
                _, facts = ask(name, rounds)
                result.turns.append(facts)
                result.facts |= facts
        if finish:
            for name, result in results.items():
                result.ending, facts = ask(name, math.inf)
                result.facts |= facts
    return results


@contextmanager
def process(python: str) -> Iterator[Connection]:
    """It ends when its connection closes. What it prints stays out of the tables."""
    ours, theirs = Pipe()
    with theirs:
        command = [python, "-m", __name__, str(theirs.fileno())]
        root = Path(__file__).parents[2]
        child = subprocess.Popen(command, cwd=root, stdout=2, pass_fds=[theirs.fileno()])
    with child, ours:
        yield ours


def serve(connection: Connection) -> None:
    """The other end of `take_turns`."""
    keep_freed_memory()  # fedsim does, so its peers get the same gain
    side = connection.recv()
    rounds, done, started = 1, 0, time.perf_counter()

    def tick(facts: Facts) -> None:
        nonlocal rounds, done, started
        done += 1
        if done < rounds:
            return
        if side.device != "cpu":
            torch.accelerator.synchronize(side.device)
        seconds = (time.perf_counter() - started) / rounds
        try:
            connection.send(facts | memory() | {"round_seconds": seconds})
            rounds, done, started = connection.recv(), 0, time.perf_counter()
        except (EOFError, ConnectionError):
            sys.exit()

    connection.send(side.train(tick) | memory())


def memory() -> Facts:
    """In megabytes."""
    sizes = dict(re.findall(r"(Vm\w+):\s*(\d+)", Path("/proc/self/status").read_text()))
    keys = {"resident": "VmRSS", "peak": "VmHWM"}  # a sandbox's kernel may lack the second
    return {name: float(sizes.get(key, "nan")) * 1024 / 1e6 for name, key in keys.items()}


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
