import torch

from fedsim.clients import memory
from fedsim.clients.memory import Scratch
from fedsim.clients.task import Recipe, Task
from fedsim.learning.state import ModelState
from fedsim.models import mlp
from fedsim.optim import SGDConfig
from tests.support import client_data, make_engine


class Owner:
    pass


def test_a_block_is_handed_on_only_once_its_owner_is_gone(monkeypatch):
    monkeypatch.setattr(memory, "LARGEST_KEPT_BLOCK", 0)
    store, like, first, second = Scratch(), torch.zeros(()), Owner(), Owner()
    held = store.empty(first, like, 4, 8)
    assert store.empty(second, like, 4, 8).data_ptr() != held.data_ptr()
    del first
    again = store.empty(second, like.double(), 3, 5)
    assert (again.data_ptr(), again.shape, again.dtype) == (held.data_ptr(), (3, 5), torch.float64)


def test_updates_that_are_kept_survive_later_rounds_on_used_memory(monkeypatch):
    monkeypatch.setattr(memory, "LARGEST_KEPT_BLOCK", 0)
    model, recipe = mlp((40,), 3, hidden=[40, 40]).double(), Recipe(SGDConfig(0.1), batch_size=3)
    data = client_data([9, 7, 6, 3], (40,))
    batched, loop = (make_engine(name, model, data, recipe) for name in ("batched", "loop"))
    tasks = [Task(0, round, ModelState.of(model), recipe) for round in range(3)]

    list(batched.train(tasks[0], range(4)))
    assert batched._scratch._spare
    for block in batched._scratch._spare:
        block.fill_(255)  # NaN
    kept = [(task, updates) for task in tasks for updates in batched.train(task, range(4))]

    for task, updates in kept:
        expected = torch.stack([each.of(0) for each in loop.train(task, updates.clients)])
        weights = torch.ones(len(expected)).double()
        torch.testing.assert_close(updates.weighted_sum(weights), expected.sum(dim=0))
