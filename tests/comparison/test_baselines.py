import re
from pathlib import Path

import pandas as pd
import pytest

import fedsim
from fedsim.cli import main
from fedsim.comparison.arms import design
from fedsim.errors import InputError

PRIVACY = {"level": "sample", "epsilon": 3.0}


def designed(epsilons=None, vary=None, baselines=("pooled", "alone"), **settings):
    return design(fedsim.Experiment(**settings), epsilons, vary or {}, baselines)


def references(**request):
    arms = [arm for arm, _ in designed(**request)]
    return {arm.name: arm.reference(arms).name for arm in arms}


def test_baselines_have_no_privacy_and_take_the_plain_arms_settings():
    tables = {"plain": {"rounds": 2}, "private": {"rounds": 3}, "alone": {"rounds": 4}}
    made = designed(privacy=PRIVACY, compare=tables)
    assert [(arm.name, e.baseline, e.privacy is not None, e.rounds) for arm, e in made] == [
        ("plain", None, False, 2),
        ("clipping", None, True, 3),
        ("epsilon-3", None, True, 3),
        ("pooled", "pooled", False, 2),
        ("alone", "alone", False, 4),
    ]


def test_a_baseline_runs_once_for_each_value_that_bears_on_it():
    assert references() == dict.fromkeys(["federated", "pooled", "alone"], "federated")
    for key, values in {
        "server.strategy": ["FedAvg", "FedAdam"],
        "faults.dropout": [0, 1 / 2],
    }.items():
        assert list(references(vary={key: values}))[2:] == ["pooled", "alone"]
    vary = {"rounds": [1, 2], "client.method": ["FedEM", "FedPer"], "privacy.clip": [1, 2]}
    found = references(epsilons=[1], vary=vary, baselines=["pooled"], privacy=PRIVACY)
    assert {name: other for name, other in found.items() if "pooled" in name} == {
        "pooled, rounds=1": "plain, rounds=1, client.method=FedEM",
        "pooled, rounds=2": "plain, rounds=2, client.method=FedEM",
    }


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"baselines": ["poled"]}, "Did you mean 'pooled'?"),
        ({"baselines": "pooled"}, "should be a list"),
        ({"baselines": ["alone", "alone"]}, "given twice"),
        ({"baseline": "pooled"}, "no arm would be federated"),
        ({"vary": {"baseline": ["alone"]}}, "already fixes baseline"),
        ({"compare": {"federated": {"baseline": "alone"}}}, "already fixes baseline"),
        ({"compare": {"pooled": {"privacy": PRIVACY}}}, "the pooled arm has no privacy"),
        ({"epsilons": [1]}, "no [privacy] table"),
    ],
)
def test_bad_requests_name_the_cause(request_, message):
    with pytest.raises(InputError, match=re.escape(message)):
        designed(**request_)


def test_four_hospitals_federated_are_within_three_points_of_pooled(
    shared_data, tmp_path, no_reports, capsys
):
    file = Path(__file__).parents[2] / "experiments" / "heart.toml"
    source = f"data.source={shared_data}/heart/processed.*.data"
    options = ["--baselines", "pooled,alone", "--seeds", "3", "--out", str(tmp_path / "out")]
    with pytest.raises(SystemExit, match="0"):
        main(["compare", str(file), "--set", source, *options])

    table = pd.read_csv(tmp_path / "out" / "comparison.csv", index_col="arm")
    assert table["seeds"].to_dict() == {"federated": 3, "pooled": 3, "alone": 3}
    accuracy = table["test_accuracy"]
    assert accuracy["pooled"] > 0.78  # to guess the commoner class gives 0.55
    assert abs(accuracy["federated"] - accuracy["pooled"]) < 0.03
    assert "unpaired" not in capsys.readouterr().out
