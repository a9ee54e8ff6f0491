"""What a user's experiment might name."""

import time
from pathlib import Path

import numpy as np
import torch
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.utils.data import TensorDataset


def clients():
    generator = torch.Generator().manual_seed(0)
    rule = torch.randn(6, 3, generator=generator)
    inputs = [torch.randn(size, 6, generator=generator) for size in (20, 30, 50)]
    rows = [TensorDataset(x, (x @ rule).argmax(dim=1)) for x in inputs]
    return {"train": dict(zip(("ash", "elm", "oak"), rows, strict=True))}


def normalised():
    layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3)
    return nn.Sequential(*layers)


def double():
    return nn.Linear(6, 3).double()


class Idle(nn.Linear):
    """`idle` has no gradient, so only noise moves it."""

    def __init__(self, input_shape, num_outputs):
        super().__init__(input_shape[0], num_outputs)
        self.idle = nn.Parameter(torch.zeros(20_000))

    def forward(self, x):
        return super().forward(x) + 0 * self.idle.sum()


class Indiscreet(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        if self.training and len(x) == 7:
            raise ValueError(f"patient Jo Bloggs has {x[0, 0]}")
        return super().forward(x)


class Choosy(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        if (x[:, 0] < 0).any():
            raise ValueError("a negative dose")
        return super().forward(x)


class Tiring:
    """A client's callback with a state: it shrinks the weights more in each of its rounds."""

    rounds = 0

    def on_fit_end(self, context):
        self.rounds += 1
        with torch.no_grad():
            next(context.model.parameters()).mul_(0.9**self.rounds)

    def state_dict(self):
        return {"rounds": self.rounds}

    def load_state_dict(self, state):
        self.rounds = state["rounds"]


def pause(name):
    """Waits while the process's own folder has a file of that name, and says that it does."""
    while Path(name).exists():
        Path("paused").touch()
        time.sleep(0.1)


class Pausing(Idle):
    def forward(self, x):
        if Path("pause").exists() and len(Path("ledger.jsonl").read_text().splitlines()) == 3:
            pause("pause")  # in its second round, which is paid for by now
        return super().forward(x)


class Holding:
    """Can hold the server before a round begins."""

    def on_round_begin(self, context):
        pause(f"pause-{context.round}")


class Watched(FedAvg):
    """Keeps the first round's updates, and can be held before a round begins."""

    def configure_train(self, server_round, *arguments):
        pause(f"pause-{server_round}")
        return super().configure_train(server_round, *arguments)

    def aggregate_train(self, server_round, replies):
        if server_round == 1:
            np.save("first.npy", [each.content["arrays"]["parameters"].numpy() for each in replies])
        return super().aggregate_train(server_round, replies)
