"""A run of fedsim's, written down so that others can repeat it, and the plain ways to do so.

They start from the same weights, and see the same clients and the same batches. So FedAvg, done
right, reaches the same model. They pay for fetching rows, but not for sampling or shuffling.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import fedsim

from .turns import Facts, Tick


@dataclass(frozen=True)
class Replay:
    model: nn.Module
    x: Tensor
    y: Tensor
    cohorts: list[list[np.ndarray]]  # by round and client, its rows in the order of training
    test_rows: np.ndarray
    batch_size: int
    lr: float

    @classmethod
    def of(cls, experiment: "fedsim.Experiment") -> "Replay":
        """For FedAvg with one epoch of plain SGD."""
        # Not at the top, or the peers' processes would pay for these.
        from fedsim.preparation.objects import Objects
        from fedsim.preparation.setup import prepare
        from fedsim.randomness import stream

        setup = prepare(experiment.updated({"engine": "loop", "device": "cpu"}), Objects())
        train, seed, client = setup.federation.train, experiment.seed, experiment.client
        cohorts = [
            [
                stream(seed, "batches", round, at).permutation(train.rows_of(at))
                for at in setup.server.sampler.draw(round).clients
            ]
            for round in range(1, experiment.rounds + 1)
        ]
        x, y, test_rows = train.examples.x, train.examples.y, setup.federation.test.rows
        model = setup.server.learner.model
        return cls(model, x, y, cohorts, test_rows, client.batch_size, client.optimizer.lr)

    def save(self, path: Path) -> None:
        torch.save(self, path)

    @staticmethod
    def load(path: Path, device: str) -> "Replay":
        return torch.load(path, device, weights_only=False)  # this benchmark has just written it

    def take(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        index = torch.from_numpy(rows).to(self.x.device)
        return self.x.index_select(0, index), self.y.index_select(0, index)

    def batches(self, rows: np.ndarray, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        return (self.take(rows[at : at + size]) for at in range(0, len(rows), size))

    @torch.no_grad()
    def score(self) -> Facts:
        batches = self.batches(self.test_rows, 500)
        hits = sum(int((self.model(x).argmax(dim=1) == y).sum()) for x, y in batches)
        return {"accuracy": hits / len(self.test_rows)}


def descend(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterator[tuple[Tensor, Tensor]]
) -> None:
    for x, y in batches:
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()


def plain_loop(replay: Replay, tick: Tick) -> None:
    """FedAvg, one client after another."""
    optimizer = torch.optim.SGD(replay.model.parameters(), lr=replay.lr)
    weights = [parameter.detach() for parameter in replay.model.parameters()]
    for cohort in replay.cohorts:
        start, mean = [w.clone() for w in weights], [torch.zeros_like(w) for w in weights]
        examples = sum(map(len, cohort))
        for rows in cohort:
            x, y = (tensor.split(replay.batch_size) for tensor in replay.take(rows))
            descend(replay.model, optimizer, zip(x, y, strict=True))
            for weight, first, total in zip(weights, start, mean, strict=True):
                total.add_(weight, alpha=len(rows) / examples)
                weight.copy_(first)
        for weight, total in zip(weights, mean, strict=True):
            weight.copy_(total)
        tick({})


def pooled(replay: Replay, tick: Tick, batch_size: int) -> None:
    """Each round's rows through one model. It takes other steps, so its accuracy differs."""
    optimizer = torch.optim.SGD(replay.model.parameters(), lr=replay.lr)
    for cohort in replay.cohorts:
        descend(replay.model, optimizer, replay.batches(np.concatenate(cohort), batch_size))
        tick({"batch_size": batch_size})


def play(train: Callable[[Replay, Tick], None], path: Path, device: str, tick: Tick) -> Facts:
    replay = Replay.load(path, device)
    train(replay, tick)
    return replay.score()
