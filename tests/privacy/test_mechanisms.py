"""Each mechanism, measured through the real training path in each engine."""

from itertools import combinations

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from scipy import stats
from torch import nn
from torch.utils.data import TensorDataset

import fedsim
from fedsim.preparation.setup import Objects, prepare
from fedsim.rounds.messages import standalone_flower
from fedsim.rounds.records import Outcome
from tests.clients.zoo import IMAGE, Reused, Tutorial
from tests.support import CLASSES, GPU, datasets, small_mlp

LEVELS = ["sample", "client", "local"]
engines = pytest.mark.parametrize("engine", ["loop", "batched"])


class Silent(nn.Module):
    """Its gradient is zero, so whatever moves it is noise."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(20_000, dtype=torch.float64))

    def forward(self, x):
        return x[:, :CLASSES] + 0 * self.weight.sum()


class Counter(nn.Module):
    """With a one-hot input, each row pulls its own weight with a steady force of 2/3."""

    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size, dtype=torch.float64))

    def forward(self, x):
        pull = x @ (self.weight - self.weight.detach())
        return torch.stack([0 * pull, 0 * pull, pull], dim=1)


def one_hot_clients(clients, rows):
    pieces = torch.eye(clients * rows, dtype=torch.float64).split(rows)
    return [TensorDataset(x, torch.full((rows,), 2)) for x in pieces]


class Spy(FedAvg):
    """A user's own strategy, which keeps what it is shown."""

    def aggregate_train(self, server_round, replies):
        self.updates = [
            torch.from_numpy(reply.content["arrays"]["parameters"].numpy()) - self.start
            for reply in replies
        ]
        self.metrics = [dict(reply.content["metrics"]) for reply in replies]
        return super().aggregate_train(server_round, replies)

    def configure_train(self, server_round, arrays, config, grid):
        self.start = torch.from_numpy(arrays["parameters"].numpy())
        return super().configure_train(server_round, arrays, config, grid)


def set_up(privacy, model, clients, engine, settings=None, strategy=None):
    defaults = {"rounds": 3, "device": "cpu", "data.test_fraction": 0, "client.optimizer.lr": 1.0}
    privacy = {"privacy": {"noise_multiplier": 0.0} | privacy, "engine": engine}
    defaults |= {"data.num_classes": CLASSES} if privacy["privacy"].get("secure") else {}
    experiment = fedsim.Experiment().updated(defaults | privacy | (settings or {}))
    return prepare(experiment, Objects(model, clients, None, strategy))


def steps_of(setup, rounds=1):
    """How far the model moves in each round."""
    for number in range(1, rounds + 1):
        before = setup.server.state.parameters
        with standalone_flower():
            setup.server.run_round(number)
        yield setup.server.state.parameters - before


def assert_independent_noise(vectors, deviations):
    for vector, deviation in zip(vectors, deviations, strict=True):
        assert vector.std() == pytest.approx(deviation, rel=0.025)
        assert abs(vector.mean()) < 0.04 * deviation  # secure noise has no seed, so over 5 sigma
    assert all(abs(np.corrcoef(a, b)[0, 1]) < 0.04 for a, b in combinations(vectors, 2))


@engines
@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("microbatch_size", [1, 3])
def test_sample_level_noise(engine, microbatch_size, secure):
    privacy = {"level": "sample", "noise_multiplier": 1.5, "clip": 0.4, "secure": secure}
    settings = {"client.batch_size": 8, "privacy.microbatch_size": microbatch_size}
    setup = set_up(privacy, Silent, datasets([32, 32, 18, 5]), engine, settings, Spy)
    seen = [update for _ in steps_of(setup, 2) for update in setup.server.strategy.flower.updates]
    # Steps that shared their noise would add up as their count, not as its root.
    steps = np.array([4, 4, 2, 1])
    scale = 1 / np.array([8, 8, 8, 5]) if microbatch_size == 1 else 2 / np.array([3, 3, 3, 2])
    assert_independent_noise(seen, [*1.5 * 0.4 * scale * np.sqrt(steps)] * 2)
    assert setup.privacy.ledger.steps.tolist() == (2 * steps).tolist()
    assert setup.privacy.rates.tolist() == [0.25, 0.25, 8 / 18, 1]
    assert setup.server.strategy.flower.metrics == [{"num-examples": n} for n in (32, 32, 18, 5)]


@engines
@pytest.mark.parametrize("secure", [False, True])
def test_client_level_noise_even_when_the_cohort_is_empty(engine, secure):
    privacy = {"level": "client", "noise_multiplier": 1.5, "clip": 0.4, "secure": secure}
    settings = {"server.clients_per_round": 2, "rounds": 6}
    setup = set_up(privacy, Silent, datasets([4, 9] + [0] * 8), engine, settings, Spy)
    seen, sizes = [], []
    for step in steps_of(setup, 6):
        seen.append(step)
        sizes.append(len(setup.privacy.attendance.losses))
        assert setup.server.strategy.flower.metrics == [{"num-examples": 2}]
        torch.testing.assert_close(setup.server.learner.get_grad_tensor(), -step)
    assert_independent_noise(seen, [1.5 * 0.4 / 2] * 6)
    assert secure or min(sizes) == 0 < max(sizes)
    assert (setup.privacy.ledger.steps.tolist(), setup.privacy.rates.tolist()) == ([6], [0.2])


@engines
@pytest.mark.parametrize("secure", [False, True])
def test_local_noise_from_every_client_the_empty_and_the_broken_too(engine, secure):
    privacy = {"level": "local", "noise_multiplier": 1.5, "clip": 0.4, "secure": secure}
    setup = set_up(privacy, Silent, datasets([4, 0, 9, 3]), engine, strategy=Spy)
    train = setup.federation.train
    train.examples.x[train.rows_of(2)], train.examples.y[train.rows_of(3)] = torch.nan, 99
    seen = [update for _ in steps_of(setup, 2) for update in setup.server.strategy.flower.updates]
    assert_independent_noise(seen, [1.5 * 2 * 0.4] * 8)
    assert setup.server.strategy.flower.metrics == [{"num-examples": 1}] * 4


@engines
def test_batches_are_poisson_at_the_accounted_rate_and_the_divisor_is_fixed(engine):
    settings = {"client.batch_size": 7, "client.steps": 1, "rounds": 60}
    privacy = {"level": "sample", "clip": 0.5}
    setup = set_up(privacy, lambda: Counter(200), one_hot_clients(5, 40), engine, settings)
    drawn = torch.stack([*steps_of(setup, 60)]) * 5 * 7 / 0.5
    torch.testing.assert_close(drawn, (drawn > 0.5).double())  # each row is in or out
    assert_binomial(drawn.round().view(300, 40).sum(1), 40, setup.privacy.rates[0])


@engines
def test_cohorts_are_poisson_at_the_accounted_rate_and_the_divisor_is_fixed(engine):
    settings = {"server.clients_per_round": 4, "rounds": 200}
    privacy = {"level": "client", "clip": 0.5}
    setup = set_up(privacy, lambda: Counter(20), one_hot_clients(20, 1), engine, settings)
    drawn = torch.stack([*steps_of(setup, 200)]) * 4 / 0.5
    torch.testing.assert_close(drawn, (drawn > 0.5).double())
    assert_binomial(drawn.round().sum(1), 20, setup.privacy.rates[0])


def assert_binomial(sizes, count, rate):
    assert stats.binomtest(int(sizes.sum()), len(sizes) * count, rate).pvalue > 1e-3
    assert sizes.var() == pytest.approx(count * rate * (1 - rate), rel=0.3)


def wide():
    return nn.Sequential(nn.Linear(6, 64), nn.Linear(64, 64), nn.Linear(64, CLASSES)).double()


@engines
@pytest.mark.parametrize("extreme", [1e3, 1e200, torch.nan])
@pytest.mark.parametrize(
    ("privacy", "sensitivity", "divisor"),
    [
        ({"level": "sample"}, 1, 6 * 3),
        ({"level": "sample", "microbatch_size": 2}, 2, 3 * 3),
        ({"level": "client"}, 1, 3),
        ({"level": "local"}, 2, 3),
    ],
)
def test_one_extreme_unit_moves_the_sum_by_no_more_than_the_sensitivity(
    engine, extreme, privacy, sensitivity, divisor
):
    def clipped_sum(value):
        """One example's or one client's inputs are `value`. With None, it adds nothing."""
        settings = {"privacy.clip": 0.01, "client.batch_size": 6}
        setup = set_up(privacy, wide, datasets([6, 6, 6]), engine, settings)
        train = setup.federation.train
        rows = train.rows_of(1)[: 1 if privacy["level"] == "sample" else None]
        weights = torch.ones(len(train.examples.x), dtype=torch.float64)
        if value is None and privacy["level"] != "local":
            weights[rows] = 0
        elif value is not None:
            train.examples.x[rows] = value
        object.__setattr__(train, "weights", weights)
        return next(steps_of(setup)) * divisor

    # Both signs, since one of them may happen to be classified rightly, with no gradient.
    without = clipped_sum(None)
    moved = (
        torch.stack([clipped_sum(s * extreme) - without for s in (1, -1)]).norm(dim=1).max() / 0.01
    )
    assert moved <= sensitivity * (1 + 1e-9)
    assert moved >= 0.5 or extreme != 1e3


@pytest.mark.parametrize("factory", [Reused, Tutorial])
@pytest.mark.parametrize(
    "privacy",
    [
        {"level": "sample", "clip": 1.5},
        {"level": "sample", "microbatch_size": 2},
        {"level": "client", "clip": 0.2},
        {"level": "client", "clip": "adaptive", "count_noise": 2.0},
        {"level": "local", "clip": 0.2},
    ],
)
def test_the_engines_agree_on_the_model_and_the_diagnostics(privacy, factory):
    shape = IMAGE if factory is Tutorial else (6,)
    sizes = [9, 2, 14, 0, 8, 9]
    clients = [TensorDataset(torch.randn(n, *shape), torch.arange(n) % CLASSES) for n in sizes]
    settings = {
        "client": {
            "batch_size": 3,
            "optimizer": {"lr": 0.02, "momentum": 0.5, "weight_decay": 0.1},
        },
        "server": {"strategy": {"name": "FedProx", "proximal_mu": 0.3}, "clients_per_round": 5},
        "privacy.noise_multiplier": 0.3,
    }

    def result(engine):
        setup = set_up(privacy, lambda: factory().double(), clients, engine, settings)
        steps, statistics = [*steps_of(setup, 2)], setup.privacy.statistics
        assert not setup.privacy.attendance.failures
        return (
            steps,
            statistics.clipped_share,
            statistics.signal_to_noise,
            setup.privacy.observed(Outcome()).train_loss,
        )

    torch.testing.assert_close(result("batched"), result("loop"), atol=1e-10, rtol=0)


@pytest.mark.parametrize("level", ["sample", "local"])
def test_a_merged_reply_equals_one_for_each_client(level):
    privacy, clients = {"level": level, "noise_multiplier": 0.5}, datasets([9, 0, 20])
    merged, separate = (
        [*steps_of(set_up(privacy, wide, clients, "batched", strategy=strategy))]
        for strategy in (None, Spy)
    )
    torch.testing.assert_close(merged, separate, atol=1e-12, rtol=0)


def test_noise_goes_on_before_the_server_optimiser():
    privacy = {"level": "client", "noise_multiplier": 2.0}
    setup = set_up(privacy, Silent, datasets([3] * 4), "loop", {"server.strategy": "FedAdagrad"})
    (step,) = steps_of(setup)
    mean = -setup.server.learner.get_grad_tensor()
    assert_independent_noise([mean], [2.0 / 4])
    torch.testing.assert_close(step, 0.1 * mean / (mean.abs() + 1e-3))


@engines
def test_an_adaptive_clip_follows_its_rule_to_the_median(engine):
    clients = one_hot_clients(5, 1)
    for data, size in zip(clients, [0.03, 0.3, 0.6, 0.9, 30], strict=True):
        data.tensors[0].mul_(size)
    privacy = {"level": "client", "clip": "adaptive"}
    setup = set_up(privacy, lambda: Counter(5), clients, engine, {"rounds": 70})
    clips = [setup.privacy.clip for _ in steps_of(setup, 70)]
    assert clips[0] == pytest.approx(0.1 * np.exp(-0.2 * (1 / 5 - 0.5)))
    assert clips[-1] == pytest.approx(0.6 * 2 / 3, rel=0.03)


def test_an_adaptive_clip_noises_both_the_sum_and_the_centred_count():
    privacy = {"level": "client", "clip": "adaptive", "noise_multiplier": 1.0, "count_noise": 0.8}
    setup = set_up(privacy, Silent, datasets([1] * 4), "batched", {"rounds": 150})
    clips, steps = [0.1], []
    for step in steps_of(setup, 150):
        steps.append(step / clips[-1])
        clips.append(setup.privacy.clip)
    assert_independent_noise(steps[:4], [(1 - 1.6**-2) ** -0.5 / 4] * 4)
    counts = np.diff(np.log(clips)) / -0.2 * 4  # all four are unclipped, and count 1/2 each
    assert stats.kstest(counts, stats.norm(2, 0.8).cdf).pvalue > 1e-3


def test_a_strategy_cannot_have_the_same_noise_drawn_twice():
    class Stuck(Spy):
        def configure_train(self, server_round, arrays, config, grid):
            return super().configure_train(1, arrays, config, grid)

    privacy = {"level": "client", "noise_multiplier": 1.0}
    setup = set_up(privacy, Silent, datasets([2, 2]), "loop", strategy=Stuck)
    assert_independent_noise([*steps_of(setup, 2)], [0.5, 0.5])


@pytest.mark.gpu
@engines
@pytest.mark.parametrize("level", ["sample", "client", "local"])
def test_clipping_on_cuda_equals_the_cpus(engine, level):
    cpu, cuda = (
        [*steps_of(set_up({"level": level}, small_mlp, datasets([40] * 3), engine, {"device": d}))]
        for d in ("cpu", GPU)
    )
    torch.testing.assert_close(cuda, cpu, atol=1e-4, rtol=0)


def dropping():
    return nn.Sequential(nn.Dropout(0.5), nn.Linear(6, CLASSES))


@engines
@pytest.mark.parametrize(
    ("privacy", "model", "settings"),
    [
        *(({"level": level, "noise_multiplier": 1.0}, Silent, {}) for level in LEVELS),
        *(({"level": level}, dropping, {}) for level in LEVELS),
        ({"level": "sample"}, small_mlp, {"client.batch_size": 2}),
        ({"level": "client"}, small_mlp, {"server.clients_per_round": 20}),
    ],
    ids=[*(f"noise-{n}" for n in LEVELS), *(f"dropout-{n}" for n in LEVELS), "batches", "cohorts"],
)
def test_no_seed_reproduces_a_secure_draw(engine, privacy, model, settings):
    clients = datasets([4] * (40 if settings else 3))

    def repeats(secure):
        terms = privacy | {"secure": secure}
        first, second = (
            next(steps_of(set_up(terms, model, clients, engine, settings))) for _ in "ab"
        )
        return torch.allclose(first, second, atol=1e-5)

    assert repeats(secure=False)
    assert not repeats(secure=True)


@engines
def test_an_example_that_raises_counts_as_zero_and_its_client_still_replies(engine, caplog):
    def updates(spoil):
        setup = set_up({"level": "sample"}, wide, datasets([6, 6]), engine, strategy=Spy)
        spoil(setup.federation.train, setup.federation.train.rows_of(0)[2])
        next(steps_of(setup))
        return setup.server.strategy.flower.updates

    raising = updates(lambda train, row: train.examples.y[row].fill_(99))
    torch.testing.assert_close(
        raising, updates(lambda train, row: train.examples.x[row].fill_(torch.nan))
    )
    assert "client 0: 1 microbatches raised" in caplog.text


def test_a_client_that_falls_back_to_the_loop_keeps_its_secure_batches(monkeypatch):
    drawn = []

    def fail(task, plans, data):
        drawn.extend(row for plan in plans for batch in plan.batches for row in batch)
        raise RuntimeError("this batch is at fault")

    privacy, settings = {"level": "sample", "secure": True}, {"client.batch_size": 10}
    setup = set_up(privacy, lambda: Counter(60), one_hot_clients(1, 60), "batched", settings)
    monkeypatch.setattr("fedsim.clients.batched.private._steps", fail)
    moved = next(steps_of(setup)).nonzero().flatten().tolist()
    x, _ = setup.federation.train.read(np.unique(drawn))
    assert moved == sorted(x.argmax(dim=1).tolist())
    assert 0 < len(moved) < 60
