"""A deployed run is the simulated one."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import fedsim
from tests.deploy.post import CODE, experiment

HEART = Path(__file__).parents[2] / "experiments" / "heart.toml"
NORMALISED = {"model": f"{CODE}:normalised"}
REPORTING = Path(__file__).with_name("reporting.py")
CASES = {
    "FedAvg": {"data.validation_fraction": 0.2, "client.sample_weights": "balanced"},
    "FedAdam with buffers": {"server.strategy": "FedAdam", "server.strategy.eta": 0.01}
    | NORMALISED,
    "FedProx on a schedule": {
        "server.strategy": {"name": "FedProx", "proximal_mu": 0.5},
        "server.clients_per_round": 2,
        "client.schedule": "cosine",
    },
    "Krum in float64": {"server.strategy": "Krum", "model": f"{CODE}:double"},
    "QFedAvg on rows made on demand": {
        "server.strategy": "QFedAvg",
        "data": {"source": "synthetic", "clients": 3},
        "client.batch_size": 100,
    },
    "SCAFFOLD": {"client.method": "SCAFFOLD", "rounds": 3, "server.clients_per_round": 2},
    "callbacks": {
        "rounds": 3,
        "client.callbacks": [{"name": f"{CODE}:Tiring"}],
        "server.callbacks": [{"name": "KeepBest", "monitor": "validation_loss", "mode": "max"}],
        "server.evaluate_every": 1,
        "data.validation_fraction": 0.2,
    },
    "FedNova": {"client.method": "FedNova"},
    "FedDyn": {"client.method": "FedDyn", "rounds": 3, "server.clients_per_round": 2},
    "reported numbers and a global score": {"client.method": f"{REPORTING}:Reporting"},
    "FedEM": {"client.method": "FedEM"},
    "FedPer": {"client.method": "FedPer"},
    "FedBN": {"client.method": "FedBN"} | NORMALISED,
    "FineTune": {"client.method": "FineTune"},
}


def assert_same_model(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_the_model_and_the_scores_are_the_simulations(case, post, simulate):
    federation = post(CASES[case])
    deployed, simulated = federation.deploy(), simulate(experiment(CASES[case]))
    assert_same_model(deployed, simulated)
    for key in ("train_examples", "test_examples", "train_loss", "test_loss", "test_accuracy"):
        assert deployed.summary[key] == pytest.approx(simulated.summary[key], abs=1e-5)
    for key in ("validation_loss", "test_f1", "class_accuracy"):
        assert deployed.summary[key] == pytest.approx(simulated.summary[key], abs=1e-5)
    pd.testing.assert_frame_equal(deployed.clients, simulated.clients, atol=1e-5)
    assert list(deployed.statistics) == list(simulated.statistics)
    added = (
        run.rounds.filter(regex="^client_|^global_.*(loss|accuracy)")
        for run in (deployed, simulated)
    )
    pd.testing.assert_frame_equal(*added, atol=1e-5)

    kept = load_file(
        federation.site(federation.names[1])
        / "runs"
        / deployed.summary["deployed"]
        / "model.safetensors"
    )
    own_file = simulated.path / "clients.safetensors"
    own = load_file(own_file) if own_file.exists() else {}
    expected = simulated.state_dict() | {n[2:]: t for n, t in own.items() if n.startswith("1/")}
    torch.testing.assert_close(kept, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("level", ["sample", "local", "client"])
def test_epsilon_is_the_simulations_and_the_noise_has_its_spread(level, post, simulate):
    privacy = {"level": level, "epsilon": 4.0, "clip": 0.5}
    settings = {"privacy": privacy, "model": f"{CODE}:Idle", "data.test_fraction": 0.0}
    federation = post(settings)
    deployed, simulated = federation.deploy(), simulate(experiment(settings))
    assert deployed.summary["epsilon"] == simulated.summary["epsilon"] == pytest.approx(4, abs=0.04)
    assert deployed.summary["privacy"]["secure"]

    header = json.loads((simulated.path / "ledger.jsonl").read_text().splitlines()[0])
    sigmas, sizes = np.array(header["noise_multipliers"]), np.array([20, 30, 50])
    variance = {
        "sample": ((sizes / 100 * 0.05 * sigmas * 0.5 / 8) ** 2 * np.round(sizes / 8)).sum(),
        "local": ((sigmas * 2 * 0.5 / 3) ** 2).sum(),
        "client": (sigmas[0] * 0.5 / 3) ** 2,
    }[level]
    noise = deployed.state_dict()["idle"]
    assert float(noise.std()) == pytest.approx((2 * variance) ** 0.5, rel=0.03)
    # Nobody can subtract it by knowing the seed.
    assert abs(np.corrcoef(noise, simulated.state_dict()["idle"])[0, 1]) < 0.05


@pytest.mark.parametrize("level", ["sample", "local", "client"])
def test_clipping_alone_gives_the_simulations_model(level, post, simulate):
    """A batch takes every row, so nothing is left to chance."""
    privacy = {"level": level, "noise_multiplier": 0.0, "clip": 0.01}
    settings = {"privacy": privacy, "client.batch_size": 50, "client.method": "FedPer"}
    assert_same_model(post(settings).deploy(), simulate(experiment(settings)))


def test_correlated_noise_has_the_simulations_epsilon(post, simulate):
    privacy = {"level": "client", "epsilon": 4.0, "noise": "correlated"}
    settings = {"privacy": privacy, "server.clients_per_round": 1, "rounds": 4}
    deployed, simulated = post(settings).deploy(), simulate(experiment(settings))
    assert deployed.summary["epsilon"] == simulated.summary["epsilon"] == pytest.approx(4, abs=0.04)
    assert (deployed.path / "checkpoint/release.safetensors").exists()


def test_hospitals_read_their_own_files_and_the_server_its_test_file(post, simulate, heart):
    files = {n: heart / f"processed.{n}.data" for n in ("hungarian", "va")}
    data = {
        "data.source": str(heart / "processed.[hv]*.data"),
        "data.test": str(heart / "processed.cleveland.data"),
    }
    given = fedsim.Experiment.load(HEART, {"rounds": 2, "data.validation_fraction": 0.2, **data})
    simulated = simulate(given)
    # With a schema and the sites' names, nothing else is read.
    blind = {"data.source": "/nowhere/*.csv", "data.schema": str(simulated.path / "schema.json")}
    deployed = post(given.updated(blind), data=files, sites=list(files)).deploy()
    assert_same_model(deployed, simulated)
    assert deployed.summary["test_examples"] == 303
    assert deployed.summary["test_auc"] == pytest.approx(simulated.summary["test_auc"], abs=1e-4)
    assert deployed.clients["client"].tolist() == ["hungarian", "va"]
    assert list(deployed.classes) == ["client"]


def test_a_schema_alone_describes_a_regression(post, simulate, tmp_path):
    files = {name: tmp_path / f"{name}.csv" for name in "ab"}
    for seed, file in enumerate(files.values()):
        values = np.random.default_rng(seed).normal(size=(20, 3))
        pd.DataFrame(values, columns=["u", "v", "y"]).to_csv(file, index=False)
    data = {"source": str(tmp_path / "*.csv"), "label": "y", "test_fraction": 0.0}
    simulated = simulate(given := experiment({"data": data, "rounds": 1}))
    blind = given.updated({"data.schema": str(simulated.path / "schema.json")})
    assert_same_model(post(blind, data=files, sites=list(files)).deploy(), simulated)


def test_a_hospital_alone_holds_out_the_rows_that_the_simulation_does(post, simulate, heart):
    files = {file.stem: file for file in sorted(heart.glob("processed.*.data"))}
    settings = {"data.source": str(heart / "processed.*.data"), "rounds": 1}
    given = fedsim.Experiment.load(HEART, settings | {"data.validation_fraction": 0.1})
    deployed, simulated = post(given, data=files).deploy(), simulate(given)
    assert_same_model(deployed, simulated)
    pd.testing.assert_frame_equal(deployed.clients, simulated.clients, atol=1e-4)
