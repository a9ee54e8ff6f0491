"""A user's code. It draws random numbers wherever fedsim promises to seed them."""

import random

import numpy as np
import torch
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from fedsim.extend import Method


def draw():
    return random.random() + np.random.rand() + torch.rand(()).item()


def drawn(count):
    x = torch.rand(count, 4)
    return TensorDataset(x, x[:, :3].argmax(dim=1))


def pooled():
    return drawn(40)


def held_out():
    return drawn(12)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(drawn(12))


def streams():
    return {"train": [Stream(), Stream()], "validation": Stream(), "test": Stream()}


class Lazy(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, row):
        return torch.rand(4) + draw(), row % 3


def lazy():
    return {"a": Lazy(), "b": Lazy()}, drawn(12)


def partitioner(num_partitions, seed):
    from flwr_datasets.partitioner import DirichletPartitioner

    return DirichletPartitioner(num_partitions, "label", 1 + draw(), 2, seed=seed)


class Noisy(nn.Linear):
    """Dropout would do, but processors of other kinds draw its masks otherwise."""

    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):
        return super().forward(x + torch.rand_like(x))


class Jittered(FedAvg):
    def __init__(self):
        super().__init__()
        self.rate = draw() / 10

    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] = self.rate + draw() / 10
        return super().configure_train(server_round, arrays, config, grid)


class Shifted(Method):
    def server_model(self, make_model):
        model = make_model()
        nn.init.uniform_(model.bias)
        return model


class Nudge:
    @torch.no_grad()
    def on_fit_begin(self, context):
        next(context.model.parameters()).add_(draw() / 10)

    on_round_begin = on_round_end = on_fit_end = on_fit_begin
