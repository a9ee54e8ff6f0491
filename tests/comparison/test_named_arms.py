"""Arms from the file's [arms], what they are measured against, and arms that go wrong."""

import re

import numpy as np
import pandas as pd
import pytest
from flwr.serverapp.strategy import FedAvg

import fedsim
from fedsim import Experiment
from fedsim.comparison.arms import design
from fedsim.errors import InputError
from tests.support import datasets

ARMS = {"avg": {}, "scaffold": {"client": {"method": "SCAFFOLD"}}, "long": {"rounds": 7}}
PRIVACY = {"level": "sample", "epsilon": 3.0}


def made(epsilons=None, vary=None, baselines=None, **settings):
    return design(Experiment(**{"arms": ARMS} | settings), epsilons, vary or {}, baselines)


def references(designed, asked=None):
    arms = [arm for arm, _ in designed]
    return {arm.name: arm.reference(arms, asked).name for arm in arms}


def test_they_are_crossed_with_epsilons_and_varied_keys():
    designed = made([1], {"data.alpha": [0.1, 1]}, privacy=PRIVACY)
    experiments = {arm.name: experiment for arm, experiment in designed}
    one = experiments["epsilon-1, scaffold, data.alpha=0.1"]
    assert len(experiments) == 3 * 3 * 2 and one.arms is None
    assert (one.privacy.epsilon, one.client.method.name, one.data.alpha) == (1, "SCAFFOLD", 0.1)
    assert experiments["plain, long, data.alpha=1"].rounds == 7


def test_the_reference_is_the_most_alike_of_those_named():
    varied = made(vary={"data.alpha": [0.1, 1]})
    assert references(varied)["long, data.alpha=1"] == "avg, data.alpha=1"
    assert references(varied, "scaffold")["avg, data.alpha=1"] == "scaffold, data.alpha=1"
    assert set(references(varied, "long, data.alpha=1").values()) == {"long, data.alpha=1"}
    private = made([1], privacy=PRIVACY)
    assert references(private)["epsilon-1, long"] == "plain, long"
    assert references(private, "avg")["epsilon-1, long"] == "epsilon-1, avg"
    with pytest.raises(InputError, match="Did you mean 'scaffold'"):
        references(private, "scafold")


def test_what_would_run_twice_runs_once():
    assert list(references(made(baselines=["pooled"])))[3:] == ["pooled", "pooled, long"]
    levels = {level: {"privacy": {"level": level}} for level in ("sample", "local")}
    assert list(references(made([2], arms=levels))) == [
        "plain",
        *(f"{arm}, {level}" for level in levels for arm in ("clipping", "epsilon-2")),
    ]


def test_an_arm_may_drop_privacy_and_compare_tables_reach_it():
    tables = {"plain": {"rounds": 2}, "private": {"rounds": 3}, "safe": {"client.epochs": 4}}
    (_, bare), (_, safe) = made(
        arms={"bare": {"privacy": "none"}, "safe": {}}, privacy=PRIVACY, compare=tables
    )
    assert (bare.privacy, bare.rounds, safe.rounds, safe.client.epochs) == (None, 2, 3, 4)


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "exp.toml").write_text('[arms."a.b"]\nmodel = "net.py:make"')
    [(_, experiment)] = design(Experiment.load(tmp_path / "exp.toml"), None, {})
    assert experiment.model.name == f"{tmp_path}/net.py:make"


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"arms": {"a": {"seed": 1}}}, "arms.a.seed: this cannot differ"),
        ({"arms": {"a": {"round": 1}}}, "arm a: round: unknown key"),
        ({"arms": {"a": 1}}, "such as [arms.plain]"),
        ({"arms": {" ": {}}}, "has no name"),
        ({"vary": {"rounds": [1]}}, "arms.long.rounds: the arm's name already fixes rounds"),
        ({"arms": {"pooled": {}}, "baselines": ["pooled"]}, "two would be called 'pooled'"),
    ],
)
def test_bad_arms_name_the_cause(request_, message):
    with pytest.raises(InputError, match=re.escape(message)):
        made(**request_)


class Fragile(FedAvg):
    def __init__(self, breaks=False):
        super().__init__()
        self.breaks = breaks

    def aggregate_train(self, server_round, replies):
        if self.breaks and server_round == 2:
            raise ZeroDivisionError("oops")
        return super().aggregate_train(server_round, replies)


def test_arms_that_fail_or_diverge_are_shown_and_the_others_go_on(quick):
    arms = {
        "figures": {"server.strategy.breaks": True},
        "猫": {"client.optimizer.weight_decay": 1e30},
        "good": {},
        "fast": {"client.optimizer.lr": 0.5},
    }
    table = quick({"arms": arms}, strategy=Fragile, reference="good").table.set_index("arm")
    assert list(table["status"]) == ["failed", "diverged", "finished", "finished"]
    assert list(table["folder"]) == ["figures_2", "arm", "good", "fast"]
    good, fast = table["test_accuracy"][2:]
    assert table["accuracy_lost"]["fast"] == pytest.approx(good - fast)
    assert list(table["reference"].fillna("")) == ["good", "good", "", "good"]


def test_the_table_says_when_clients_failed(quick):
    class Crashing(fedsim.extend.Method):
        def fit(self, client):
            if client.examples == 12:
                raise ValueError("no luck")
            return super().fit(client)

    *clients, test = datasets([20, 12, 20, 30])
    comparison = quick({"arms": {"a": {}}}, method=Crashing(), clients=clients, test=test)
    assert list(comparison.table["failed"]) == [3 * 2]
    assert "finished; 6 client failures" in str(comparison)
    assert "6 client failures" in (comparison.path / "comparison.tex").read_text()


def test_an_arm_with_personal_models_is_marked_and_its_global_model_is_scored_too(quick):
    comparison = quick({"arms": {"avg": {}, "ditto": {"client.method": "Ditto"}}}, seeds=1)
    assert "Scored with each client's own model: ditto." in str(comparison)
    assert list(comparison.scores["global_test_accuracy"].notna()) == [False, True]


def test_seeds_may_be_listed_and_numbers_be_numpys(quick):
    vary = {"client.optimizer.lr": np.array([0.1, 0.3], np.float32), "rounds": [np.int64(2)]}
    comparison = quick({"client.batch_size": np.int32(4)}, vary=vary, seeds=np.array([7, 3]))
    assert list(comparison.runs["client.optimizer.lr=0.1, rounds=2"]) == [7, 3]
    more = quick({"client.batch_size": 4}, vary=vary, seeds=[7, 3, 0], resume=True)
    pd.testing.assert_frame_equal(
        more.scores.query("seed != 0").reset_index(drop=True), comparison.scores
    )
    with pytest.raises(InputError, match=r"the seeds were \[7, 3, 0\]"):
        quick({"client.batch_size": 4}, vary=vary, seeds=[7, 0, 3], resume=True)
    for seeds in [1, 1], [-1], [0.5], [], True, "3":
        with pytest.raises(InputError, match="seeds: "):
            quick(vary=vary, seeds=seeds, out="other")
