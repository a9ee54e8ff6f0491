"""The batched engine on other devices. The meta device has no values, so any wait on it raises."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedsim.clients.task import Recipe, Task
from fedsim.learning.state import ModelState
from fedsim.models import BUILT_IN
from fedsim.optim import AdamConfig, LambConfig, SGDConfig
from tests.clients.zoo import IMAGE, Residual, Tutorial
from tests.support import client_data, make_engine, train_all

RECIPE = Recipe(SGDConfig(0.05, momentum=0.9, weight_decay=0.01), batch_size=4, proximal_mu=0.1)


def moved(data, device):
    return replace(data, examples=data.examples.to(device), weights=data.weights.to(device))


class Crossings(TorchDispatchMode):
    """Counts operations that involve both the host and the device."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, torch.Tensor)]
        self.count += len({t.device for t in tensors if t.ndim}) > 1
        return result


@pytest.mark.parametrize("optimizer", [RECIPE.optimizer, AdamConfig(), LambConfig()])
@pytest.mark.parametrize("factory", [Tutorial, Residual])
def test_no_step_waits_for_the_host_or_copies_from_it(factory, optimizer):
    model, data = factory().double(), client_data([8, 8, 8], IMAGE, weighted=True)
    engine = make_engine("batched", model, data, RECIPE)
    engine = replace(engine, model=model.to("meta"), data=moved(data, "meta"))

    def crossings(steps):
        recipe = replace(RECIPE, steps=steps, optimizer=optimizer, clippings=((1.0, 2.0),))
        task = Task(0, 1, ModelState.of(model), recipe)
        with Crossings() as counter:
            (updates,) = engine.train(task, range(3))
            assert updates.weighted_sum(torch.ones(3, device="meta").double()).is_meta
        return counter.count

    assert 0 < crossings(steps=2) == crossings(steps=4)


class Launches(TorchDispatchMode):
    """Counts the operations that would launch a kernel."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view and "empty" not in func.__name__
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("name", "most"), [("linear", 25), ("mlp", 55), ("lenet", 90)])
def test_a_step_takes_few_launches_however_many_clients_there_are(name, most):
    model, recipe = BUILT_IN[name]((1, 28, 28), 10), Recipe(SGDConfig(0.05), batch_size=10)
    data = client_data([60] * 40, (1, 28, 28), dtype=torch.float32, weighted=True)
    engine = make_engine("batched", model, data, recipe, chunk_bytes=2**32)
    engine = replace(engine, model=model.to("meta"), data=moved(data, "meta"))

    def launches(clients, steps):
        with Launches() as counter:
            task = Task(0, 1, ModelState.of(model), replace(recipe, steps=steps))
            (updates,) = engine.train(task, range(clients))
            assert len(updates.clients) == clients
        return counter.count

    for steps in (2, 3):  # tables of coefficients are worked out once, on the host
        launches(2, steps)
    assert launches(2, 3) == launches(40, 3)
    assert 0 < launches(40, 3) - launches(40, 2) <= most


def test_the_meta_device_does_notice_a_wait():
    model, data = Tutorial().double(), client_data([8], IMAGE, weighted=True)
    engine = make_engine("batched", model, data, RECIPE)
    model.register_forward_pre_hook(lambda module, _: print(module.fc1.weight.sum().item()))
    engine = replace(engine, model=model.to("meta"), data=moved(data, "meta"))
    assert "meta" in train_all(engine, model, data, RECIPE)[0]
