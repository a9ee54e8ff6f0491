"""Tuning: what is tried, what decides, and what is said of it."""

import re
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

import fedsim
from fedsim.comparison import search
from fedsim.comparison.search import Trial
from fedsim.errors import InputError
from tests.comparison.test_compare import stamps, stop_in_run
from tests.support import datasets

LR = "client.optimizer.lr"
ARMS = {"arms": {"avg": {}, "heavy": {"client.optimizer.momentum": 0.9}}}
GRID = {LR: [0.001, 0.3, 1e30]}


def test_each_arm_runs_its_best_trial_on_fresh_seeds(quick):
    comparison = quick(ARMS, tune=GRID, clients=datasets([60] * 3))
    trials = pd.read_csv(comparison.path / "tuning.csv")
    assert list(trials[f"tuned/{LR}"]) == GRID[LR] * 2
    assert list(trials["chosen"]) == [False, True, False] * 2
    for trial in trials.itertuples():
        run = fedsim.load_run(comparison.path / trial.folder)
        assert run.summary["test_examples"] == 0 and not (run.path / "report.html").exists()
        assert run.settings["seed"] == trial.seed not in comparison.runs[trial.arm]
        if run.is_complete:
            assert trial.validation_accuracy == pytest.approx(run.summary["validation_accuracy"])
    for run in comparison.runs["heavy"].values():
        assert run.settings["client"]["optimizer"]["lr"] == 0.3
        assert run.settings["data"]["validation_fraction"] == 0  # it trains on those rows again
    assert list(comparison.table[f"tuned/{LR}"]) == [0.3, 0.3] and "edge" not in str(comparison)


@pytest.mark.parametrize("method", ["none", "FedPer"])
def test_changing_the_test_labels_changes_no_choice(tmp_path, no_reports, method):
    """With personal models, it matters too who is dealt which validation row."""

    def tuned(name, relabel):
        x, y = (t.numpy() for t in datasets([300])[0].tensors)
        splits = {"train": slice(150), "validation": slice(150, 220), "test": slice(220, None)}
        for split, rows in splits.items():
            labels = relabel(y[rows]) if split == "test" else y[rows]
            np.savez(tmp_path / f"{split}.npz", x=x[rows], y=labels)
        files = {split: str(tmp_path / f"{split}.npz") for split in splits}
        data = {"source": files.pop("train"), "clients": 3, "partition": "dirichlet", **files}
        experiment = fedsim.Experiment(
            rounds=2, engine="loop", data=data, model={"hidden": [8]}, client={"method": method}
        )
        options = {"trials": 5, "seeds": 1, "verbose": False}
        return fedsim.compare(experiment, tune={LR: "0.01..3"}, out=tmp_path / name, **options)

    true, false = tuned("true", lambda y: y), tuned("false", lambda y: (y + 1) % 3)
    pd.testing.assert_frame_equal(true.tuning, false.tuning, check_exact=True)
    assert true.tuning["validation_accuracy"].nunique() > 2
    assert true.table["test_accuracy"][0] > false.table["test_accuracy"][0] + 0.2


def test_no_trial_meets_a_row_that_any_seed_is_tested_on(quick):
    def rows(run, *splits):
        data = fedsim.load_data(run.path / "experiment.toml", clients=clients, verbose=False)
        return {tuple(x.tolist()) for split in splits for x, _ in getattr(data, split)}

    clients = datasets([40] * 3)
    comparison = quick(tune={LR: [0.1]}, clients=clients, seeds=3)
    seen = rows(fedsim.load_run(comparison.path / "federated/trial-0"), "train", "validation")
    for run in comparison.runs["federated"].values():
        assert (tested := rows(run, "test")) and not tested & seen
    assert "All seeds share one split" in str(comparison)


def test_a_callback_cannot_steer_a_trial_by_the_test_rows(quick):
    with pytest.raises(InputError, match="which sees no test rows"):
        quick(tune=GRID, callbacks=[fedsim.callbacks.KeepBest("test_accuracy")])


def test_a_key_is_tuned_where_it_applies_and_epsilon_is_said_not_to_cover_it(quick):
    privacy = {"privacy": {"level": "local", "noise_multiplier": 0.01}}
    comparison = quick(privacy, tune={"privacy.clip": [0.001, 1.0]}, seeds=1)
    assert list(comparison.tuning["arm"]) == ["clipping"] * 2 + ["noise-0.01"] * 2
    for text in str(comparison), (comparison.path / "comparison.tex").read_text():
        assert "The printed epsilon does not cover the tuning" in text
        assert "privacy.clip is at the high edge of its range for clipping" in text

    arms = {"avg": {}, "prox": {"server.strategy": {"name": "FedProx", "proximal_mu": 1.0}}}
    tune = {"server.strategy.proximal_mu": [0.1, 1.0]}
    assert set(quick({"arms": arms}, tune=tune, seeds=1, out="mu").tuning["arm"]) == {"prox"}


def test_an_arm_without_a_sound_trial_is_shown_and_pairing_follows_the_winners(quick):
    arms = {"good": {}, "bad": {"client.optimizer.weight_decay": 1e30}}
    comparison = quick({"arms": arms}, tune={LR: [0.1, 0.2]}, seeds=1)
    assert list(comparison.table["status"]) == ["finished", "diverged in every trial"]
    assert comparison.runs["bad"] == {}

    def model(width=2, dead=2):
        layers = torch.nn.Sequential(torch.nn.Linear(6, width), torch.nn.Linear(width, 3))
        return layers.append(torch.nn.Threshold(1e9, 0.0)) if width == dead else layers

    arms = {"arms": {"a": {"model.dead": 4}, "b": {"model.dead": 5}}}
    options = {"model": model, "clients": datasets([80] * 3), "seeds": 1, "out": "widths"}
    table = quick(arms | {LR: 0.5}, tune={"model.width": [4, 5]}, **options).table
    assert list(table["tuned/model.width"]) == [5, 4] and not table["paired"][1]


def test_a_search_that_is_cut_short_resumes_to_the_same_trials(quick, tmp_path, monkeypatch):
    options = {"tune": {LR: "0.01..1", "client.batch_size": [4, 8]}, "trials": 5, "seeds": 1}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_in_run(patch, tmp_path / "out/heavy/trial-3", KeyboardInterrupt())
        quick(ARMS, **options)
    assert set(fedsim.load_comparison(tmp_path / "out").table["status"]) == {"still being tuned"}
    before = stamps(tmp_path / "out/avg/trial-3")
    resumed, unbroken = quick(ARMS, **options, resume=True), quick(ARMS, **options, out="unbroken")
    assert before and stamps(tmp_path / "out/avg/trial-3") == before
    assert resumed.tuning.equals(unbroken.tuning) and resumed.table.equals(unbroken.table)
    assert list(resumed.tuning["arm"].value_counts()) == [5, 5]
    with pytest.raises(InputError, match="trials was 5 and is now 6"):
        quick(ARMS, **options | {"trials": 6}, resume=True)


def test_optuna_homes_in_on_a_known_best():
    trials = []
    while batch := search.propose({"x": "1e-4..10"}, 25, trials, is_error=True, seed=0):
        trials += [
            Trial(s, "finished", abs(torch.tensor(s["x"] / 0.03).log10().item())) for s in batch
        ]
    late = [trial.score for trial in trials[15:]]
    assert len(trials) == 25 and trials[search.best(trials, is_error=True)].score < 0.15
    assert sorted(late)[5] < 0.6  # random draws would give 1.25


def test_fewer_trials_than_points_take_a_sample_of_the_grid():
    space = {"a": [1, 2, 3], "b": ["x", "y"]}
    points = search.propose(space, search.budget(space, 4), [], False, seed=0)
    assert len({tuple(point.values()) for point in points}) == 4 and search.budget(space, 99) == 6


@pytest.mark.parametrize(
    ("values", "winner", "end"),
    [
        ([0.3, 0.01, 0.1], 0.01, "low"),
        ([0.3, 0.01, 0.1], 0.1, None),
        ([0, 0.5, 0.9], 0, None),
        (["sgd", "adam"], "sgd", None),
        ("0.001..10", 0.002, "low"),
        ("0.001..10", 0.01, None),
        ("1..5", 5, "high"),
    ],
)
def test_what_counts_as_an_edge(values, winner, end):
    assert search.edge(values, winner) == end


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tune": {LR: "1..0.1"}}, "should rise"),
        ({"tune": {LR: "0.1..x"}}, "no range such as"),
        ({"tune": {LR: "0.0..1"}}, "greater than 0"),
        ({"tune": {LR: [0.1, 0.1]}}, "given twice"),
        ({"tune": [LR]}, "should be a dict"),
        ({"tune": {"client.optimizer.lrr": [1]}}, "Did you mean 'lr'?"),
        ({"tune": {"seed": [1]}}, "see --seeds"),
        ({"tune": {"data.test_fraction": [0.1]}}, "cannot be tuned"),
        ({"tune": {"privacy.epsilon": [1]}}, "cannot be tuned"),
        ({"tune": {"privacy.clip": [1]}}, "no arm has a use for it"),
        ({"tune": GRID, "vary": {LR: [1]}}, "already fixes"),
        ({"tune": GRID, "seeds": [0, 1_000_000]}, "not fresh"),
        ({"tune": GRID, "trials": 0}, "from 1 to"),
        ({"vary": GRID, "trials": 3}, "nothing is tuned"),
        ({"vary": GRID, "target": 80}, "such as 0.8"),
        ({"vary": GRID, "jobs": 0}, "from 1 to"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(quick, tmp_path, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        quick(**options)
    assert not (tmp_path / "out").exists()


def test_a_range_says_that_it_needs_optuna(quick, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(InputError, match="pip install optuna"):
        quick(tune={LR: "0.1..1"})


def test_numbers_are_tuned_to_the_lowest_error(quick):
    clients = [TensorDataset(x, x.sum(1, keepdim=True)) for x in torch.randn(2, 40, 6)]
    options = {"model": lambda: torch.nn.Linear(6, 1), "clients": clients, "seeds": 1}
    comparison = quick(tune={LR: [1e-4, 0.1]}, target=2.0, **options)
    assert list(comparison.tuning["chosen"]) == [False, True]
    assert comparison.tuning["validation_rmse"].is_monotonic_decreasing
    assert comparison.table["seeds_at_target"][0] == 1
