"""Whole runs on models and data that are not images into classes."""

import pytest
import torch
import torch.nn.functional as F
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.utils.data import TensorDataset, default_collate

from fedsim.errors import InputError
from fedsim.vmap import inspection
from tests.support import datasets

WORDS, LENGTH, WIDTH = 12, 5, 8
SIZES = (9, 6, 12, 20)  # the last is the test set
LEVELS = ("sample", "client", "local")


def sentences(size):
    ids = torch.randint(1, WORDS, (size, LENGTH))
    return ids * (torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, (size, 1)))


def classified(size):
    ids = sentences(size)
    return TensorDataset(ids, torch.arange(size) % 3)


def masked(size):
    return [({"ids": ids, "mask": ids > 0}, y) for ids, y in classified(size)]


def next_words(size):
    ids = sentences(size)
    y = ids.roll(-1, dims=1)
    y[:, -1] = y[0] = 0  # so one example has nothing to predict
    return TensorDataset(ids, y.masked_fill(y == 0, -100))


def numbers(size):
    x = torch.randn(size, 6, dtype=torch.float64)
    return TensorDataset(x, x[:, 0] - x[:, 1])


def vectors(size):
    return datasets([size], dtype=torch.float64, seed=size)[0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH, padding_idx=0)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.out = nn.Linear(WIDTH, 3)

    def forward(self, ids):
        return self.out(self.lstm(self.embed(ids))[0][:, -1])


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0, batch_first=True)
        self.out = nn.Linear(WIDTH, 3)

    def forward(self, x):
        hidden = self.layer(self.embed(x["ids"]), src_key_padding_mask=~x["mask"])
        return self.out(hidden[:, 0])


def tied():
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WORDS))
    model[2].weight = model[0].weight
    return model


def normalised():
    return nn.Sequential(nn.Linear(6, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 3))


def on_a_backbone():
    backbone = nn.Linear(6, 100).requires_grad_(False)
    return nn.Sequential(backbone, nn.Tanh(), nn.Linear(100, 3))


def by_token(scores, y):
    losses = F.cross_entropy(scores.transpose(1, 2), y, reduction="none")
    return (losses.sum(1) / (y >= 0).sum(1).clamp(min=1)).mean()


CASES = {
    "lstm": (Recurrent, classified, F.cross_entropy),
    "attention on a dict": (Attending, masked, F.cross_entropy),
    "tied, by token": (tied, next_words, by_token),
    "regression": (lambda: nn.Linear(6, 1), numbers, lambda p, y: F.mse_loss(p[:, 0], y)),
    "frozen backbone": (on_a_backbone, vectors, F.cross_entropy),
}


@pytest.fixture
def train(quick):
    def run(make, rows, settings, **objects):
        """The run, the model that it started from, and the clients."""

        def seeded():
            torch.manual_seed(1)
            return make().double()

        torch.manual_seed(0)
        *clients, test = map(rows, SIZES)
        given = {"model": seeded, "clients": clients, "test": test, "out": settings["engine"]}
        return quick({"rounds": 2} | settings, **given, **objects), seeded(), clients

    return run


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("case", CASES)
def test_full_batches_equal_gradient_descent_on_all_rows(train, case, engine):
    make, rows, loss = CASES[case]
    settings = {"engine": engine, "client.batch_size": 12, "client.optimizer.lr": 0.3}
    run, model, clients = train(make, rows, settings)

    x, y = default_collate([row for client in clients for row in client])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(2):
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(run.model(lambda: make().double()).state_dict(), model.state_dict())
    assert run.summary["engine"] == engine


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("case", CASES)
def test_sample_level_clipping_equals_clipping_one_example_at_a_time(train, case, engine):
    make, rows, loss = CASES[case]
    privacy = {"level": "sample", "noise_multiplier": 0.0, "clip": 0.1}
    settings = {"engine": engine, "rounds": 1, "client.batch_size": 12, "client.optimizer.lr": 1.0}
    run, model, clients = train(make, rows, settings | {"privacy": privacy})

    parameters, steps = [p for p in model.parameters() if p.requires_grad], []
    for row in (row for client in clients for row in client):
        x, y = default_collate([row])
        gradient = nn.utils.parameters_to_vector(torch.autograd.grad(loss(model(x), y), parameters))
        steps.append(gradient * (0.1 / gradient.norm()).clamp(max=1))
    end = nn.utils.parameters_to_vector(parameters) - torch.stack(steps).mean(dim=0)
    nn.utils.vector_to_parameters(end, parameters)
    torch.testing.assert_close(run.state_dict(), dict(model.state_dict()))


@pytest.mark.parametrize(
    ("case", "level"),
    [*((case, "sample") for case in CASES), *zip(CASES, ["client", "local"] * 3, strict=False)],
)
def test_both_engines_agree_under_noise_which_spares_what_is_frozen(train, case, level):
    privacy = {"privacy": {"level": level, "noise_multiplier": 3.0}}
    loop, start, _ = train(*CASES[case][:2], privacy | {"engine": "loop"})
    batched, *_ = train(*CASES[case][:2], privacy | {"engine": "batched"})
    torch.testing.assert_close(batched.state_dict(), loop.state_dict())
    assert batched.summary["epsilon"] == loop.summary["epsilon"] > 0
    for name, parameter in start.named_parameters():
        assert batched.state_dict()[name].equal(parameter) != parameter.requires_grad


def test_batch_normalisation_is_averaged_alike_and_refused_under_privacy(train):
    loop, batched = (train(normalised, vectors, {"engine": e})[0] for e in ("loop", "batched"))
    torch.testing.assert_close(batched.state_dict(), state := loop.state_dict())
    assert state["1.num_batches_tracked"].dtype == torch.int64
    assert state["1.running_mean"].any()
    for level in LEVELS:
        privacy = {"level": level, "noise_multiplier": 1.0}
        with pytest.raises(InputError, match=r"nn\.GroupNorm"):
            train(normalised, vectors, {"engine": "auto", "privacy": privacy})


@pytest.fixture
def large_backbone(monkeypatch):
    monkeypatch.setattr(inspection, "_LARGEST_COPIED", 1000)


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("level", [None, "sample", "client"])
def test_a_large_backbone_is_never_copied_or_sent(quick, large_backbone, engine, level):
    places, sizes = set(), []

    class Watched(nn.Linear):
        def forward(self, x):
            places.add(self.weight.data_ptr())
            return super().forward(x)

    def make():
        return nn.Sequential(Watched(6, 100).requires_grad_(False), nn.Linear(100, 3))

    def strategy():
        class Measuring(FedAvg):
            def aggregate_train(self, round, replies):
                sizes.extend(a.shape for r in replies for a in r.content["arrays"].values())
                return super().aggregate_train(round, replies)

        return Measuring()

    privacy = level and {"level": level, "noise_multiplier": 3.0}
    quick({"rounds": 1, "engine": engine, "privacy": privacy}, model=make, strategy=strategy)
    assert len(places) == 1
    assert set(map(tuple, sizes)) == {(303,)}


def test_a_write_to_a_shared_backbone_is_refused(quick, large_backbone):
    class Remembering(nn.Linear):
        def forward(self, x):
            self.weight.data[0] = x[0]
            return super().forward(x)

    with pytest.raises(InputError, match=r"writes to the frozen parameter '0\.weight'"):
        quick(
            model=lambda: nn.Sequential(Remembering(6, 99).requires_grad_(False), nn.Linear(99, 3))
        )


def test_a_model_that_does_not_fit_is_told_what_would(quick):
    for model, rows, message in [
        (None, masked, r"'mlp' takes one tensor.*\['ids', 'mask'\]"),
        (Recurrent, masked, r"a dict with 'ids' \(5,\) of torch\.int64, 'mask'"),
        (Recurrent, next_words, rf"gave \(3, 3\), not \(3, 5, {WORDS}\)"),
        (lambda: nn.Linear(6, 2).double(), numbers, r"gave \(3, 2\), not \(3, 1\)"),
    ]:
        with pytest.raises(InputError, match=message):
            quick(model=model, clients=[rows(40)])


def test_a_personal_model_with_tied_weights_is_saved_whole(train):
    run, _, _ = train(tied, next_words, {"engine": "loop", "baseline": "alone"})
    own, shared = run.state_dict(client=1), run.state_dict()
    assert own["0.weight"].equal(own["2.weight"]) and not own["0.weight"].equal(shared["0.weight"])
