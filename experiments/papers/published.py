"""The published results, and the experiment that repeats each."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Result:
    file: str  # without .toml
    variant: str
    accuracy: float  # as published, in percent
    margin: float = 1.0  # how far ours may fall from it
    seeds: int = 1
    settings: dict[str, Any] = field(default_factory=dict)
    is_best_round: bool = False  # else the last
    may_exceed: bool = False
    column: str = "test_accuracy"
    run: str | None = None  # the variant whose run it reads, if not its own

    def is_matched_by(self, accuracy: float) -> bool:
        gap = accuracy - self.accuracy
        return gap >= -self.margin and (self.may_exceed or gap <= self.margin)


def _heart(variant: str, accuracy: float, spread: float, settings: dict[str, Any]) -> Result:
    """Its rates are halved, as flamby_heart.toml explains."""
    return Result("flamby_heart", variant, accuracy, spread, 5, settings, may_exceed=True)


def _adaptive(name: str, client_lr: float) -> dict[str, Any]:
    strategy = {"name": name, "eta": 0.01 / 2, "beta_1": 0.9, "beta_2": 0.999, "tau": 1e-8}
    return {"server.strategy": strategy, "client.optimizer.lr": client_lr / 2}


def _pfedme(variant: str, accuracy: float, **others: Any) -> Result:
    """The figures are a separate implementation's, as docs/papers.md explains."""
    return Result("pfedme", variant, accuracy, is_best_round=True, **others)


_PLAIN_ADAM = f"{Path(__file__).with_name('plain_adam.py')}:PlainAdam"
_POOLED = {
    "baseline": "pooled",
    "rounds": 1,
    "client.epochs": 50,
    "client.optimizer": {"name": "adam", "lr": 0.001 / 2, "max_norm_clip": math.inf},
}

RESULTS = (
    _heart("FedAvg", 74.8, 2.7, {}),
    _heart("FedAdam", 77.9, 1.5, _adaptive(_PLAIN_ADAM, client_lr=0.01)),
    _heart("FedYogi", 77.9, 1.5, _adaptive("FedYogi", client_lr=0.003162)),
    _heart("pooled", 79.5, 1.0, _POOLED),
    Result("tramer_boneh", "CNN", 86.0),
    Result("niid_bench", "IID", 89.23, is_best_round=True),
    Result(
        "niid_bench",
        "Dirichlet",
        88.09,
        settings={"data.partition": "dirichlet"},
        is_best_round=True,
    ),
    Result(
        "niid_bench",
        "FedNova",
        88.1,
        settings={"data.partition": "dirichlet", "client.method": "FedNova"},
        is_best_round=True,
    ),
    _pfedme("FedAvg", 77.7, settings={"client.method": None, "client.optimizer.lr": 0.02}),
    _pfedme("personal", 83.0),
    _pfedme("global", 78.0, column="global_test_accuracy", run="personal"),
)
