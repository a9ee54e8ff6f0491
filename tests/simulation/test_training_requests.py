"""What a user's method can ask of a `Training`, and what sample-level privacy lets it ask."""

import pytest
import torch
from opacus.accountants import PRVAccountant
from torch import nn

import fedsim
from fedsim.extend import ExtraLoss, Method, Training
from tests.simulation.test_methods import CLIENTS, FULL_BATCHES, each_engine, losses, mean
from tests.simulation.test_regularised_methods import (
    SAMPLE,
    UNEQUAL,
    assert_exact,
    double_mlp,
    minimise,
)
from tests.support import datasets


def asking(**options):
    class Asking(Method):
        def fit(self, client):
            return (yield Training(client.received, **options))

    return Asking()


@each_engine
@pytest.mark.parametrize("privacy", [None, SAMPLE])
def test_a_second_training_draws_other_batches_and_noise(engine, privacy, quick):
    ends = []

    class Twice(Method):
        def fit(self, client):
            for _ in range(2):
                ends.append((yield Training(client.received))["2.bias"])
            return client.received

        def total_steps(self, steps, epoch):
            return 2 * steps

    settings = {"engine": engine, "privacy": privacy, "rounds": 1}
    whole = {"client.batch_size": 99} if privacy else {}  # so that only the noise can differ
    quick(settings | whole, method=Twice(), clients=datasets([20]))
    assert not torch.allclose(*ends, atol=1e-5)


@each_engine
def test_steps_on_the_same_batch_read_the_same_rows(engine, quick):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.uses = nn.Parameter(torch.zeros(12))

        def forward(self, x):
            return (x * self.uses).sum(dim=1, keepdim=True)

    rows = torch.utils.data.TensorDataset(torch.eye(12), torch.rand(12, 1))
    settings = {"engine": engine, "rounds": 1, "data.test_fraction": 0, "client.optimizer.lr": 4}
    method = asking(steps=5, same_batch=True)
    run = quick(settings, method=method, model=Counter, clients=[rows], loss=lambda p, y: -p[:, 0])
    assert sorted(run.state_dict()["uses"].tolist()) == [0] * 8 + [5] * 4


@each_engine
@pytest.mark.parametrize("branches", [False, True])
def test_an_extra_loss_sees_one_clients_rows_and_no_padding(engine, branches, quick):
    def spread(batch):
        assert not branches or batch.y.max() < 9  # which vmap cannot do
        return (batch.features.mean(dim=0) - batch.constants["goal"]).square().sum()

    class Spread(Method):
        def fit(self, client):
            constants = {"goal": torch.full((16,), client.id / 4)}
            return Training(client.received, extra_loss=ExtraLoss(spread, constants=constants))

    model = double_mlp()

    def risk(w, id):
        features = torch.tanh(CLIENTS[id].tensors[0] @ w["0.weight"].T + w["0.bias"])
        return losses(model, w, CLIENTS[id]).mean() + (features.mean(dim=0) - id / 4).square().sum()

    expected = mean([minimise(lambda w, id=id: risk(w, id), model.state_dict()) for id in range(3)])
    settings = FULL_BATCHES | {"rounds": 1, "engine": engine}
    assert_exact(
        quick(settings, method=Spread(), model=lambda: model, clients=CLIENTS).state_dict(),
        expected,
    )


@each_engine
def test_a_returned_training_sends_what_a_yielded_one_would(engine, quick):
    options = {"frozen": ["0.bias"], "pull": 0.3, "scale": 0.5, "steps": 4}

    class Returning(Method):
        def fit(self, client):
            return Training(client.received, **options)

    one, other = (
        quick(
            {"engine": engine},
            method=each,
            model=double_mlp,
            clients=UNEQUAL,
            out=type(each).__name__,
        )
        for each in (Returning(), asking(**options))
    )
    assert_exact(one.state_dict(), other.state_dict())
    assert list(one.rounds.train_loss) == pytest.approx(list(other.rounds.train_loss))
    assert one.statistics["model/0/b/data/mean"].nunique() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": ["fc"]}, "'fc' matches no weight"),
        ({"frozen": ["0", "2"]}, "nothing to train"),
        ({"steps": 0}, "steps should be a whole number"),
        ({"epochs": 0.5}, "epochs should be a whole number"),
        ({"sample_weights": [1.0]}, "should be a tensor"),
        ({"steps": 2, "epochs": 1}, "not both"),
        ({"pull": -1}, "pull should be"),
        ({"pull": 1, "centre": {}}, "centre lacks"),
        ({"scale": [1, 2]}, "scale should be"),
        ({"extra_loss": len}, "should be an ExtraLoss"),
        ({"extra_loss": ExtraLoss(lambda batch: batch.features)}, "one for each row"),
    ],
)
def test_a_request_that_makes_no_sense_is_named(options, message, quick):
    with pytest.raises(RuntimeError, match=message):
        quick({"rounds": 1}, method=asking(**options))


@each_engine
def test_every_training_is_charged(engine, quick):
    settings = {"engine": engine, "rounds": 3, "data.test_fraction": 0, "privacy": SAMPLE}
    method = {"name": "Ditto", "epochs": 2}
    run = quick(settings | {"client.method": method}, clients=datasets([40]))
    accountant = PRVAccountant()
    accountant.history = [(0.7, 0.1, 3 * (10 + 20))]
    assert run.summary["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5), rel=0.02)


@each_engine
def test_only_what_trains_is_clipped(engine, quick):
    """One row and no noise: the step has the clip's length, all of it in the last layer."""
    model = double_mlp()
    start = {name: value.clone() for name, value in model.state_dict().items()}
    settings = FULL_BATCHES | {"rounds": 1, "client.steps": 1, "client.optimizer.lr": 1}
    settings |= {"engine": engine, "privacy": SAMPLE | {"noise_multiplier": 0, "clip": 0.01}}
    clients = datasets([1], dtype=torch.float64)
    end = quick(
        settings, method=asking(frozen=["0"]), model=lambda: model, clients=clients
    ).state_dict()
    moved = {name: float((end[name] - start[name]).square().sum()) for name in start}
    assert moved["0.weight"] == moved["0.bias"] == 0
    assert (moved["2.weight"] + moved["2.bias"]) ** 0.5 == pytest.approx(0.01)


class Reading(Method):
    def fit(self, client):
        client.losses(client.received)
        return Training(client.received)


class Weighing(Method):
    def fit(self, client):
        return Training(client.received, sample_weights=torch.ones(client.examples))


class Greedy(Method):
    def fit_cohort(self, cohort):
        return Training((yield Training(cohort.received)), steps=1)


class TuningByProxy(Method):
    def personalize(self, client):
        return Method.fit_cohort(self, client)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Reading(), "reads the losses or features"),
        (Weighing(), "sample_weights"),
        (asking(extra_loss=ExtraLoss(len)), "extra_loss"),
        (asking(same_batch=True), "several steps on one batch"),
        (asking(same_shuffle=True), "several steps on one batch"),
        (asking(epochs=2), "Count them all in total_steps"),
        (Greedy(), "Count them all in total_steps"),
        (TuningByProxy(), "trains in personalize"),
    ],
)
def test_what_the_sample_level_does_not_cover_ends_the_run(method, message, quick, tmp_path):
    with pytest.raises(RuntimeError, match=message):
        quick({"privacy": SAMPLE, "rounds": 2, "server.evaluate_every": 1}, method=method)
    summary = fedsim.load_run(tmp_path / "run").summary
    assert (summary["status"], summary["rounds"]) == ("failed", 0)
    assert summary["epsilon"] > 0


CLIPPED = {"level": "client", "noise_multiplier": 0.0, "clip": 0.01}


@pytest.mark.parametrize("privacy", [None, CLIPPED, CLIPPED | {"level": "local"}])
@pytest.mark.parametrize("whose", ["received", "initial"])
def test_an_edit_in_place_ends_the_run_and_never_reaches_the_model(privacy, whose, quick, tmp_path):
    class Careless(Method):
        def fit(self, client):
            getattr(client, whose)["2.bias"].data.add_(1)
            return Training(client.received)

    model = double_mlp()
    with pytest.raises(RuntimeError, match="in place"):
        quick({"privacy": privacy}, method=Careless(), model=lambda: model, clients=CLIENTS)
    assert_exact(fedsim.load_run(tmp_path / "run").state_dict(), model.state_dict())


@each_engine
@pytest.mark.parametrize("odd", ["start", "correction", "mask", "epochs"])
def test_one_clients_odd_request_moves_the_sum_by_its_own_part_at_most(engine, odd, quick):
    class One(Method):
        def __init__(self, odd):
            self.odd = odd

        def fit(self, client):
            start, odd = client.received, self.odd if client.id == 3 else None
            wide = {name: value.double() for name, value in start.items()}
            correction = {n: 0 * v for n, v in (wide if odd == "correction" else start).items()}
            return Training(
                wide if odd == "start" else start,
                correction=correction,
                sample_weights=client.losses(start) < 1.1 if odd == "mask" else None,
                epochs=1.5 if odd == "epochs" else None,
            )

    settings = {"engine": engine, "rounds": 1, "privacy": CLIPPED}
    one, other = (
        quick(settings, method=One(each), out=str(each)).state_dict() for each in (odd, None)
    )
    assert 5 * sum((one[name] - other[name]).square().sum() for name in one) ** 0.5 < 2.01 * 0.01


@each_engine
def test_two_trainings_can_share_their_batches_and_a_method_can_read_features(engine, quick):
    seen = []

    class Curious(Method):
        def fit(self, client):
            first = yield Training(client.received)
            seen.append((first, (yield Training(client.received, same_shuffle=True))))
            seen.append((first, client.features(first)))
            return first

    quick(
        {"engine": engine, "rounds": 1, "data.test_fraction": 0},
        method=Curious(),
        model=double_mlp,
        clients=CLIENTS[:1],
    )
    (first, second), (_, (features, labels)) = seen
    assert_exact(first, second)
    x, y = CLIENTS[0].tensors
    torch.testing.assert_close(features, torch.tanh(x @ first["0.weight"].T + first["0.bias"]))
    assert labels.equal(y)
