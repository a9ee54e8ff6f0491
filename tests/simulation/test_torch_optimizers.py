"""Any of torch's optimisers, or a factory, for clients and for the server."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fedsim.learning.torch_optimizers import _ELEMENTWISE
from tests.simulation.test_methods import CLIENTS, FULL_BATCHES, LR, ROUNDS, STEPS
from tests.simulation.test_regularised_methods import SAMPLE, UNEQUAL, assert_exact, double_mlp
from tests.support import datasets

ALONE = CLIENTS[:1]


def trained(model, make, steps, afresh_every=None):
    model = copy.deepcopy(model)
    for step in range(steps):
        if step % (afresh_every or steps) == 0:
            optimizer = make(model.parameters())
        model.zero_grad()
        F.cross_entropy(model(ALONE[0].tensors[0]), ALONE[0].tensors[1]).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    ("name", "options", "engine"),
    [
        ("AdamW", {"betas": [0.8, 0.9], "weight_decay": 0.1, "amsgrad": True}, "batched"),
        ("RMSprop", {"momentum": 0.5, "centered": True}, "batched"),
        ("Adafactor", {}, "auto"),
    ],
)
def test_a_client_trains_as_plain_torch_does(name, options, engine, quick):
    model, table = double_mlp(), {"name": f"torch.optim.{name}", "lr": LR, **options}
    make = partial(getattr(torch.optim, name), lr=LR, **options)
    expected = trained(model, make, ROUNDS * STEPS, afresh_every=STEPS)
    settings = {k: v for k, v in FULL_BATCHES.items() if "optimizer" not in k}
    run = quick(
        settings | {"client.optimizer": table, "engine": engine}, model=lambda: model, clients=ALONE
    )
    torch.testing.assert_close(run.state_dict(), dict(expected), atol=1e-7, rtol=0)


@pytest.mark.parametrize("kind", _ELEMENTWISE, ids=lambda kind: kind.__name__)
def test_stacked_clients_of_unequal_length_equal_the_loop(kind, quick):
    table = {"name": f"torch.optim.{kind.__name__}", "params": [{"params": ["2"], "lr": 0.003}]}
    settings = {"client.optimizer": table, "rounds": 1}
    settings |= {"privacy": SAMPLE} if kind is torch.optim.AdamW else {}
    loop, batched = (
        quick(settings | {"engine": engine}, model=double_mlp, clients=UNEQUAL, out=engine)
        for engine in ("loop", "batched")
    )
    assert not batched.rounds.failed.any()
    torch.testing.assert_close(batched.state_dict(), loop.state_dict(), atol=1e-9, rtol=0)


@pytest.mark.parametrize("how", ["name", "file", "object"])
def test_the_servers_optimiser_keeps_its_state_through_a_resume(how, quick, tmp_path):
    (file := tmp_path / "own.py").write_text(
        "import torch\ndef make(p, lr, alpha=0.5): return torch.optim.RMSprop(p, lr, alpha)"
    )
    table = {"lr": 0.01} | {
        "name": {"name": "torch.optim.RMSprop", "alpha": 0.5},
        "file": {"name": f"{file}:make"},
        "object": {},
    }[how]
    make, model = partial(torch.optim.RMSprop, alpha=0.5), double_mlp()
    expected = trained(model, partial(make, lr=0.01), 4)
    settings = FULL_BATCHES | {
        "client.steps": 1,
        "client.optimizer.lr": 1,
        "server.optimizer": table,
    }
    objects = {"model": lambda: copy.deepcopy(model), "clients": ALONE, "resume": True}
    objects |= {"server_optimizer": make} if how == "object" else {}
    quick(settings | {"rounds": 2}, **objects)
    torch.testing.assert_close(quick(settings, **objects).state_dict(), dict(expected))


def test_a_factory_follows_the_schedule_on_the_loop_engine(quick):
    rates = []

    def make(parameters, lr=0.4):
        rates.append(lr)
        return torch.optim.SGD(parameters, lr)

    schedule = {"name": "exponential", "factor": 0.5}
    run = quick({"rounds": 3, "client.schedule": schedule}, optimizer=make, clients=datasets([9]))
    assert (rates[-3:], run.summary["engine"]) == ([0.4, 0.2, 0.1], "loop")


@pytest.mark.parametrize(
    ("settings", "objects", "message"),
    [
        ({"client.optimizer": "AdamW"}, {}, "such as 'torch.optim.AdamW'"),
        ({"client.optimizer": "torch.optim.Adamw"}, {}, "Did you mean 'torch.optim.AdamW'"),
        ({"client.optimizer": {"name": "torch.optim.Adam", "beta": 1}}, {}, "Did you mean 'betas'"),
        ({"client.optimizer": {"name": "torch.optim.Adam", "eps": -1}}, {}, "Invalid epsilon"),
        ({"server.optimizer": "torch.optim.LBFGS"}, {}, "server.optimizer: a trial step .*closure"),
        ({}, {"optimizer": lambda p: torch.optim.Adam(p)}, "and then `lr`"),
        ({}, {"optimizer": lambda p, lr=1.0: 3}, "not a torch optimiser"),
        ({"privacy": SAMPLE}, {"optimizer": partial(torch.optim.Adam)}, "before they are noised"),
        ({"server.strategy": "FedAdam"}, {"server_optimizer": torch.optim.Adam}, "takes the place"),
    ],
)
def test_refusals(settings, objects, message, quick):
    with pytest.raises(ValueError, match=message):
        quick(settings, **objects)


@pytest.mark.parametrize("side", ["callbacks", "client_callbacks"])
def test_a_callback_may_not_swap_the_optimiser(side, quick):
    class Swapping:
        def on_fit_begin(self, context):
            context.optimizers["default"] = torch.optim.Adam(context.model.parameters())

    with pytest.raises((ValueError, RuntimeError), match="replaced the default optimiser"):
        quick({"server.optimizer": "sgd"}, **{side: [Swapping()]})


def test_fedavgm_keeps_a_callbacks_edit(quick):
    class Shrinking:
        def on_round_end(self, context):
            context.model[0].weight.mul_(0.5)

    flower = {"name": "FedAvgM", "server_learning_rate": 0.7, "server_momentum": 0.6}
    sides = {"server.strategy": flower}, {"server.optimizer": {"lr": 0.7, "momentum": 0.6}}
    one, other = (
        quick(
            side, callbacks=[Shrinking()], model=double_mlp, clients=UNEQUAL, out=next(iter(side))
        )
        for side in sides
    )
    assert_exact(one.state_dict(), other.state_dict())
