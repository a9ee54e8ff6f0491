"""The loop engine and the schedule, against plain torch."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import parameters_to_vector

from fedsim.clients.task import Recipe, Task, batch_sizes, draw_schedule
from fedsim.optim import SGDConfig
from tests.support import client_data, make_engine, small_mlp, train_all


@pytest.mark.parametrize("mu", [0.0, 0.8])
def test_a_client_follows_a_plain_torch_loop_with_the_proximal_term_in_its_loss(mu):
    model, data = small_mlp().double(), client_data([7, 10], weighted=True)
    recipe = Recipe(SGDConfig(0.1, momentum=0.9, weight_decay=0.01), 4, epochs=2, proximal_mu=mu)
    result = train_all(make_engine("loop", model, data, recipe), model, data, recipe)[1]

    plain, start = copy.deepcopy(model), parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    order = draw_schedule(Task(1, 1, None, recipe), 1, data.rows_of(1), False).rows
    total = 0
    for rows in torch.tensor(order).split([4, 4, 2] * 2):
        losses = F.cross_entropy(
            plain(data.examples.x[rows]), data.examples.y[rows], reduction="none"
        )
        loss = (data.weights[rows] * losses).sum()
        distance = (parameters_to_vector(plain.parameters()) - start).square().sum()
        optimizer.zero_grad()
        (loss / len(rows) + mu / 2 * distance).backward()
        optimizer.step()
        total += loss.item()

    update = parameters_to_vector(plain.parameters()) - start
    torch.testing.assert_close(result["update"], update, atol=1e-12, rtol=0)
    assert result["loss"] == pytest.approx(total / 20, abs=1e-12)


@given(size=st.integers(1, 40), batch=st.integers(1, 50), epochs=st.integers(1, 3))
def test_each_epoch_takes_every_row_once(size, batch, epochs):
    rows = np.arange(100, 100 + size)
    plan = draw_schedule(Task(0, 1, None, Recipe(SGDConfig(1), batch, epochs)), 0, rows, False)
    assert sum(plan.batch_sizes) == len(plan.rows) == size * epochs
    assert all(Counter(epoch) == Counter(rows) for epoch in plan.rows.reshape(epochs, size))


def test_the_order_changes_with_seed_round_client_and_epoch():
    recipe, rows = Recipe(SGDConfig(1), 5, epochs=2), np.arange(30)
    keys = [(0, 1, 0), (1, 1, 0), (0, 2, 0), (0, 1, 1)]
    plans = [draw_schedule(Task(s, r, None, recipe), c, rows, False) for s, r, c in keys]
    assert len({tuple(epoch) for plan in plans for epoch in plan.rows.reshape(2, 30)}) == 8


@pytest.mark.parametrize(
    ("examples", "options", "fold", "expected"),
    [
        (9, {}, False, (4, 4, 1)),
        (9, {}, True, (4, 5)),
        (1, {"epochs": 2}, True, (1, 1)),
        (6, {"steps": 5}, False, (4, 2, 4, 2, 4)),
        (60, {"steps": 2}, False, (4, 4)),
    ],
)
def test_batch_sizes(examples, options, fold, expected):
    assert batch_sizes(examples, Recipe(SGDConfig(1), 4, **options), fold) == expected
