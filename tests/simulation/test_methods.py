"""Client methods against their papers, written out plainly for full batches."""

import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from fedsim.clients.states import ClientStates
from fedsim.extend import Method, Training
from fedsim.optim import SGDConfig
from fedsim.results.checkpoint import load_checkpoint
from tests.rounds.rig import with_batch_norm
from tests.support import CLASSES, datasets, small_mlp

LR, STEPS, ROUNDS = 0.3, 3, 4
SIZES = [20, 13, 9]
CLIENTS = datasets(SIZES, dtype=torch.float64)
SHARES = [size / sum(SIZES) for size in SIZES]
FULL_BATCHES = {
    **{"rounds": ROUNDS, "data.test_fraction": 0.0},
    **{"client.batch_size": 100, "client.steps": STEPS, "client.optimizer.lr": LR},
}
METHODS = ["FedEM", "SCAFFOLD", "FedPer", "FedBN", "FineTune"]
each_engine = pytest.mark.parametrize("engine", ["loop", "batched"])


def losses(model, weights, data):
    x, y = data.tensors
    return F.cross_entropy(torch.func.functional_call(model, weights, x), y, reduction="none")


def descend(model, start, data, q=1, correction=None):
    for _ in range(STEPS):
        g = torch.func.grad(lambda w: (q * losses(model, w, data)).mean())(start)
        start = {
            n: w - LR * (g[n] + (correction[n] if correction else 0)) for n, w in start.items()
        }
    return start


def mean(models):
    return {n: sum(s * m[n] for s, m in zip(SHARES, models, strict=True)) for n in models[0]}


def play(quick, method, engine, models):
    copies = iter(copy.deepcopy(models))
    settings = FULL_BATCHES | {"client.method": method, "engine": engine}
    return quick(settings, model=lambda: next(copies), clients=CLIENTS)


def restored(state):
    states = ClientStates()
    states.load_state_dict(state)
    return states


def states_of(run):
    return restored(load_checkpoint(run.path / "checkpoint/state.safetensors")["clients"])


@each_engine
def test_scaffold(quick, engine):
    model = small_mlp().double()
    x = model.state_dict()
    controls = [{n: torch.zeros_like(w) for n, w in x.items()} for _ in CLIENTS]
    for _ in range(ROUNDS):
        c, ends = mean(controls), []
        for c_i, data in zip(controls, CLIENTS, strict=True):
            ends.append(descend(model, x, data, correction={n: c[n] - c_i[n] for n in c}))
            c_i |= {n: c_i[n] - c[n] + (x[n] - ends[-1][n]) / (STEPS * LR) for n in c}
        x = mean(ends)
    run = play(quick, "SCAFFOLD", engine, [model])
    torch.testing.assert_close(run.state_dict(), dict(x), atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [{"dampening": 0.5}, {"momentum": 0.9, "dampening": 0.2}, {"momentum": 0.5, "nesterov": True}],
)
def test_scaffold_knows_how_far_momentum_carries(settings):
    weight = torch.zeros((), dtype=torch.float64)
    optimizer = torch.optim.SGD([weight], lr=0.1, **settings)
    for _ in range(7):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert 0.1 * SGDConfig(0.1, **settings).effective_steps(7) == pytest.approx(-weight.item())


@each_engine
def test_fedem(quick, engine):
    models = [small_mlp().double() for _ in range(2)]
    thetas, pis = [m.state_dict() for m in models], [torch.ones(2).double() / 2 for _ in CLIENTS]
    for _ in range(ROUNDS):
        ends = []
        for pi, data in zip(pis, CLIENTS, strict=True):
            q = torch.stack([pi[m] * (-losses(models[0], thetas[m], data)).exp() for m in (0, 1)])
            q /= q.sum(dim=0)
            pi.copy_(q.mean(dim=1))
            ends.append([descend(models[0], thetas[m], data, q[m]) for m in (0, 1)])
        thetas = [mean([end[m] for end in ends]) for m in (0, 1)]
    run = play(quick, {"name": "FedEM", "components": 2}, engine, models)
    expected = {f"components.{m}.{n}": w for m in (0, 1) for n, w in thetas[m].items()}
    expected["mixture_weights"] = torch.ones(2).double() / 2
    torch.testing.assert_close(run.state_dict(), expected, atol=1e-12, rtol=0)
    torch.testing.assert_close(states_of(run).get(1, "method")["mixture_weights"], pis[1])


@each_engine
def test_fedper(quick, engine):
    model = small_mlp().double()
    shared = dict(model.state_dict())
    head = {name: shared[name] for name in ("2.weight", "2.bias")}
    heads = [head] * len(CLIENTS)
    for _ in range(ROUNDS):
        ends = [descend(model, shared | h, d) for h, d in zip(heads, CLIENTS, strict=True)]
        heads, shared = [{n: end[n] for n in head} for end in ends], mean(ends) | head
    run = play(quick, "FedPer", engine, [model])
    torch.testing.assert_close(run.state_dict(), shared, atol=1e-12, rtol=0)
    expected = {f"{client}/{n}": w for client, own in enumerate(heads) for n, w in own.items()}
    torch.testing.assert_close(load_file(run.path / "clients.safetensors"), expected)


def test_fedbn_keeps_statistics_at_the_client_and_scores_with_them(quick):
    base = datasets([200])[0].tensors
    clients = [TensorDataset(base[0] + shift, base[1]) for shift in (-20, 20)]
    settings = {"client.batch_size": 16, "client.optimizer.lr": 0.02, "rounds": 10}
    arguments = {"model": with_batch_norm, "clients": clients}
    run = quick(settings | {"client.method": "FedBN"}, **arguments)
    assert not run.state_dict()["1.running_mean"].any()
    plain = quick(settings, out="plain", **arguments)
    assert run.summary["test_accuracy"] > plain.summary["test_accuracy"] + 0.15


def test_fine_tuning_changes_the_scores_and_not_the_model(quick):
    clients = [datasets([100], seed=seed)[0] for seed in range(4)]  # each with a rule of its own
    method = {"name": "FineTune", "epochs": 5, "lr": 0.3}
    tuned = quick({"client.method": method, "server.evaluate_every": 1}, clients=clients)
    plain = quick(out="plain", clients=clients)
    torch.testing.assert_close(tuned.state_dict(), plain.state_dict())
    assert tuned.summary["test_accuracy"] > plain.summary["test_accuracy"] + 0.2


@pytest.mark.parametrize("method", METHODS)
def test_both_engines_and_a_resumed_run_agree(quick, method):
    settings = {
        **{"client.method": method, "server.clients_per_round": 3, "faults.dropout": 0.2},
        **{"server.optimizer": "adam", "client.optimizer.momentum": 0.5, "engine": "batched"},
        **{"client.schedule": {"name": "cosine", "rounds": 6}, "client.batch_size": 10},
        "server.optimizer.epsilon": 1e-3,  # the bias before a normalisation has only rounding
    }
    model = {"model": lambda: with_batch_norm().double()}
    whole = quick(settings, out="whole", **model)
    quick(settings | {"rounds": 3}, **model)
    resumed = quick(settings, resume=True, **model)
    files = ["model.safetensors", "clients.csv"] + ["clients.safetensors"] * (method != "SCAFFOLD")
    for name in files:
        assert (resumed.path / name).read_bytes() == (whole.path / name).read_bytes()
    loop = quick(settings | {"engine": "loop"}, out="loop", **model)
    torch.testing.assert_close(loop.state_dict(), whole.state_dict(), atol=1e-10, rtol=0)
    assert loop.summary["test_loss"] == pytest.approx(whole.summary["test_loss"], abs=1e-9)


def test_an_interrupted_round_leaves_no_trace_in_the_clients_states(quick):
    class Counting(Method):
        stops = True

        def fit(self, client):
            if Counting.stops and (client.round, client.id) == (3, 2):  # the smallest goes last
                raise KeyboardInterrupt
            client.state.setdefault("count", torch.zeros(())).add_(1)
            return client.received

    settings, model = (
        {"chunk_megabytes": 1},
        lambda: nn.Sequential(nn.Linear(6, 9000), nn.Linear(9000, CLASSES)),
    )
    with pytest.raises(KeyboardInterrupt):
        quick(settings, method=Counting(), model=model)
    Counting.stops = False
    states = states_of(quick(settings, method=Counting(), model=model, resume=True))
    assert [states.get(client, "method")["count"] for client in range(5)] == [6] * 5


def test_only_clients_that_took_part_have_a_state(quick):
    settings = {"client.method": "SCAFFOLD", "server.clients_per_round": 2, "rounds": 2}
    run = quick(settings, clients=datasets([5] * 50))
    kept = set(map(str, states_of(run).table.places))
    assert kept == set(run.clients.client[run.clients.rounds > 0])
    assert len(kept) <= 4


def test_a_store_is_not_changed_through_what_it_gave_or_took():
    states, given = ClientStates(), torch.zeros(2)
    states.put(7, "method", {"a/b": given})
    given.add_(1)
    states.get(7, "method")["a/b"].add_(1)
    assert restored(states.state_dict()).get(7, "method")["a/b"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda client: 3, "must yield a Training"),
        (lambda client: Training({}), "start lacks '0.bias'"),
        (lambda client: Training(client.received, sample_weights=torch.ones(2)), "shape"),
        (lambda client: Training(client.received, correction={"x": torch.ones(1)}), "unknown 'x'"),
        (lambda client: 1 / 0, "ZeroDivisionError.*test_methods.py"),
    ],
)
def test_a_faulty_method_is_explained(quick, step, message):
    class Faulty(Method):
        def fit(self, client):
            return (yield step(client))

    with pytest.raises(RuntimeError, match=message):
        quick(method=Faulty())


def test_a_faulty_server_side_is_explained(quick):
    class Listing(Method):
        def server_state(self, model):
            return [1]

    class Inventing(Method):
        def aggregate(self, server_state, report, share):
            return {"new": torch.ones(1)}

    with pytest.raises(ValueError, match="server_state must give a dict of tensors"):
        quick(method=Listing())
    with pytest.raises(RuntimeError, match=r"Inventing\.aggregate failed.*unknown 'new'"):
        quick(method=Inventing())


def test_local_layers_warn_of_rows_and_models_that_no_client_trained(quick, caplog):
    clients = [
        TensorDataset(x[y < 2], y[y < 2]) for x, y in (d.tensors for d in datasets([40] * 2))
    ]
    run = quick({"client.method": "FedPer"}, clients=clients, test=datasets([40], seed=1)[0])
    assert "untrained local layers score them" in caplog.text
    run.model(small_mlp)
    assert "never trained. Pass client=" in caplog.text


def private(level):
    return {"privacy": {"level": level, "noise_multiplier": 1.0}}


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("fedem", {}, "Did you mean 'FedEM'"),
        ({"name": "FedEM", "components": 0}, {}, "components should be"),
        ({"name": "FedPer", "local": ["fc"]}, {}, "no layer 'fc'"),
        ({"name": "FineTune", "epoch": 2}, {}, "Did you mean 'epochs'"),
        ("FedBN", {}, "no such layer"),
        ("SCAFFOLD", {"client.optimizer": "adam"}, "corrects SGD"),
        *(("SCAFFOLD", private(level), "FedProx") for level in ("client", "local")),
        ("FedEM", private("sample"), "outside the noised steps"),
        ("FineTune", private("sample"), "outside the noised steps"),
    ],
)
def test_refusals(quick, method, settings, message):
    with pytest.raises(ValueError, match=f"client.method.*{message}"):
        quick(settings | {"client.method": method})


@each_engine
def test_local_layers_are_noised_with_the_rest_under_sample_level_privacy(quick, engine):
    settings = private("sample") | {"rounds": 1, "engine": engine}
    arguments = {"model": lambda: small_mlp().double(), "clients": CLIENTS[:1]}
    run = quick(settings | {"client.method": "FedPer"}, **arguments)
    own = {n[2:]: t for n, t in load_file(run.path / "clients.safetensors").items()}
    whole = quick(settings, out="whole", **arguments)
    torch.testing.assert_close(run.state_dict() | own, whole.state_dict(), atol=1e-12, rtol=0)


def test_all_of_fedems_components_are_clipped_as_one_vector(quick):
    privacy = {"level": "client", "noise_multiplier": 0.0, "clip": 1e-3}
    run = quick({"privacy": privacy, "client.method": "FedEM"}, clients=datasets([20]))
    assert run.rounds.pseudo_gradient_norm.tolist() == pytest.approx([1e-3] * 6, rel=1e-3)


def test_the_pooled_baseline_is_gradient_descent_on_all_rows(quick):
    model = small_mlp().double()
    everything = TensorDataset(*map(torch.cat, zip(*(c.tensors for c in CLIENTS), strict=True)))
    settings = FULL_BATCHES | {"baseline": "pooled", "rounds": 1, "client.steps": 1}
    settings |= {"server.strategy": "FedAdam"}  # which a baseline ignores
    run = quick(settings, model=lambda: copy.deepcopy(model), clients=CLIENTS)
    torch.testing.assert_close(run.state_dict(), descend(model, model.state_dict(), everything))


def test_alone_each_client_trains_a_model_of_its_own(quick):
    model = small_mlp().double()
    settings = FULL_BATCHES | {"baseline": "alone", "rounds": 2}
    run = quick(settings, model=lambda: copy.deepcopy(model), clients=CLIENTS)
    expected = descend(model, descend(model, model.state_dict(), CLIENTS[1]), CLIENTS[1])
    saved = load_file(run.path / "clients.safetensors")
    torch.testing.assert_close({name: saved[f"1/{name}"] for name in expected}, expected)
