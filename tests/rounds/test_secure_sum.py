"""The fixed-point sum, against the weighted mean."""

import math

import numpy as np
import pytest
import torch

from fedsim.clients.engine import Failure, Updates
from fedsim.errors import RunError
from fedsim.learning.state import ModelState
from fedsim.rounds.secure_sum import FixedPoint, SecureSum


def state(mean, count):
    buffers = {"mean": torch.tensor([mean]), "count": torch.tensor(count)}
    return ModelState(torch.ones(2), buffers | {"mask": torch.tensor([-math.inf, math.nan])})


def update(client, change):
    rows = torch.tensor([[change, -change]])
    return Updates.dense([client], rows, state(change, 7 + client), torch.tensor([1e9 * client]))


def summed(*results):
    total = SecureSum(FixedPoint(state(0.5, 5), np.array([1, 1, 6]), 8, has_losses=True), 3)
    for result in results:
        total.add(result)
    return total.finish().mean


def test_parameters_buffers_and_the_loss_are_weighted_means():
    mean = summed(update(0, 4.0), update(1, -2.0), update(2, 1.0))
    assert mean.state.parameters.tolist() == [2, 0]
    assert (mean.state.buffers["mean"].item(), mean.state.buffers["count"].item()) == (1, 9)
    assert str(mean.state.buffers["mask"].tolist()) == "[-inf, nan]"
    assert (mean.clients, mean.examples, mean.loss) == ([0, 1, 2], 8, 13e9 / 8)


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        ([], "it was not asked"),
        ([Failure(2, "it raised")], "it raised"),
        ([update(2, math.nan)], "not finite"),
        ([update(2, 2.0**32)], "too large"),
    ],
)
def test_there_is_no_sum_without_everyone(last, reason):
    with pytest.raises(RunError, match=f"without client 2: .*{reason}"):
        summed(update(0, 1.0), update(1, 1.0), *last)
