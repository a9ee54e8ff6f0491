"""Which arms a request makes, and what each of them runs."""

import re

import numpy as np
import pytest

from fedsim import Experiment
from fedsim.comparison.arms import design
from fedsim.errors import InputError

PRIVACY = {"level": "sample", "epsilon": 3.0, "clip": 0.5}


def arms(epsilons=None, vary=None, **settings):
    experiment = Experiment(**{"privacy": PRIVACY} | settings)
    return {arm.name: settings for arm, settings in design(experiment, epsilons, vary or {})}


def test_the_clipping_arm_is_the_private_arm_without_its_noise():
    made = arms(np.array([0.5, 8]), privacy=PRIVACY | {"noise_multiplier": 2.0})
    assert list(made) == ["plain", "clipping", "epsilon-0.5", "epsilon-8"]
    plain, *private = (experiment.privacy for experiment in made.values())
    assert plain is None
    budgets = [(privacy.epsilon, privacy.noise_multiplier, privacy.clip) for privacy in private]
    assert budgets == [(None, 0, 0.5), (0.5, None, 0.5), (8, None, 0.5)]


@pytest.mark.parametrize(
    ("budget", "name"),
    [
        ({"epsilon": 3.0}, "epsilon-3"),
        ({"noise_multiplier": 1.1}, "noise-1.1"),
        ({"noise_multiplier": 0}, "clipping"),
    ],
)
def test_without_epsilons_the_last_arm_is_the_experiment_itself(budget, name):
    privacy = {"level": "local", **budget}
    last, experiment = arms(privacy=privacy).popitem()
    assert (last, experiment.model_dump()) == (name, Experiment(privacy=privacy).model_dump())


def test_vary_alone_makes_every_combination_and_keeps_the_privacy():
    made = arms(vary={"server.strategy": ["FedAvg", "FedAdam"], "model.hidden": [[4], [4, 2]]})
    last = made["server.strategy=FedAdam, model.hidden=[4, 2]"]
    assert len(made) == 4 and last.privacy.epsilon == 3
    assert (last.server.strategy.name, last.model.options) == ("FedAdam", {"hidden": [4, 2]})


def test_crossed_arms_are_measured_against_their_own_plain_arm():
    vary = {"rounds": [1, 2], "privacy.clip": [1, 2]}
    made = [arm for arm, _ in design(Experiment(privacy=PRIVACY), [3], vary)]
    references = {arm.name: arm.reference(made).name for arm in made}
    assert [name for name in references if "plain" in name] == [
        "plain, rounds=1",
        "plain, rounds=2",
    ]
    assert references["epsilon-3, rounds=2, privacy.clip=1"] == "plain, rounds=2"
    assert len(made) == 10


def test_the_narrowest_override_wins_and_tables_merge():
    rates = {"epsilon-1, rounds=2": 4, "epsilon-1": 3, "private": 2, "plain": 1}
    tables = {name: {"client": {"optimizer": {"lr": lr}}} for name, lr in rates.items()}
    client = {"optimizer": {"momentum": 0.5}}
    made = arms([1], {"rounds": [1, 2]}, compare=tables, client=client).values()
    assert [experiment.client.optimizer.lr for experiment in made] == [1, 2, 3, 1, 2, 4]
    assert {experiment.client.optimizer.momentum for experiment in made} == {0.5}


def test_privacy_itself_can_be_varied():
    tables = {"plain": {"rounds": 1}, "private": {"rounds": 2}}
    made = arms(vary={"privacy": [None, PRIVACY]}, privacy=None, compare=tables).values()
    assert [(bool(arm.privacy), arm.rounds) for arm in made] == [(False, 1), (True, 2)]


def test_a_quoted_key_replaces_a_whole_table():
    table = {"plain": {"server.strategy": {"name": "FedAdam", "eta": 0.1}}}
    made = arms(compare=table, server={"strategy": {"name": "FedProx", "proximal_mu": 1}})
    assert made["plain"].server.strategy.model_dump() == {"name": "FedAdam", "eta": 0.1}


def test_paths_are_relative_to_the_file_or_for_vary_to_the_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study").mkdir()
    (tmp_path / "study/exp.toml").write_text('[compare.plain]\nmodel = "net.py:make"')
    [(_, made)] = design(Experiment.load("study/exp.toml"), None, {"server.strategy": ["s.py:S"]})
    assert made.model.name == f"{tmp_path}/study/net.py:make"
    assert made.server.strategy.name == f"{tmp_path}/s.py:S"


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"privacy": None}, "use --vary or --baselines"),
        ({"privacy": None, "epsilons": [1]}, "--set privacy.level=sample"),
        ({"epsilons": [1, 1.0]}, "1 is given twice"),
        ({"epsilons": [0]}, "above 0, not 0"),
        ({"epsilons": [float("inf")]}, "not inf"),
        ({"epsilons": ["one"]}, "not 'one'"),
        ({"epsilons": 3}, "should be a list"),
        ({"vary": {"server.strategy": "FedAvg"}}, "should be a list"),
        ({"vary": {"data.alfa": [1]}}, "arm data.alfa=1: data.alfa: unknown key"),
        ({"vary": {"seed": [1, 2]}}, "see --seeds"),
        ({"vary": {"privacy.epsilon": [2]}, "epsilons": [1]}, "already fixes privacy.epsilon"),
        ({"compare": {"seeds": 3}}, "only a table for each arm"),
        ({"compare": {"plian": {}}}, "compare.plian: this names no arm. Did you mean 'plain'?"),
        ({"compare": {"epsilon-3": {}}, "epsilons": [1]}, "names no arm"),
        ({"compare": {"plain": {"rounds": 0}}}, "arm plain: rounds: "),
        ({"compare": {"plain": {"privacy": {"clip": 2}}}}, "the plain arm has no privacy"),
        ({"compare": {"epsilon-3": {"privacy.epsilon": 9}}}, "already fixes privacy.epsilon"),
        ({"compare": {"private": {"rounds": 5}}, "vary": {"rounds": [1]}}, "already fixes rounds"),
    ],
)
def test_bad_requests_name_the_cause(request_, message):
    with pytest.raises(InputError, match=re.escape(message)):
        arms(**request_)
