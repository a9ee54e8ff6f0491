"""Optimisers, schedules and sample weights in a run."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import fedsim
from fedsim.experiment.settings import ScheduleSettings
from fedsim.optim import AdamConfig
from tests.support import CLASSES, datasets, small_mlp

SAMPLE_LEVEL = {"privacy": {"level": "sample", "noise_multiplier": 1.0}}
DOUBLE = {"model": lambda: small_mlp().double()}


def watched(quick, settings, **arguments):
    """The parameters and the pseudo-gradient after each round."""
    seen = []

    def watch(round):
        seen.append((round.learner.get_param_tensor(), round.learner.get_grad_tensor()))

    quick(settings, on_round=watch, **DOUBLE | arguments)
    return seen


def test_server_sgd_at_rate_one_is_fedavg(quick):
    ours = quick({"server.optimizer": "sgd"}, out="sgd", **DOUBLE).state_dict()
    torch.testing.assert_close(ours, quick(**DOUBLE).state_dict(), atol=1e-13, rtol=0)


def test_server_adam_with_a_schedule_is_torchs_on_the_pseudo_gradient(quick):
    settings = {
        "server.optimizer": AdamConfig(0.01, max_norm_clip=math.inf),
        "server.schedule": {"name": "exponential", "factor": 0.5},
    }
    seen = watched(quick, settings)
    first = seen[0][0] + 0.01 * seen[0][1] / (seen[0][1].abs() + 1e-8)
    optimizer = torch.optim.Adam([first], lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for parameters, first.grad in seen:
        optimizer.step()
        scheduler.step()
        torch.testing.assert_close(parameters, first, atol=1e-10, rtol=0)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"name": "constant", "warmup": 3}, [0.25, 0.5, 0.75, 1, 1]),
        ({"name": "linear"}, [1, 0.75, 0.5, 0.25, 0]),
        ({"name": "linear", "rounds": 3, "warmup": 1, "final": 0.2}, [0.5, 1, 0.6, 0.2, 0.2]),
        ({"name": "cosine"}, [1, 0.8535534, 0.5, 0.1464466, 0]),
        ({"name": "exponential", "factor": 0.5}, [1, 0.5, 0.25, 0.125, 0.0625]),
        ({"name": "steps", "factor": 0.1, "after": [2, 3]}, [1, 1, 0.1, 0.01, 0.01]),
    ],
)
def test_schedules_by_hand(settings, expected):
    schedule = ScheduleSettings(**settings).ending_at(4)
    assert [schedule.factor_in(round) for round in range(1, 6)] == pytest.approx(expected)


def test_a_clients_schedule_scales_every_group_and_keeps_the_batched_engine(quick):
    def first_gradient(out, lr, **more):
        optimizer = {"lr": lr, "params": [{"params": ["2"], "lr": 3 * lr}]}
        settings = {"rounds": 1, "engine": "batched", "client.optimizer": optimizer, **more}
        return watched(quick, settings, out=out)[0][1]

    warmed = first_gradient("warmed", 0.5, **{"client.schedule": {"warmup": 3}})
    assert warmed.equal(first_gradient("plain", 0.125))


@pytest.mark.parametrize("name", ["adam", "lamb"])
def test_the_engines_agree_under_privacy(quick, name):
    optimizer = {"name": name, "max_norm_clip": 0.5, "params": [{"params": ["0.bias"], "lr": 0.1}]}
    settings = SAMPLE_LEVEL | {"rounds": 2, "client.optimizer": optimizer}
    runs = [quick(settings | {"engine": e}, out=e, **DOUBLE) for e in ("loop", "batched")]
    torch.testing.assert_close(*(run.state_dict() for run in runs), atol=1e-10, rtol=0)


def test_the_word_none_unsets_a_table():
    keys = ["faults", "baseline", "client.method", "client.callbacks", "server.optimizer"]
    assert fedsim.Experiment().updated(dict.fromkeys(keys, "none")).to_toml() == (
        fedsim.Experiment().to_toml()
    )


def test_the_saved_experiment_repeats_the_run(quick, tmp_path):
    settings = {
        "data.source": "digits",
        "rounds": 2,
        "client.optimizer": {"name": "lamb", "params": [{"params": ["fc1"], "beta": 0.5}]},
        "client.schedule": "cosine",
        "client.method": "FedPer",
        "client.batch_size": 64,
        "server.optimizer": "adam",
        "faults.dropout": 0.2,
    }
    first = quick(settings, model=None, clients=None)
    again = fedsim.simulate(first.path / "experiment.toml", out=tmp_path / "again", verbose=False)
    assert again.settings == first.settings
    torch.testing.assert_close(again.state_dict(), first.state_dict(), atol=0, rtol=0)


X = torch.randn(6, 6, generator=torch.Generator().manual_seed(0))
Y = torch.tensor([0, 0, 0, 1, 2, 2])


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize(
    ("setting", "weights"),
    [
        ("balanced", [2 / 3, 2 / 3, 2 / 3, 2, 1, 1]),  # the second client holds one class
        ([1, 5, 0.5], [1, 1, 1, 5, 0.5, 0.5]),
        ("weights.npy", [0, 1, 2, 3, 4, 5]),
    ],
)
def test_sample_weights_give_the_weighted_gradient(quick, tmp_path, setting, weights, engine):
    if setting == "weights.npy":
        np.save(setting := str(tmp_path / setting), weights)
    model = nn.Linear(6, CLASSES)
    (F.cross_entropy(model(X), Y, reduction="none") * torch.tensor(weights)).mean().backward()
    expected = 0.05 * torch.cat([model.weight.grad.flatten(), model.bias.grad])
    settings = {"rounds": 1, "data.test_fraction": 0.0, "client.sample_weights": setting}
    clients = [TensorDataset(X[:4], Y[:4]), TensorDataset(X[4:], Y[4:])]
    seen = watched(quick, settings | {"engine": engine}, model=lambda: model, clients=clients)
    torch.testing.assert_close(seen[0][1], expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"client.optimizer": {"name": "adam", "momentum": 0.9}}, "not an option of adam"),
        ({"client.optimizer.params": [{"params": ["fc9"]}]}, "client.optimizer.params: 'fc9'"),
        ({"server.optimizer.params": [{"params": ["fc9"]}]}, "server.optimizer.params: 'fc9'"),
        ({"server.optimizer": "adam", "server.strategy": "Krum"}, "takes the place of Krum"),
        ({"server.schedule": "cosine"}, "needs an optimizer"),
        ({"client.schedule": {"name": "steps", "factor": 0.1, "after": []}}, "at least 1 item"),
        ({"client.optimizer": {"name": "adam", "weight_decay": 0.1}}, "mean 'lambda_coef'\\?$"),
        ({"faults.attack": "flip"}, "needs hostile"),
        ({"client.method": "FedProx"}, "server.strategy"),
        ({"client.schedule": "steps"}, "steps needs factor"),
        ({"client.schedule": {"name": "cosine", "factor": 0.5}}, "takes no factor"),
        ({"client.sample_weights": [1, 2]}, "2 weights, but there are 3 classes"),
        ({"client.sample_weights": [1, -2, 1]}, "from 0 up"),
        ({"client.sample_weights": "absent.npy"}, "no array of numbers"),
        (SAMPLE_LEVEL | {"client.sample_weights": "balanced"}, "list a public weight"),
    ],
)
def test_bad_input(quick, settings, message):
    with pytest.raises(ValueError, match=message):
        quick(settings)


@pytest.mark.parametrize(
    ("values", "message"),
    [([1.0] * 7, "8 rows"), ([1.0] * 7 + [math.nan], "nan for row 7"), ([{}] * 8, "no array")],
)
def test_a_bad_file_of_weights(quick, tmp_path, values, message):
    np.save(tmp_path / "w.npy", values)
    with pytest.raises(ValueError, match=message):
        quick({"client.sample_weights": str(tmp_path / "w.npy")}, clients=datasets([4, 4]))
