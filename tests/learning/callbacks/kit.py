"""A small Learner, its data, and callbacks made on the spot."""

from functools import partial

import torch
from torch import nn

from fedsim import Learner
from fedsim.learning.callbacks.hooks import HOOKS
from fedsim.optim import PrivateOptimizer


def accuracy(scores, y):
    return scores.argmax(dim=1) == y


def make_learner(private=None, model=None, metric=accuracy, lr=0.1, momentum=0.9):
    """`private` holds options of the private optimiser."""
    torch.manual_seed(1)
    model = model or nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=momentum)
    if private is not None:
        optimizer = PrivateOptimizer(optimizer, clip=1.0, batch_size=4, **private)
    return Learner(model, nn.CrossEntropyLoss(reduction="none"), metric, "cpu", optimizer)


def batches(sizes=(4, 3), seed=0):
    generator, total = torch.Generator().manual_seed(seed), sum(sizes)
    x = torch.randn(total, 4, generator=generator)
    columns = x, x[:, :3].argmax(dim=1), torch.arange(total)
    return list(zip(*(column.split(list(sizes)) for column in columns), strict=True))


def noise(learner):
    return partial(torch.randn, learner.model_dim, generator=torch.Generator().manual_seed(2))


class Mine:
    def __init__(self, **hooks):
        vars(self).update(hooks)


def recorder(read=lambda hook, context: hook, hooks=HOOKS):
    """A callback, and the list of what it reads in each of `hooks`."""
    seen = []
    return Mine(**{h: lambda context, h=h: seen.append(read(h, context)) for h in hooks}), seen
