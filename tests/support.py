"""Small federations and models that several test modules use."""

import copy
import os

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedsim.clients.engine import Failure
from fedsim.clients.selection import choose_engine
from fedsim.clients.task import Task
from fedsim.data.examples import Resident
from fedsim.data.federation import ClientData
from fedsim.learning.state import ModelState

GPU = os.environ.get("FEDSIM_TEST_DEVICE", "cuda")  # "cpu" rehearses the GPU tests
CLASSES = 3
CRITERION = nn.CrossEntropyLoss(reduction="none")


def client_data(sizes, shape=(6,), *, dtype=torch.float64, weighted=False, vocabulary=None):
    total = sum(sizes)
    x = torch.randint(vocabulary, (total, *shape)) if vocabulary else torch.randn(total, *shape)
    return ClientData(
        Resident(x if vocabulary else x.to(dtype), torch.randint(CLASSES, (total,))),
        rows=torch.randperm(total).numpy(),
        offsets=np.cumsum([0, *sizes]),
        weights=2 * torch.rand(total, dtype=dtype) if weighted else None,
    )


def make_engine(setting, model, data, recipe, chunk_bytes=2**27):
    model = copy.deepcopy(model)
    return choose_engine(setting, model, CRITERION, data, recipe, data.num_clients, chunk_bytes)


def train_all(engine, model, data, recipe, clients=None):
    """Each client's update, buffers and loss; or the reason why it failed."""
    task = Task(seed=1, round=1, start=ModelState.of(model), recipe=recipe)
    results = {}
    for outcome in engine.train(task, clients or range(data.num_clients)):
        if isinstance(outcome, Failure):
            results[outcome.client] = outcome.reason
            continue
        for index, client in enumerate(outcome.clients):
            buffers = {name: stack[index] for name, stack in outcome.buffers.items()}
            results[client] = {
                "update": outcome.of(index),
                "loss": outcome.losses[index],
                **buffers,
            }
    return results


def datasets(sizes, features=6, dtype=torch.float32, seed=0):
    """Clients whose labels follow one linear rule."""
    generator = torch.Generator().manual_seed(seed)
    rule = torch.randn(features, CLASSES, generator=generator, dtype=dtype)
    inputs = [torch.randn(size, features, generator=generator, dtype=dtype) for size in sizes]
    return [TensorDataset(x, (x @ rule).argmax(dim=1)) for x in inputs]


def small_mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, CLASSES))
