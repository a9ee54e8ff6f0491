"""A canary is one unit of its level, and touches only its own cell."""

import numpy as np
import pytest
import torch
from torch import nn

from fedsim.audit.canaries import plant, planted_data
from fedsim.audit.canary_gradients import add_canary_weights, canary_places, descent_of
from fedsim.data.examples import Resident
from fedsim.data.federation import ClientData
from fedsim.errors import InputError
from fedsim.evaluation.objective import token_loss
from fedsim.learning.flat import flatten

COINS = np.random.default_rng(0).random(128) < 0.5
SIZES = np.array([70, 0, 30])
LOSS = nn.CrossEntropyLoss(reduction="none")


def real_data(x, y):
    return ClientData(Resident(x, y), np.arange(100)[::-1].copy(), np.cumsum([0, *SIZES]))


def gradient(model, loss, data, row):
    x, y = data.batch(torch.tensor([row]), (0, 1, 0))
    return flatten(torch.autograd.grad(loss(model(x), y).sum(), list(model.parameters())))


class Tokens(nn.Embedding):
    def forward(self, x):
        return super().forward(x["ids"])


def classes():
    return nn.Linear(4, 3), LOSS, real_data(torch.randn(100, 4), torch.randint(3, (100,)))


def tokens():
    ids = torch.randint(5, (100, 6))
    return Tokens(5, 5), token_loss, real_data({"ids": ids}, ids.roll(1))


@pytest.mark.parametrize("task", [classes, tokens])
@pytest.mark.parametrize(("level", "tails"), [("sample", 0), ("client", None), ("local", -7)])
def test_a_canarys_gradient_is_its_push_and_a_real_rows_is_its_own(task, level, tails):
    model, loss, real = task()
    planting = plant(level, SIZES, COINS, microbatch_size=1)
    data = planted_data(real, planting, push=7.0, dtype=torch.float32)
    row = min(set(range(100)) - set(planting.rows))
    own = gradient(model, loss, real, real.rows[row])
    add_canary_weights(model, 128, descent_of(model, loss, real))
    assert torch.equal(gradient(model, loss, data, row), torch.cat([own, torch.zeros(128)]))

    for cell, place in enumerate(canary_places(model)[0]):
        held = data.rows_of(planting.owners[cell])
        if (push := 7 if COINS[cell] else tails) is None:
            assert len(held) == 0
            continue
        assert planting.rows[cell] in held and (level == "sample" or len(held) == 1)
        expected = torch.zeros(len(own) + 128)
        expected[place] = -push
        assert torch.allclose(gradient(model, loss, data, planting.rows[cell]), expected)


@pytest.mark.parametrize("level", ["sample", "local"])
def test_public_sizes_do_not_tell_the_coins(level):
    one, other = (plant(level, SIZES, coins, 1) for coins in (COINS, ~COINS))
    assert np.array_equal(one.sizes, other.sizes)


def test_clients_are_added_only_where_there_are_too_few():
    assert plant("sample", SIZES, COINS, 1).sizes.tolist() == [70, 0, 30] * 2
    assert plant("sample", SIZES, COINS, 3).multiple == 4
    assert plant("sample", 2 * SIZES, COINS, 1).multiple == 1
    assert plant("local", SIZES, COINS, 1).sizes.tolist() == [70, 0, 30, 0] + [1] * 128
    assert plant("local", np.full(256, 9), COINS, 1).sizes.tolist() == [9] * 128 + [1] * 128


def test_a_loss_with_no_slope_is_refused():
    real = real_data(torch.randn(100, 4), torch.zeros(100, 1))
    with pytest.raises(InputError, match=r"model\.loss: .* no slope"):
        descent_of(nn.Linear(4, 1), nn.MSELoss(reduction="none"), real)
