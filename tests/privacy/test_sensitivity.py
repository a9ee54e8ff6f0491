"""Neighbouring inputs, followed from files to the clipped sum: how far does it really move?

A round is one step at a sampling rate of 1, with no noise. Only public names are used.
"""

import itertools
import json
import zlib
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedsim
from tests.privacy.sources import ODD_CELLS, SOURCES, TABLES, lazy, random_row, tensors

pytestmark = pytest.mark.usefixtures("no_report")

CLIP = 0.01  # which every gradient and update passes
LEVELS, ENGINES = ("sample", "client", "local"), ("loop", "batched")
TRAINS, HELD_OUT = "yan", "val"  # persons, at the default seed


@pytest.fixture
def clipped_sum(tmp_path):
    """In clips. `save(folder)` gives the `[data]` table and any objects."""
    numbers = itertools.count()

    def measure(level, engine, save, settings=None):
        (folder := tmp_path / str(next(numbers))).mkdir()
        (data, objects), gradients = save(folder), []
        experiment = fedsim.Experiment(
            rounds=1,
            device="cpu",
            engine=engine,
            data={"validation_fraction": 0.2} | data,
            model="linear",
            client={"batch_size": 1000, "optimizer": {"lr": 1.0}},
            privacy={"level": level, "noise_multiplier": 0, "clip": CLIP},
        ).updated(settings or {})
        run = fedsim.simulate(
            experiment,
            **objects,
            out=folder.with_suffix(".run"),
            on_round=lambda round: gradients.append(round.learner.get_grad_tensor()),
            verbose=False,
        )
        assert level != "sample" or not run.rounds["failed"].any(), "a row has shown itself"
        divisor = run.summary["train_examples" if level == "sample" else "clients"]
        divisor = run.summary["privacy"].get("persons", divisor)
        return gradients[0].double() * divisor / experiment.privacy.clip

    return measure


def neighbours(level, clients, random):
    """Each with its name, and the most clips by which it may move the sum."""
    first, *_ = clients
    rows, place = clients[first], random.integers(4)
    others = {name: own for name, own in clients.items() if name != first}
    fewer, one = rows[:place] + rows[place + 1 :], 1 if level == "sample" else 2
    yield "a row less", clients | {first: fewer}, one
    yield "a row more", clients | {first: [random_row(random), *rows]}, one
    yield "a row edited", clients | {first: [random_row(random), *fewer]}, 2
    yield "a client renamed", others | {"z": rows}, 0
    if level != "sample":
        yield "a client replaced", clients | {first: [random_row(random) for _ in range(9)]}, 2
    if level == "client":
        yield "a client less", others, 1
        yield "a client more", {"0": [random_row(random) for _ in range(9)]} | clients, 1


def federation(*keys):
    random = np.random.default_rng(zlib.crc32(repr(keys).encode()))
    sizes = {name: random.integers(8, 20) for name in "abcdefgh"}
    return {name: [random_row(random) for _ in range(n)] for name, n in sizes.items()}, random


@pytest.mark.parametrize(
    ("source", "level", "engine"),
    [  # the engines take turns, so that each meets every source and every level
        (source, level, ENGINES[(row + column) % 2])
        for row, source in enumerate(SOURCES)
        for column, level in enumerate(LEVELS)
    ],
)
def test_one_row_or_client_moves_the_sum_by_no_more_than_its_own_part(
    source, level, engine, clipped_sum
):
    clients, random = federation(source.__name__, level, engine)
    base, moves = clipped_sum(level, engine, lambda folder: source(folder, clients)), []
    for name, other, most in neighbours(level, clients, random):
        found = clipped_sum(level, engine, lambda folder, other=other: source(folder, other))
        moves.append(float((found - base).norm()))
        assert moves[-1] <= most + 0.01, name
    assert max(moves) > 0.05, "so the measure can see a row"


def with_persons(source, folder, clients):
    data, objects = source(folder, clients)
    for dataset, rows in zip(objects.get("clients", ()), clients.values(), strict=False):
        dataset.patient = [row.odd["patient"] for row in rows]
    return data | {"person_column": "patient"}, objects


@pytest.mark.parametrize("source", [*TABLES, tensors, lazy])
def test_one_person_moves_the_sum_by_one_clip_at_each_client(source, clipped_sum):
    random = np.random.default_rng(0)

    def person(name, rows):  # whose rows all pull one way
        return [random_row(random, {"patient": name})._replace(y=1) for _ in range(rows)]

    def measure(clients):
        return clipped_sum("sample", "loop", partial(with_persons, source, clients=clients))

    clients = {
        site: [row for n in range(12) for row in person(f"{site}{n}", 1 + n % 4)] for site in "ab"
    }
    clients["b"].append(random_row(random, {"patient": "b0"})._replace(y=0))
    (a, b), base = clients.values(), measure(clients)
    for rows in 1, 12:  # one that trains: the hold-out goes by the name
        new = person(TRAINS, rows)
        found = measure({"a": [*new[:5], *a[:9], *new[5:], *a[9:]], "b": b})
        assert (found - base).norm() == pytest.approx(1, abs=0.01)
    assert 1.01 < (measure({"a": new + a, "b": new + b}) - base).norm() <= 2.01
    assert (measure({"a": person(HELD_OUT, 12) + a, "b": b}) - base).norm() < 0.01


@pytest.mark.parametrize("odd", ODD_CELLS, ids=str)
@pytest.mark.parametrize("source", TABLES)
def test_an_odd_cell_changes_no_other_row(source, odd, clipped_sum):
    clients, random = federation(source.__name__, odd)
    clients = {name: clients[name] for name in "abc"}
    other = clients | {"a": [random_row(random, odd), *clients["a"]]}
    settings = {"data.test_fraction": 0, "data.validation_fraction": 0}
    base, found = (
        clipped_sum("sample", "batched", lambda folder, c=c: source(folder, c), settings)
        for c in (clients, other)
    )
    assert (found - base).norm() == pytest.approx(1, abs=0.01)


def moved(clipped_sum, level, engine, before, after, settings=None, **objects):
    """Between two lists of clients' tensors, of which nothing is held out."""
    data = {"test_fraction": 0, "validation_fraction": 0}

    def measure(tensors):
        clients = [TensorDataset(*pair) for pair in zip(*tensors, strict=True)]
        return clipped_sum(
            level, engine, lambda _: (data, objects | {"clients": clients}), settings
        )

    return float((measure(before) - measure(after)).norm())


class Jittered(nn.Linear):
    def forward(self, x):
        return super().forward(x + 1e-7 * torch.randn_like(x))


LOSSES = {
    "vmap runs it": lambda p, y: (p - y) ** 2 / (y.var() + 1e-6),
    "it branches": lambda p, y: (p - y) ** 2 * (1 if y.max() < 100 else -1),
}


@pytest.mark.parametrize("engine", ["loop", "auto"])
@pytest.mark.parametrize("model", [nn.Linear, Jittered])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_that_looks_at_its_batch_sees_one_client(loss, model, engine, clipped_sum):
    x = torch.randn(24, 8, 6)
    y, other = x.sum(dim=2), x.sum(dim=2)
    other[20, 3] = 1e5
    objects = {"model": lambda: model(6, 1), "loss": LOSSES[loss]}
    assert 0.05 < moved(clipped_sum, "client", engine, (x, y), (x, other), **objects) <= 2.01


def rarely_weighted(p, y):
    """Positives weigh as much as their batch's negatives. A trial on a few rows sees none."""
    weights = torch.where(y == 1, (y == 0).sum() / (y == 1).sum().clamp(min=1), 1.0)
    return nn.functional.cross_entropy(p, y, reduction="none") * weights


@pytest.mark.parametrize(("level", "microbatch_size"), [("client", 1), ("sample", 4)])
def test_nor_does_it_see_the_padding_that_others_cause(level, microbatch_size, clipped_sum):
    sizes = [*range(12, 20)] * 3
    clients = [TensorDataset(torch.randn(n, 6), (torch.arange(n) == 11).long()) for n in sizes]
    data = {"test_fraction": 0, "validation_fraction": 0}
    objects = {"clients": clients, "loss": rarely_weighted}
    settings = {"privacy.microbatch_size": microbatch_size, "privacy.clip": 1.0}
    found = clipped_sum(level, "batched", lambda _: (data, objects), settings)
    with pytest.MonkeyPatch.context() as patch:  # each slot on its own
        patch.setattr("fedsim.learning.private.trace", None)
        alone = clipped_sum(level, "loop", lambda _: (data, objects), settings)
    torch.testing.assert_close(found, alone, atol=1e-3, rtol=1e-3)


def test_one_fraction_among_integers_holds_out_no_other_row(clipped_sum):
    class Casting(nn.Linear):
        def forward(self, x):
            return super().forward(x.float())

    def save(folder, more):
        user = {"x": x + more, "y": [n % 2 for n in range(len(x + more))]}
        (folder / "all.json").write_text(json.dumps({"user_data": {"a": user}}))
        return {"source": str(folder / "all.json")}, {"model": lambda: Casting(3, 2)}

    x = torch.randint(9, (200, 3)).tolist()
    base, found = (
        clipped_sum("sample", "loop", partial(save, more=more)) for more in ([], [[1, 2, 0.5]])
    )
    assert (found - base).norm() <= 1.01


def convolutional():
    layers = nn.Conv2d(1, 3, 2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 64), nn.Tanh()
    return nn.Sequential(nn.Unflatten(1, (1, 5, 5)), *layers, nn.Linear(64, 64), nn.Linear(64, 2))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("size", [1e-30, 1e19, 3e38])
def test_a_row_of_any_size_is_clipped_and_spoils_no_other(size, level, engine, clipped_sum):
    x, y = torch.rand(6, 8, 25), torch.arange(48).view(6, 8) % 2
    other = x.clone()
    other[3, 5] *= size
    assert moved(clipped_sum, level, engine, (x, y), (other, y), model=convolutional) <= 2.01


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("row", [9, 17])
def test_a_row_that_raises_counts_as_zero(row, engine, clipped_sum):
    def model():
        return nn.Sequential(nn.Embedding(50, 4), nn.Flatten(), nn.Linear(20, 2))

    x, y = torch.randint(50, (2, 400, 5)), torch.arange(800).view(2, 400) % 2
    other = x.clone()
    other[0, row, 2] = 50
    found = moved(clipped_sum, "sample", engine, (x, y), (other, y), model=model)
    assert found == pytest.approx(1, abs=0.01)
