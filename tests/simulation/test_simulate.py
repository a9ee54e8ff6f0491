"""`fedsim.simulate` and the folder that it leaves."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import fedsim
from fedsim.errors import InputError, RunError
from tests.clients.zoo import Counting, Reused
from tests.support import CLASSES, GPU, datasets, small_mlp

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


def test_the_folder_holds_what_plain_torch_finds(quick):
    *clients, test = datasets([20, 13, 0, 30, 200])
    settings = {"server.clients_per_round": 2, "server.evaluate_every": 4}
    run = quick(settings, clients=clients, test=test)

    model = small_mlp()
    model.load_state_dict(load_file(run.path / "model.safetensors"))
    x, y = test.tensors
    accuracy = (model(x).argmax(dim=1) == y).double().mean().item()
    assert run.summary["test_accuracy"] == accuracy == run.rounds.test_accuracy.iloc[-1]
    assert run.summary["test_loss"] == pytest.approx(F.cross_entropy(model(x), y).item())
    expected = {"format": 1, "rounds": 6, "clients": 4, "train_examples": 63, "test_examples": 200}
    assert run.summary.items() >= expected.items()
    assert run.rounds.test_loss.notna().tolist() == [False, False, False, True, False, True]
    assert run.clients.rounds.sum() == run.rounds.clients.sum()
    assert run.clients.rounds @ run.clients.examples == run.rounds.examples.sum()
    assert run.clients.test_accuracy @ run.clients.test_examples == pytest.approx(accuracy * 200)
    counts = [data.tensors[1].bincount(minlength=CLASSES).tolist() for data in clients]
    assert run.classes.drop(columns="client").to_numpy().tolist() == counts


def test_each_client_is_scored_on_its_own_rows(quick):
    clients = datasets([50, 50, 50])
    for label, data in zip((0, 0, 2), clients, strict=True):
        data.tensors[0].zero_()
        data.tensors[1].fill_(label)
    run = quick({"data.validation_fraction": 0.25}, clients=clients)
    assert run.clients.test_accuracy.tolist() == [1, 1, 0]
    assert run.clients.examples.tolist() == [30, 30, 30]
    assert run.summary["validation_accuracy"] == pytest.approx(2 / 3)


def test_statistics_describe_the_new_weights_and_the_pseudo_gradient(quick):
    weights = []
    run = quick(
        on_round=lambda round: weights.append(round.learner.model[0].weight.detach().clone())
    )
    last, gradient = run.statistics.iloc[-1], (weights[-2] - weights[-1]).numpy()
    assert last["round"] == 6
    assert last["model/0/W/data/max"] == weights[-1].max().item()
    assert last["model/0/W/grad/std"] == pytest.approx(gradient.std(), rel=1e-4)
    assert last["model/0/W/grad/percentile/1"] == pytest.approx(np.percentile(gradient, 2.28), 1e-4)


def test_the_seed_alone_decides_the_model(quick):
    def model_bytes(out, seed):
        torch.manual_seed(len(out))
        return (quick({"seed": seed}, out=out).path / "model.safetensors").read_bytes()

    assert model_bytes("a", 1) == model_bytes("bb", 1) != model_bytes("ccc", 2)


@pytest.mark.parametrize("factory", [Reused, Counting, lambda: nn.LazyLinear(CLASSES)])
def test_both_engines_leave_a_model_that_loads_into_plain_torch(quick, factory):
    loop, batched = (
        quick({"engine": name}, out=name, model=lambda: factory().double())
        for name in ("loop", "batched")
    )
    assert (loop.summary["engine"], batched.summary["engine"]) == ("loop", "batched")
    torch.testing.assert_close(batched.state_dict(), loop.state_dict(), atol=1e-10, rtol=0)
    factory().load_state_dict(batched.state_dict())


def test_the_saved_experiment_repeats_the_run(tmp_path, no_report):
    experiment = fedsim.Experiment(
        rounds=2, data={"source": "digits"}, server={"strategy": "FedYogi"}
    )
    first = fedsim.simulate(experiment, out=tmp_path / "first", verbose=False)
    assert first.settings["model"] == {"name": "mlp", "hidden": [200, 200]}
    assert first.settings["server"]["strategy"]["eta"] == 0.01
    again = fedsim.simulate(first.path / "experiment.toml", out=tmp_path / "again", verbose=False)
    assert again.settings == first.settings
    torch.testing.assert_close(again.state_dict(), first.state_dict(), atol=0, rtol=0)


class Exploding(nn.Linear):
    """Sound until its weights have grown."""

    def forward(self, x):
        return super().forward(x) * torch.where(self.weight.norm() > 2, torch.nan, 1)


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_a_diverging_run_says_when_and_keeps_its_last_finite_model(quick, tmp_path, engine):
    models = {}

    def keep(round):
        if round.metrics["clients"]:
            models[round.number] = round.learner.model.weight.detach().clone()

    settings = {"rounds": 500, "engine": engine, "server.evaluate_every": 500}
    with pytest.raises(RunError, match="diverged in round") as caught:
        quick(settings, model=lambda: Exploding(6, CLASSES), on_round=keep)
    assert f"round {max(models) + 1}:" in str(caught.value)
    run = fedsim.load_run(tmp_path / "run")
    assert run.summary["status"] == "diverged"
    assert torch.equal(run.state_dict()["weight"], models[max(models)])
    json.loads((run.path / "summary.json").read_text(), parse_constant=pytest.fail)


def test_a_server_step_that_overflows_is_divergence(quick, tmp_path):
    strategy = {"name": "FedAdam", "eta": 1e300}
    with pytest.raises(RunError, match="diverged in round 1: the strategy's model"):
        quick({"server.strategy": strategy})
    assert fedsim.load_run(tmp_path / "run").state_dict()["0.weight"].isfinite().all()


@pytest.mark.parametrize("rounds", [1, 10])
def test_a_run_in_which_every_client_keeps_failing_ends_with_the_cause(quick, rounds):
    def needs_two_rows():
        return nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, CLASSES))

    with pytest.raises(
        RunError, match=r"since round 1: clients 0, 1, 2, 3, 4: .*more than 1 value"
    ):
        quick({"client.batch_size": 1, "rounds": rounds}, model=needs_two_rows)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (small_mlp(), "pass a function or class"),
        (lambda: nn.Linear(7, CLASSES), r"does not fit the data, whose inputs are \(6,\)"),
        (lambda: nn.Linear(6, 2), "gives 2 scores, but there are 3 classes"),
        (lambda: nn.LSTM(6, 2), "gives 2 scores"),
        (nn.ReLU, "no trainable parameters"),
        (lambda: small_mlp().append(nn.PReLU().double()), "float32, torch.float64"),
        (lambda width: None, r"model\.width: this key is required"),
        (lambda: 1 / 0, r"ZeroDivisionError.*test_simulate\.py, line"),
    ],
)
def test_an_unusable_model_is_refused_before_a_folder_is_made(quick, tmp_path, model, message):
    with pytest.raises(InputError, match=message):
        quick(model=model)
    assert not list(tmp_path.iterdir())


def test_arguments_of_the_wrong_kind_are_refused_at_once(quick):
    with pytest.raises(InputError, match="on_round: it should be a function, not a list"):
        quick(on_round=[print])
    for call in (fedsim.simulate, fedsim.compare):
        with pytest.raises(InputError, match="the path of a file, not a dict"):
            call({"rounds": 2})


def test_a_factory_gets_what_it_asks_for(quick):
    def factory(num_outputs, width, depth=1):
        return nn.Sequential(nn.Linear(6, width), nn.Linear(width, num_outputs))

    run = quick({"model.width": 5}, model=factory)
    assert run.state_dict()["1.weight"].shape == (CLASSES, 5)
    assert run.settings["model"] == {"name": "<python>", "width": 5, "depth": 1}


def test_many_small_clients_learn_fashion_mnist(tmp_path, fashion_mnist, no_report):
    run = fedsim.simulate(EXPERIMENTS / "fashion_mnist.toml", out=tmp_path, verbose=False)
    assert run.summary["engine"] == "batched"
    assert (run.summary["clients"], run.summary["rounds"]) == (1000, 100)
    assert run.summary["test_accuracy"] >= 0.77


@pytest.mark.gpu
def test_a_run_on_cuda_ends_near_the_cpus(quick):
    cpu, cuda = (quick({"device": d}, out=f"{n}") for n, d in enumerate(["cpu", GPU]))
    torch.testing.assert_close(cuda.state_dict(), cpu.state_dict(), atol=1e-4, rtol=0)


def test_the_last_model_is_scored_once(quick):
    seen = []

    def counting(prediction, y):
        seen.append(len(y))
        return prediction.argmax(dim=1) == y

    *clients, test = datasets([20, 20, 77])
    quick({"server.evaluate_every": 100}, clients=clients, test=test, metric=counting)
    assert seen.count(77) == 1
