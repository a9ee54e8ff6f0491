from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import fedsim
from experiments.papers.__main__ import HERE, reproduce
from experiments.papers.plain_adam import PlainAdam
from experiments.papers.published import RESULTS
from tests.rounds.rig import Rig


def result(variant):
    return next(each for each in RESULTS if each.variant == variant)


def test_the_docs_table_has_every_published_figure_and_each_file_loads():
    page = (Path(__file__).parents[1] / "docs/papers.md").read_text(encoding="utf-8")
    for each in RESULTS:
        assert f"| {each.accuracy}" in page
        fedsim.Experiment.load(HERE / f"{each.file}.toml", each.settings)


def test_a_result_lands_only_within_its_margin():
    assert [result("IID").is_matched_by(a) for a in (88.2, 88.3, 90.2, 90.3)] == [0, 1, 1, 0]
    assert [result("FedAvg").is_matched_by(a) for a in (72.0, 72.2, 99.0)] == [0, 1, 1]


def test_momentum_at_the_server_is_one_unbroken_run_of_private_sgd(tmp_path, no_report):
    small = {"data.source": "digits", "model": "linear", "privacy.noise_multiplier": 0.0}
    shipped = fedsim.Experiment.load(HERE / "tramer_boneh.toml", small | {"rounds": 6})
    unbroken = shipped.updated(
        {"rounds": 1, "client.steps": 6, "client.optimizer.momentum": 0.9, "server.optimizer": None}
    )
    ours, expected = (
        fedsim.simulate(each, out=tmp_path / str(each.rounds), verbose=False).state_dict()
        for each in (shipped, unbroken)
    )
    torch.testing.assert_close(ours, expected)


def test_plain_adam_has_no_bias_correction():
    rig = Rig(PlainAdam, {"eta": 0.01, "beta_1": 0.9, "beta_2": 0.999, "tau": 1e-8})
    first = second = 0
    for round in (1, 2, 3):
        start = rig.server.state.parameters.numpy()
        rig.play(1, first=round)
        update = -rig.server.learner.get_grad_tensor().numpy()
        first, second = 0.9 * first + 0.1 * update, 0.999 * second + 0.001 * update**2
        expected = start + 0.01 * first / (np.sqrt(second) + 1e-8)
        np.testing.assert_allclose(rig.server.state.parameters, expected, atol=1e-9)


def test_flambys_fedavg_lands_and_is_not_trained_twice(shared_data, tmp_path, no_report, capsys):
    short = replace(result("FedAvg"), seeds=1)
    for _ in range(2):
        assert reproduce(short, tmp_path, shared_data / "heart")
    first, second = capsys.readouterr().out.splitlines()
    assert first == second
    assert not reproduce(replace(short, accuracy=95.0), tmp_path, shared_data / "heart")
    summary = fedsim.load_run(tmp_path / "flamby_heart/FedAvg/seed-0").summary
    assert summary["train_examples"] + summary["test_examples"] == 740
    assert float(first.split("|")[4]) == pytest.approx(100 * summary["test_accuracy"], abs=0.01)
