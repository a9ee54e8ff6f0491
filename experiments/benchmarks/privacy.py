"""What privacy costs in time: beside Opacus, beside a plain round, and to calibrate.

The two sides of each ratio take turns in one process.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedsim
from fedsim.data.sources import load_source
from fedsim.models import BUILT_IN
from fedsim.simulation.forecast import forecast

EXPERIMENTS = Path(__file__).parents[1]
BATCH_SIZE, LEARNING_RATE = 250, 1.0


def fedsim_round(file: str, settings: dict[str, object], rounds: int) -> float:
    """Mean seconds of whole rounds, leaving out the first, and the last, which is scored."""
    settings = settings | {"rounds": rounds + 2, "server.evaluate_every": rounds + 2}
    experiment = fedsim.Experiment.load(EXPERIMENTS / file, settings | {"device": "cpu"})
    with tempfile.TemporaryDirectory(dir=".") as folder:
        return fedsim.simulate(experiment, out=folder, verbose=False).rounds.seconds[1:-1].mean()


def opacus_epoch(name: str, mode: str, data: TensorDataset, batches: int) -> float:
    """Seconds for 60,000 rows, from so many ready-made batches: no loader, no sampling."""
    model = BUILT_IN[name]((1, 28, 28), 10)
    criterion = nn.CrossEntropyLoss()
    model, optimizer, *others = PrivacyEngine(accountant="rdp").make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=LEARNING_RATE),
        data_loader=DataLoader(data, batch_size=BATCH_SIZE),
        criterion=criterion,
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
        poisson_sampling=False,
    )
    criterion = others[0] if mode == "ghost" else criterion
    ready = list(zip(*(tensor.split(BATCH_SIZE) for tensor in data.tensors), strict=True))
    times = []
    for x, y in [*ready[:3], *ready[:batches]]:
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()
        times.append(time.perf_counter())
    return (times[-1] - times[2]) * len(ready) / batches


def in_turns(first: Callable[[], float], second: Callable[[], float], repeats: int) -> list[float]:
    turns = [(first(), second()) for _ in range(repeats)]
    return [1000 * statistics.median(side) for side in zip(*turns, strict=True)]


def silos(name: str, data: TensorDataset, repeats: int) -> None:
    modes = ("hooks", "ghost", "functorch", "ew")
    mode = min(modes, key=lambda mode: opacus_epoch(name, mode, data, batches=12))
    settings = {"model.name": name, "privacy.noise_multiplier": 1.0}
    theirs, ours = in_turns(
        lambda: opacus_epoch(name, mode, data, batches=240),
        lambda: fedsim_round("private_silos.toml", settings, rounds=2 if name == "mlp" else 1),
        repeats,
    )
    print(
        f"silos, {name}: Opacus ({mode}) {theirs:,.0f} ms, fedsim {ours:,.0f}: {theirs / ours:.2f}x"
    )


def client_level(name: str, repeats: int) -> None:
    plain: dict[str, object] = {"model.name": name}
    private = plain | {"privacy": {"level": "client", "noise_multiplier": 1.0}}
    rounds = {"linear": 60, "mlp": 20, "lenet": 10}[name]
    before, after = in_turns(
        lambda: fedsim_round("fashion_mnist.toml", plain, rounds),
        lambda: fedsim_round("fashion_mnist.toml", private, rounds),
        repeats,
    )
    print(f"client level, {name}: {before:,.0f} ms, then {after:,.0f}: {after / before - 1:+.0%}")


def calibration() -> None:
    settings = {"data.partition": "dirichlet", "privacy": {"level": "sample", "epsilon": 3.0}}
    started = time.perf_counter()
    answer = forecast(fedsim.Experiment.load(EXPERIMENTS / "fashion_mnist.toml", settings))
    seconds = time.perf_counter() - started
    print(
        f"1,000 unequal clients loaded and calibrated to {answer['epsilon']:.3f}: {seconds:.1f} s"
    )


def main() -> None:
    parts = ["calibration", "silos", "clients"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Secure RNG|Full backward hook")

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    if "calibration" in options.parts:
        calibration()
    if "silos" in options.parts:
        source = load_source("fashion-mnist")
        data = TensorDataset(
            source.examples.x[: source.train_rows], source.examples.y[: source.train_rows]
        )
        for name in ("mlp", "tanh-cnn"):
            silos(name, data, options.repeats)
    if "clients" in options.parts:
        for name in ("linear", "mlp", "lenet"):
            client_level(name, options.repeats)


if __name__ == "__main__":
    main()
