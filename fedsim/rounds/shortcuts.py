"""Flower's strategies that keep no state, as a few operations on the device and no message.

Each is held to Flower's own class by a test.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from flwr.serverapp import strategy as flower
from torch import Tensor

from fedsim.rounds.records import EachClient, Reply
from fedsim.rounds.strategies import has_flowers_functions

Shortcut = Callable[[Reply, Any], Tensor]  # from the mean, and any `EachClient`


def find_shortcut(strategy: Any) -> Shortcut | None:
    """Never for a subclass, nor for an instance that samples or weighs in a way of its own."""
    make = _SHORTCUTS.get(type(strategy))
    if make is None or not has_flowers_functions(strategy):
        return None
    is_usual = strategy.fraction_train == 1 and strategy.weighted_by_key == "num-examples"
    return make(strategy) if is_usual and getattr(strategy, "proximal_mu", 0) >= 0 else None


def _mean(mean: Reply, each: None) -> Tensor:
    return mean.state.parameters


def _trimmed_mean(cut: Callable[[int], int], mean: Reply, each: EachClient) -> Tensor:
    """Of each parameter, without the `cut(clients)` lowest values and as many of the highest."""
    count = len(each.clients)
    columns = each.ends.split(max(1, (2**20 if each.ends.is_cpu else 2**26) // count), dim=1)
    kept = slice(cut(count), count - cut(count))
    return torch.cat([_sorted(part.T.contiguous())[:, kept].mean(dim=1) for part in columns])


def _sorted(rows: Tensor) -> Tensor:
    if not rows.is_cpu:
        return rows.sort(dim=1).values
    rows.numpy().sort(axis=1)  # numpy's sort uses vector instructions, and torch's does not
    return rows


_SHORTCUTS: dict[type, Callable[[Any], Shortcut]] = {
    flower.FedAvg: lambda _: _mean,
    flower.FedProx: lambda _: _mean,
    flower.FedMedian: lambda _: partial(_trimmed_mean, lambda count: (count - 1) // 2),
    flower.FedTrimmedAvg: lambda it: partial(_trimmed_mean, lambda count: int(it.beta * count)),
}
