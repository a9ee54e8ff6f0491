"""FedNova, FedDyn, MOON, Ditto, pFedMe and FedRep, against their papers written out plainly."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from tests.simulation.test_methods import (
    CLIENTS,
    FULL_BATCHES,
    LR,
    ROUNDS,
    STEPS,
    each_engine,
    losses,
    mean,
    play,
)
from tests.support import CLASSES, datasets, small_mlp

METHODS = ["FedNova", "FedDyn", "MOON", "Ditto", "pFedMe", "FedRep"]
UNEQUAL = datasets([9, 4, 12, 7, 9, 21], dtype=torch.float64)


def minimise(objective, start, steps=STEPS, lr=LR, only=None):
    for _ in range(steps):
        g = torch.func.grad(objective)(start)
        start = {n: w - lr * g[n] * (only is None or n in only) for n, w in start.items()}
    return start


def distance(a, b):
    return sum((a[n] - b[n]).square().sum() for n in a)


def assert_exact(found, expected):
    torch.testing.assert_close(found, dict(expected), atol=1e-12, rtol=0)


def double_mlp():
    return small_mlp().double()


@each_engine
def test_feddyn(quick, engine):
    model, alpha = double_mlp(), 0.2
    x = model.state_dict()
    gradients = [{n: torch.zeros_like(w) for n, w in x.items()} for _ in CLIENTS]
    for _ in range(ROUNDS):
        ends = []
        for g, data in zip(gradients, CLIENTS, strict=True):

            def risk(w, g=g, data=data, x=x):
                linear = sum((g[n] * w[n]).sum() for n in w)
                return losses(model, w, data).mean() - linear + alpha / 2 * distance(w, x)

            ends.append(minimise(risk, x))
            g |= {n: g[n] - alpha * (ends[-1][n] - x[n]) for n in g}
        x = {n: mean(ends)[n] - mean(gradients)[n] / alpha for n in x}
    assert_exact(play(quick, {"name": "FedDyn", "alpha": alpha}, engine, [model]).state_dict(), x)


@each_engine
def test_moon(quick, engine):
    model = double_mlp()
    x = model.state_dict()
    previous = [x] * len(CLIENTS)

    def features(w, data):
        return torch.tanh(F.linear(data.tensors[0], w["0.weight"], w["0.bias"]))

    for _ in range(ROUNDS):
        for k, data in enumerate(CLIENTS):
            others = features(x, data), features(previous[k], data)

            def risk(w, data=data, others=others):
                similar = [F.cosine_similarity(features(w, data), z) for z in others]
                contrast = -(torch.stack(similar, dim=1) / 0.4).log_softmax(dim=1)[:, 0]
                return (losses(model, w, data) + 5 * contrast).mean()

            previous[k] = minimise(risk, x)
        x = mean(previous)
    run = play(quick, {"name": "MOON", "weight": 5, "temperature": 0.4}, engine, [model])
    assert_exact(run.state_dict(), x)


@each_engine
@pytest.mark.parametrize("pull", [0, 0.7])
def test_ditto(quick, engine, pull):
    """With no pull, a personal model is one that has trained alone."""
    model = double_mlp()
    x = model.state_dict()
    own = [x] * len(CLIENTS)
    for _ in range(ROUNDS):
        own = [
            minimise(lambda w, d=d, x=x: losses(model, w, d).mean() + pull / 2 * distance(w, x), v)
            for v, d in zip(own, CLIENTS, strict=True)
        ]
        x = mean([minimise(lambda w, d=d: losses(model, w, d).mean(), x) for d in CLIENTS])
    run = play(quick, {"name": "Ditto", "pull": pull}, engine, [model])
    assert_exact(run.state_dict(), x)
    for client, expected in enumerate(own):
        assert_exact(run.state_dict(client), expected)


@each_engine
def test_pfedme(quick, engine):
    model, pull, beta = double_mlp(), 2.0, 1.5
    x = model.state_dict()

    def descend(data):
        w = theta = x
        for _ in range(STEPS):

            def envelope(t, w=w):
                return losses(model, t, data).mean() + pull / 2 * distance(t, w)

            theta = minimise(envelope, theta, steps=2, lr=0.1)
            w = {n: w[n] - LR * pull * (w[n] - theta[n]) for n in w}
        return w, theta

    for _ in range(ROUNDS):
        ends = mean([descend(data)[0] for data in CLIENTS])
        x = {n: (1 - beta) * x[n] + beta * ends[n] for n in x}
    options = {"pull": pull, "beta": beta, "inner_steps": 2, "inner_lr": 0.1}
    run = play(quick, {"name": "pFedMe", **options}, engine, [model])
    assert_exact(run.state_dict(), x)
    assert_exact(run.state_dict(1), descend(CLIENTS[1])[1])


@each_engine
def test_fedrep(quick, engine):
    model = double_mlp()
    x = model.state_dict()
    heads = [{n: x[n] for n in ("2.weight", "2.bias")} for _ in CLIENTS]
    untrained = dict(heads[0])
    for _ in range(ROUNDS):
        ends = []
        for head, data in zip(heads, CLIENTS, strict=True):

            def risk(w, data=data):
                return losses(model, w, data).mean()

            fitted = minimise(risk, x | head, steps=2, only=head)
            head |= {n: fitted[n] for n in head}
            ends.append(minimise(risk, fitted, only=x.keys() - head.keys()))
        x = mean(ends) | untrained
    run = play(quick, {"name": "FedRep", "head_epochs": 2}, engine, [model])
    assert_exact(run.state_dict(), x)
    assert_exact(run.state_dict(2), x | heads[2])


@pytest.mark.parametrize("method", ["FedNova", "Ditto", {"name": "MOON", "weight": 0}], ids=str)
def test_the_global_model_is_fedavgs_where_the_paper_says_so(method, quick):
    settings = {"client.steps": 3, "server.clients_per_round": 4}
    own, plain = (
        quick(
            settings | {"client.method": each},
            clients=UNEQUAL,
            model=double_mlp,
            out=str(bool(each)),
        )
        for each in (method, None)
    )
    assert_exact(own.state_dict(), plain.state_dict())
    if method != "Ditto":
        assert list(own.rounds.train_loss) == pytest.approx(list(plain.rounds.train_loss))
    else:
        scored = own.rounds.iloc[-1]
        assert scored.global_test_loss == pytest.approx(plain.summary["test_loss"])
        assert own.summary["global_test_loss"] == scored.global_test_loss != scored.test_loss


class Point(nn.Module):
    def __init__(self):
        super().__init__()
        self.x = nn.Parameter(torch.zeros(2, dtype=torch.float64))

    def forward(self, rows):
        return self.x + 0 * rows


@pytest.mark.parametrize(
    "method", [None, "FedNova", "SCAFFOLD", {"name": "FedDyn", "alpha": 1.0}], ids=str
)
def test_fixed_points_on_quadratics_with_unequal_steps(method, quick):
    """Lemma 1 of the FedNova paper. Client i minimises |x - e_i|^2 / 2 in tau_i steps."""
    e = torch.tensor([[1.0, 0.0], [0.0, 2.0], [-3.0, 1.0]], dtype=torch.float64)
    tau, eta = torch.tensor([1.0, 2.0, 5.0], dtype=torch.float64), 0.2
    clients = [
        TensorDataset(*[point.expand(int(n), 2)] * 2) for point, n in zip(e, tau, strict=True)
    ]
    settings = FULL_BATCHES | {"rounds": 90, "client.steps": None, "client.batch_size": 1}
    run = quick(
        settings | {"client.optimizer.lr": eta, "client.method": method, "engine": "batched"},
        model=Point,
        clients=clients,
        loss=lambda x, y: (x - y).square().sum(dim=1) / 2,
    )
    moved, shares = 1 - (1 - eta) ** tau, tau / tau.sum()
    weights = {"None": shares * moved, "FedNova": shares * moved / tau}.get(str(method), shares)
    expected = weights @ e / weights.sum()
    torch.testing.assert_close(run.state_dict()["x"], expected, atol=1e-5, rtol=0)


def test_fednova_counts_the_steps_that_momentum_adds(quick):
    """Equation 6 of the paper, for one round, from each client's model as FedAvg has it alone."""
    rho, model = 0.5, double_mlp()
    x, data = (
        model.state_dict(),
        [
            TensorDataset(*(t[:1].expand(n, *t.shape[1:]) for t in d.tensors))
            for d, n in zip(CLIENTS, (2, 5), strict=False)
        ],
    )
    a, directions = [], []
    for rows in data:
        w, v = x, dict.fromkeys(x, 0)
        for _ in rows:
            g = torch.func.grad(lambda w, rows=rows: losses(model, w, rows).mean())(w)
            v = {n: rho * v[n] + g[n] for n in x}
            w = {n: w[n] - LR * v[n] for n in x}
        a.append((len(rows) - rho * (1 - rho ** len(rows)) / (1 - rho)) / (1 - rho))
        directions.append({n: (w[n] - x[n]) / a[-1] for n in x})
    tau = (2 * a[0] + 5 * a[1]) / 7
    expected = {n: x[n] + tau * (2 * directions[0][n] + 5 * directions[1][n]) / 7 for n in x}
    settings = {
        "rounds": 1,
        "client.steps": None,
        "client.batch_size": 1,
        "client.method": "FedNova",
    }
    settings |= {"client.optimizer.momentum": rho}
    assert_exact(
        quick(FULL_BATCHES | settings, model=lambda: model, clients=data).state_dict(), expected
    )


def wide():
    """Its middle weight is stored as factors."""
    layers = nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, CLASSES)
    return nn.Sequential(*layers).double()


def convolutional():
    layers = nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 4, 2), nn.BatchNorm2d(4), nn.Tanh()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, CLASSES)).double()


SAMPLE = {"level": "sample", "noise_multiplier": 0.7}


@pytest.mark.parametrize(
    ("method", "model", "privacy"),
    [
        *((method, model, None) for method in METHODS for model in (wide, convolutional)),
        ("SCAFFOLD", wide, None),
        *(
            (method, double_mlp, SAMPLE)
            for method in ("FedNova", "FedDyn", "Ditto", "FedRep", "SCAFFOLD")
        ),
        *((method, double_mlp, SAMPLE | {"level": "client"}) for method in METHODS[1:]),
        ("FedDyn", double_mlp, SAMPLE | {"level": "local"}),
    ],
)
def test_both_engines_and_a_resumed_run_agree(method, model, privacy, quick):
    settings = {"client.method": method, "server.clients_per_round": 4, "privacy": privacy}
    settings |= {"client.optimizer": {"lr": 0.02, "momentum": 0.5 * (model is not double_mlp)}}
    settings |= {"client.batch_size": 7}

    def run(engine, rounds, out):
        given = settings | {"engine": engine, "rounds": rounds}
        return quick(given, clients=UNEQUAL, model=model, out=out, resume=True)

    loop, batched, _ = run("loop", 3, "loop"), run("batched", 3, "whole"), run("batched", 2, "cut")
    resumed = run("batched", 3, "cut")
    assert not batched.rounds.failed.any()
    for client in (None, 5) if batched.summary["is_personal"] else (None,):
        torch.testing.assert_close(
            batched.state_dict(client), loop.state_dict(client), atol=1e-10, rtol=0
        )
        torch.testing.assert_close(
            resumed.state_dict(client), batched.state_dict(client), atol=0, rtol=0
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"client.method": {"name": "FedDyn", "alpha": 0}}, "alpha should be a number above 0"),
        ({"client.method": {"name": "Ditto", "pull": "1"}}, "pull should be a number, 0 or more"),
        ({"client.method": {"name": "Ditto", "epochs": 1.5}}, "epochs should be 1 or more"),
        ({"client.method": {"name": "FedRep", "head_epochs": 0}}, "head_epochs should be 1 or"),
        ({"client.method": {"name": "MOON", "layer": "7"}}, "no layer '7'"),
        ({"client.method": {"name": "FedRep", "local": ["0", "2"]}}, "all head"),
        ({"client.method": "FedNova", "client.optimizer": "adam"}, "FedNova corrects SGD"),
        ({"client.method": "FedDyn", "server.strategy": "FedMedian"}, "changes the clients' mean"),
        ({"client.method": "FedDyn", "server.buffer": 2}, "no update is stale"),
        ({"client.method": "pFedMe", "privacy": SAMPLE}, "several steps on one batch"),
        ({"client.method": "MOON", "privacy": SAMPLE}, "outside the noised steps"),
        ({"client.method": "FedNova", "privacy": SAMPLE | {"level": "client"}}, "second message"),
    ],
)
def test_refusals(settings, message, quick, tmp_path):
    with pytest.raises(ValueError, match=message):
        quick(settings)
    assert not (tmp_path / "run").exists()
