from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import fedsim
from fedsim.data.builtin.cifar import CIFAR10
from fedsim.errors import InputError
from fedsim.models import resnet20, top_classes
from tests.data.test_cifar import files_of

RECIPE = {"name": "sgd", "lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 1e-4}


@pytest.mark.parametrize(("groups", "count"), [(3, 269_722), (5, 464_154), (9, 853_018)])
@pytest.mark.parametrize("norm", ["batch", "group"])
def test_depth_and_size_are_the_papers(groups, count, norm):
    model = resnet20((3, 32, 32), 10, groups, norm)
    assert sum(isinstance(m, nn.Conv2d | nn.Linear) for m in model.modules()) == 6 * groups + 2
    assert sum(p.numel() for p in model.parameters()) == count
    assert model[:6](torch.rand(2, 3, 32, 32)).shape == (2, 64, 8, 8)


def test_without_their_residuals_the_blocks_only_subsample():
    model, x = resnet20((1, 9, 9), 10).eval(), torch.rand(2, 16, 9, 9)
    for name, parameter in model.named_parameters():
        if "norm2" in name:
            nn.init.zeros_(parameter)
    assert model[3:6](x).equal(F.pad(x[..., ::4, ::4], (0, 0, 0, 0, 0, 48)))


@pytest.mark.parametrize(
    "options", [{"num_layer_groups": 0}, {"num_layer_groups": 2.0}, {"norm": "layer"}, {"norm": []}]
)
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=f"model.{next(iter(options))}"):
        resnet20((3, 32, 32), 10, **options)


def test_top_classes_past_255_and_below_five():
    scores = torch.zeros(1, 1000)
    scores[0, [999, 256, 3, 700, 255]] = torch.tensor([5.0, 4, 3, 2, 1])
    assert [part.tolist() for part in top_classes(scores)] == [[999], [[999, 256, 3, 700, 255]]]
    few = torch.tensor([[0.1, 0.7, 0.2]])
    assert [part.tolist() for part in top_classes(few)] == [[1], [[1, 2, 0]]]


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr("fedsim.results.report.write_report", lambda run: None)
    clients = [TensorDataset(torch.rand(n, 1, 8, 8), torch.arange(n) % 6) for n in (10, 10, 7)]

    def in_float64(input_shape, num_outputs, norm):
        return resnet20(input_shape, num_outputs, 1, norm).double()

    def run(engine, norm, privacy):
        client = {"batch_size": 4, "optimizer": RECIPE}
        experiment = fedsim.Experiment(
            rounds=2, device="cpu", engine=engine, client=client, privacy=privacy
        )
        model = partial(in_float64, norm=norm)
        out = tmp_path / engine
        return fedsim.simulate(experiment, model=model, clients=clients, out=out, verbose=False)

    return run


def test_top_classes_refuses_the_scores_of_tokens():
    with pytest.raises(ValueError, match=r"\[B, classes\], not \(2, 7, 9\)"):
        top_classes(torch.zeros(2, 7, 9))


PRIVATE = {"level": "sample", "noise_multiplier": 2.0}


@pytest.mark.parametrize(
    ("norm", "privacy"), [("batch", None), ("group", None), ("group", PRIVATE)]
)
def test_both_engines_agree(train, norm, privacy):
    loop, batched = train("loop", norm, privacy), train("batched", norm, privacy)
    assert batched.summary["engine"] == "batched"
    assert (loop.rounds["pseudo_gradient_norm"] > 0.01).all() and not loop.rounds["failed"].any()
    assert (loop.summary["epsilon"] is None) == (privacy is None)
    torch.testing.assert_close(batched.state_dict(), loop.state_dict())


def test_privacy_offers_group_normalisation(train):
    with pytest.raises(InputError, match=r'set model\.norm = "group"'):
        train("auto", "batch", PRIVATE)


def test_the_cifar_experiment_runs_on_files_in_that_format(tmp_path, monkeypatch):
    monkeypatch.setattr("fedsim.results.report.write_report", lambda run: None)
    for name, content in files_of(CIFAR10).items():
        (tmp_path / name).write_bytes(content)
    small = {"rounds": 1, "engine": "loop", "data.folder": str(tmp_path), "data.clients": 2}
    file = Path(__file__).parents[2] / "experiments" / "resnet_cifar10.toml"
    run = fedsim.simulate(fedsim.Experiment.load(file, small), out=tmp_path / "run", verbose=False)
    assert run.rounds[["clients", "failed"]].values.tolist() == [[2, 0]]
    assert run.summary["test_top5_accuracy"] >= run.summary["test_accuracy"]
    assert sum(p.numel() for p in run.model().parameters()) == 269_722
