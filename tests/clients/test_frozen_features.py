"""Runs with cached features equal the loop engine's, which caches nothing."""

import logging
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fedsim
from experiments.private.model import linear_on_edges
from fedsim.clients import frozen_features
from fedsim.clients.frozen_features import plan_cache
from fedsim.data.examples import OnDemand
from fedsim.data.federation import Federation, Target
from fedsim.extend import Method
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import prepare
from tests.devices.test_waits import check
from tests.support import CLASSES, client_data, datasets

pytestmark = pytest.mark.usefixtures("no_report")

SIZES = [30, 30, 24, 20]
BASE = {"rounds": 2, "device": "cpu", "client": {"batch_size": 6}}
CALLS = []


def private(level):
    return {"privacy": {"level": level, "noise_multiplier": 0.5, "clip": 0.1}}


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 8).requires_grad_(False)
        self.register_buffer("scale", torch.rand(8) + 1)

    def forward(self, x):
        assert x.ndim == 2  # which fx cannot trace
        CALLS.append(len(x))
        return self.layer(x).tanh() * self.scale


class Net(nn.Module):
    def __init__(self, body=lambda net, x: net.head(net.backbone(x)), backbone=Backbone):
        super().__init__()
        self.backbone, self.head, self.body = backbone(), nn.Linear(8, CLASSES), body

    def forward(self, x, unused=None):
        return self.body(self, x)


def layers(*middle):
    first = nn.Linear(6, 8).requires_grad_(False)
    return nn.Sequential(first, *middle, nn.Linear(8, CLASSES))


def experiment(settings):
    return fedsim.Experiment(**BASE).updated(settings)


def play(folder, settings, model=Net, clients=None, **more):
    return fedsim.simulate(
        experiment(settings),
        model=lambda: model().double(),
        clients=clients or datasets(SIZES),
        out=folder,
        verbose=False,
        **more,
    )


def assert_same(run, expected, but=()):
    torch.testing.assert_close(run.state_dict(), expected.state_dict(), atol=1e-10, rtol=0)
    tables = (each.rounds.drop(columns=["seconds", *but]).astype(float) for each in (run, expected))
    np.testing.assert_allclose(*tables, atol=1e-7, rtol=0)


def compare(folder, caplog, settings, but=(), **more):
    expected = play(folder / "loop", settings | {"engine": "loop"}, **more)
    with caplog.at_level(logging.INFO, "fedsim"):
        run = play(folder / "cached", {"engine": "batched"} | settings, **more)
    assert caplog.text.count("frozen part runs once") == 1
    assert_same(run, expected, but)
    return run


def federation_of(data):
    return Federation(data, None, None, Target.numbered(CLASSES), "")


def cache_for(model, data=None, is_private=False):
    federation = federation_of(data or client_data(SIZES))
    return plan_cache(model.double(), federation, 0, is_private=is_private, may_read_buffers=True)


CASES = {
    **{level: private(level) for level in ("sample", "client", "local")},
    "plain": {},
    "weights": {"client.sample_weights": "balanced", "data.validation_fraction": 0.2},
    "flipped": {"faults": {"hostile": 0.3, "attack": "flip"}},
    "fedper": {"client.method": "FedPer"},
    "tuned": {"client.method": "FineTune"},
    "adam": {"server.strategy": "FedAdam"},
}


@pytest.mark.parametrize("case", CASES)
def test_batched_equals_the_loop(case, tmp_path, caplog):
    compare(tmp_path, caplog, CASES[case])


@pytest.mark.parametrize("case", ["plain", "sample"])
def test_so_does_the_loop_that_auto_picks(case, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("fedsim.clients.selection._why_slower", lambda *_: "of this test")
    assert compare(tmp_path, caplog, CASES[case] | {"engine": "auto"}).summary["engine"] == "loop"


def test_so_does_fedem(tmp_path, caplog):
    compare(tmp_path, caplog, {"client.method": {"name": "FedEM", "components": 2}}, model=layers)


def test_so_do_several_features(tmp_path, caplog):
    def body(net, x):
        rows = x.size(0)
        return net.head(net.backbone(x)).view(rows, -1).mul_(x[:, :CLASSES])

    assert len(cache_for(Net(body)).like) == 3
    compare(tmp_path, caplog, {}, model=lambda: Net(body))


def test_a_resumed_run_repeats(tmp_path):
    settings = {"server.clients_per_round": 2, "engine": "batched"}
    play(tmp_path / "resumed", settings | {"rounds": 1})
    resumed = play(tmp_path / "resumed", settings, resume=True)
    straight = play(tmp_path / "straight", settings)
    torch.testing.assert_close(resumed.state_dict(), straight.state_dict(), atol=0, rtol=0)
    assert resumed.rounds.test_loss.iloc[-1] == straight.rounds.test_loss.iloc[-1]


def test_each_row_is_computed_once_and_not_while_preparing():
    setup = prepare(experiment({}), Objects(model=Net, clients=datasets(SIZES)))
    CALLS.clear()
    for round in (1, 2):
        setup.server.run_round(round)
        setup.evaluator.score(round, setup.server.state)
    assert [len(setup.federation.train.rows), len(setup.federation.test.rows)] == CALLS


def test_no_wait_for_a_device(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "fedsim"):
        check(tmp_path, {}, model=layers, clients=datasets(SIZES))
    assert caplog.text.count("frozen part runs once") == 2


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.count = function, 0
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def hooked(module):
    module.register_forward_hook(lambda *_: None)
    return module


ENDS = {
    "dropout": lambda: nn.Dropout(),
    "batch norm": lambda: nn.BatchNorm1d(8, affine=False),
    "python's draws": lambda: Step(lambda _, x: x * (1 + (random.random() > 2))),
    "numpy's draws": lambda: Step(lambda _, x: x * (1 + (np.random.rand() > 2))),
    "mixing": lambda: Step(lambda _, x: x - x.mean(0)),
    "mode": lambda: Step(lambda step, x: x * (1 + step.training)),
    "buffer": lambda: Step(lambda step, x: x + 0 * step.seen.add_(1)),
    "attribute": lambda: Step(lambda step, x: setattr(step, "count", step.count + 1) or x),
    "hook": lambda: hooked(nn.Tanh()),
}


@pytest.mark.parametrize("end", ENDS)
def test_what_ends_the_prefix(end):
    cache = cache_for(layers(nn.ReLU(inplace=True), ENDS[end](), nn.Tanh()))
    assert [name for name, _ in cache.split.prefix.named_children()] == ["0", "1"]


def test_the_rest_follows_the_mode():
    model = Net(lambda net, x: net.head(F.dropout(net.backbone(x), training=net.training)))
    cache = cache_for(model)
    rest = cache.split.rest(model)
    assert list(rest.state_dict()) == list(model.state_dict())
    assert rest.eval()(cache.like).equal(model.head(cache.like))
    assert not rest.train()(cache.like).equal(model.head(cache.like))


@pytest.mark.parametrize("is_private", [False, True])
def test_the_edges_model_is_cached(is_private):
    data = client_data([8], (1, 12, 12))
    data.examples.x.abs_()
    assert cache_for(linear_on_edges((1, 12, 12), CLASSES), data, is_private).like.shape[1] == 81


def test_work_without_parameters_can_pay():
    wide = Step(lambda _, x: (x[..., None] * torch.arange(50)).sin().sum(2))
    assert cache_for(nn.Sequential(wide, nn.Linear(6, CLASSES)))


def partly_without_gradients(net, x):
    features = net.backbone(x)
    with torch.no_grad():
        fixed = net.head(features)
    return net.head(features) + fixed


def overwriting(net, x):
    features = net.backbone(x)
    features.add_(net.head.bias.sum())
    return net.head(features.tanh())


def zeroed(model):
    nn.init.zeros_(model.head.bias)
    return model


UNCACHED = {
    "cheap": lambda: nn.Sequential(nn.Flatten(), nn.Linear(6, CLASSES)),
    "trained first": lambda: nn.Sequential(nn.Linear(6, 6), layers()),
    "untraceable": lambda: Net(lambda net, x: net.head(net.backbone(x if x.any() else -x))),
    "hook": lambda: hooked(Net()),
    "draws": lambda: Net(lambda net, x: net.head(net.backbone(x)) * (1 + (random.random() > 2))),
    "no_grad": lambda: Net(partly_without_gradients),
    "overwriting": lambda: zeroed(Net(overwriting)),
}


@pytest.mark.parametrize("model", UNCACHED)
def test_models_that_are_not_cached(model):
    assert cache_for(UNCACHED[model]()) is None


def test_rows_that_are_not_cached(monkeypatch):
    data = client_data(SIZES)
    rows = data.examples
    on_demand = OnDemand(lambda some, _: rows.take(torch.from_numpy(some)), len(rows), None, b"")
    assert cache_for(Net(), replace(data, examples=on_demand)) is None
    assert cache_for(Net(), replace(data, augment=lambda x, *_: x)) is None
    monkeypatch.setattr(frozen_features, "_LEAST_ROOM", sum(SIZES) * 8 * 8 - 1)
    assert cache_for(Net(), data) is None


class Watcher:
    def on_fit_begin(self, context):
        pass


class OwnMethod(Method):
    pass


@pytest.mark.parametrize(
    ("settings", "objects"),
    [
        ({"engine": "loop"}, {}),
        ({}, {"callbacks": [Watcher()]}),
        ({}, {"client_callbacks": [Watcher()]}),
        ({}, {"method": OwnMethod()}),  # this backbone has a buffer
        ({"client.method": "FedEM"}, {}),
    ],
)
def test_runs_that_are_not_cached(settings, objects, caplog):
    with caplog.at_level(logging.INFO, "fedsim"):
        prepare(experiment(settings), Objects(model=Net, clients=datasets(SIZES), **objects))
    assert "frozen part" not in caplog.text


def test_privacy_needs_vmap():
    model = layers(Step(lambda _, x: x if x.any() else -x))
    assert cache_for(model)
    assert cache_for(model, is_private=True) is None


def test_under_privacy_a_rare_row_changes_no_other():
    model, data = layers(Step(lambda _, x: x + (x.max() > 1e5))), client_data(SIZES)
    before = cache_for(model, data, is_private=True).of(data).read(data.rows)[0]
    data.examples.x[data.rows[1]] = 1e6
    after = cache_for(model, data, is_private=True).of(data).read(data.rows)[0]
    assert (before != after).any(dim=1).nonzero().tolist() == [[1]]


@pytest.mark.parametrize("case", ["plain", "sample", "client"])
@pytest.mark.parametrize("fault", ["raises", "overflows"])
def test_a_bad_row_ends_as_without_the_cache(case, fault, tmp_path, caplog):
    def step(_, x):
        is_rare = x.abs().amax(1, keepdim=True) > 1e5
        if fault == "overflows":
            return x / ~is_rare
        return x * torch.ones(1, dtype=x.dtype).index_select(0, is_rare.long()[:, 0])[:, None]

    clients = datasets(SIZES)
    clients[1].tensors[0][4] = 1e6  # no trial reads this row
    more = {"clients": clients, "test": datasets([20])[0], "model": lambda: layers(Step(step))}
    # The mean loss leaves the row out, as it does an unreadable one.
    but = ["train_loss"] if (case, fault) == ("sample", "raises") else []
    compare(tmp_path, caplog, CASES[case], but, **more)


class Centring(nn.Module):
    """The trained part writes a buffer that the frozen part reads."""

    def __init__(self):
        super().__init__()
        self.backbone, self.head = Backbone(), nn.Linear(8, CLASSES)
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, x):
        features = self.backbone(x)
        output = self.head(features - self.centre)
        if self.training:
            self.centre.lerp_(features.mean(0), 0.3)
        return output


class Guarded(Backbone):
    def forward(self, x):
        return super().forward(x.clamp(-10, 10) if self.training else x)


def by_the_batchs_largest():
    return Net(lambda net, x: net.head(net.backbone(x / x.abs().max())))


@pytest.mark.parametrize("model", [Centring, by_the_batchs_largest, lambda: Net(backbone=Guarded)])
def test_what_a_single_step_on_usual_rows_hides(model, tmp_path):
    clients = datasets(SIZES)
    clients[0].tensors[0][0, 0], clients[1].tensors[0][3:9] = 9.0, 50.0
    runs = (
        play(tmp_path / engine, {"engine": engine, "data.test_fraction": 0}, model, clients)
        for engine in ("auto", "loop")
    )
    torch.testing.assert_close(*(run.state_dict() for run in runs))


def test_under_privacy_no_row_decides_whether_to_cache():
    class Wary(Backbone):
        def forward(self, x):
            return super().forward(x / (x * (x < -5e5)).abs().max().clamp(min=1))

    def is_cached(value, is_private):
        data = client_data(SIZES)
        data.examples.x[data.rows[0]] = value
        federation = Federation(data, None, None, Target.numbered(CLASSES), "")
        model = Net(backbone=Wary).to(data.examples.x.dtype)
        return bool(plan_cache(model, federation, 0, is_private=is_private, may_read_buffers=True))

    assert [is_cached(value, is_private=False) for value in (1.0, -1e6)] == [True, False]
    assert [is_cached(value, is_private=True) for value in (1.0, -1e6)] == [True, True]
