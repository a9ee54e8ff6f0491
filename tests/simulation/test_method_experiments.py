"""What the experiments under experiments/methods are there to show."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from sklearn.linear_model import LogisticRegression

import fedsim
from fedsim.preparation.data import load_federation
from fedsim.preparation.objects import Objects

FOLDER = Path(__file__).parents[2] / "experiments/methods"


@pytest.fixture
def play(tmp_path, no_report):
    def run(name, settings=None):
        experiment = fedsim.Experiment.load(FOLDER / f"{name}.toml", settings or {})
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        return fedsim.simulate(experiment.updated({"device": "cpu"}), out=out, verbose=False)

    return run


def test_fedem_recovers_the_planted_mixture_and_beats_fedavg(play):
    rules, shares = runpy.run_path(FOLDER / "planted.py")["planted"]()
    fedem, fedavg = play("mixture"), play("mixture", {"client.method": "none"})

    def directions(weights):
        flat = (weights - weights.mean(axis=1, keepdims=True)).reshape(len(weights), -1)
        return flat / np.linalg.norm(flat, axis=1, keepdims=True)

    found = np.stack([fedem.state_dict()[f"components.{m}.fc1.weight"] for m in range(3)])
    cosines = directions(rules) @ directions(found).T
    _, order = linear_sum_assignment(cosines, maximize=True)
    mixes = np.stack([fedem.state_dict(c)["mixture_weights"] for c in range(len(shares))])
    error = np.abs(mixes[:, order] - shares).mean()
    gains = fedem.clients.test_accuracy - fedavg.clients.test_accuracy
    assert cosines[range(3), order].min() > 0.98
    assert error < 0.04
    assert gains.mean() > 0.1 and (gains > 0).mean() > 0.7


def test_scaffold_reaches_the_pooled_optimum_where_fedavg_drifts(play):
    data = fedsim.Experiment.load(FOLDER / "drift.toml").data
    train = load_federation(data, Objects(), 0, torch.device("cpu"))[0].train
    x, y = train.read(train.rows)
    x = np.c_[x.flatten(1).double(), np.ones(len(x))]  # weight decay acts on the bias too
    solver = LogisticRegression(C=1 / (0.01 * len(x)), fit_intercept=False, tol=1e-10, max_iter=999)
    optimum = solver.fit(x, y).coef_

    def distance(method):
        state = play("drift", {"client.method": method}).state_dict()
        found = np.c_[state["fc1.weight"], state["fc1.bias"]]
        return np.linalg.norm(found - optimum) / np.linalg.norm(optimum)

    scaffold, fedavg = distance("SCAFFOLD"), distance("none")
    assert scaffold < 0.005 and fedavg > 0.1


def test_the_median_and_krum_survive_a_fifth_of_hostile_clients(play):
    strategies = "FedAvg", "FedMedian", {"name": "Krum", "num_malicious_nodes": 4}
    runs = (play("hostile", {"server.strategy": strategy}) for strategy in strategies)
    fedavg, *robust = (run.summary["test_accuracy"] for run in runs)
    assert fedavg < 0.3 and min(robust) > 0.85
