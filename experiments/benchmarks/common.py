"""What the parts share: their options, fedsim as a side, and Markdown tables."""

import json
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import fedsim

from .turns import Facts, Side, Tick

EXPERIMENTS = Path(__file__).parents[1]
SMALL_CLIENTS = EXPERIMENTS / "fashion_mnist.toml"
SILOS = Path(__file__).with_name("silos.toml")

Settings = dict[str, Any]  # by dotted key


@dataclass(frozen=True)
class Options:
    models: list[str]
    partitions: list[str]
    sides: list[str]
    repeats: int
    rounds: int | None
    device: str

    def chosen(self, models: Iterable[str]) -> list[str]:
        return [model for model in models if model in self.models]

    def turns(self, rounds: int) -> list[int]:
        """The rounds in each turn."""
        return [self.rounds or rounds] * self.repeats


def own_model(name: str) -> str:
    return f"{Path(__file__).with_name('own_models.py')}:{name}"


def length(turns: list[int]) -> Settings:
    """Two rounds are not timed: the first, which warms up, and the last, which is scored."""
    return dict.fromkeys(["rounds", "server.evaluate_every"], sum(turns) + 2)


def fedsim_side(file: Path, settings: Settings, turns: list[int], device: str) -> Side:
    return Side(partial(simulate, file, settings | length(turns) | {"device": device}), device)


def simulate(file: Path, settings: Settings, tick: Tick) -> Facts:
    """Whole rounds, with the default statistics and checkpoints, on a real disk.

    Checkpoints go by the clock, so after a wait even a short turn pays for one.
    """
    with scratch() as folder:
        known: Facts = {}

        def on_round(round: Any) -> None:
            if round.number == 1:
                known["engine"] = json.loads(Path(folder, "summary.json").read_text())["engine"]
            tick(known | round.metrics)

        experiment = fedsim.Experiment.load(file, settings)
        run = fedsim.simulate(experiment, out=folder, on_round=on_round, verbose=False)
        size = sum(path.stat().st_size for path in Path(folder).rglob("*"))
        return {"accuracy": run.summary["test_accuracy"], "folder": size / 1e6}


def scratch() -> tempfile.TemporaryDirectory[str]:
    """Under runs/, since the system's own may be in memory."""
    (runs := EXPERIMENTS.parent / "runs").mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(prefix=".benchmark-", dir=runs)


def header(labels: list[str], figures: list[str]) -> None:
    print()
    row(*labels, *figures)
    row(*["---"] * len(labels), *["---:"] * len(figures))


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{1 if seconds < 0.1 else 0}f}"
