"""What each stored file holds, by the version of its format. Users keep these files for years.

If a test here fails, stored runs may no longer load or resume. Undo the change; or raise that
file's FORMAT, keep the old format readable, and add an entry here. Never edit a released entry,
except to add a key or column whose absence the readers allow for.
"""

import csv
import json
import re
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch import nn
from torch.utils.data import TensorDataset

import fedsim
from fedsim.callbacks import EarlyStopping
from fedsim.storage import load_state

SUMMARY = {
    1: """format status message rounds clients failed_clients train_examples test_examples
    scored_clients
    is_personal has_local_layers kept_round input_shape target target.kind target.outputs
    target.classes target.shift target.scale parameters trainable_parameters tied engine device
    train_loss test_loss test_accuracy test_auc test_f1 validation_loss validation_accuracy
    validation_auc validation_f1 class_accuracy class_accuracy.0 class_accuracy.1 class_accuracy.2
    epsilon delta privacy privacy.level privacy.noise_multiplier privacy.secure privacy.guarantee
    seconds versions versions.fedsim versions.python versions.torch versions.flwr versions.numpy"""
}
# By the summary's format. CSV files have these columns, and tensor files these names.
RUN_FILES = {
    1: {
        "rounds.csv": """round clients train_loss test_loss test_accuracy test_auc test_f1 epsilon
        seconds examples failed dropped pseudo_gradient_norm validation_loss validation_accuracy
        validation_auc validation_f1 clip clipped_share signal_to_noise bytes_up bytes_down
        simulated_seconds""",
        "clients.csv": """client examples rounds test_examples test_loss test_accuracy test_auc
        test_f1 epsilon hostile""",
        "classes.csv": "client class/0 class/1 class/2",
        "model.safetensors": "0.bias 0.weight 1.bias 1.weight constant",
        "clients.safetensors": "0/1.bias 0/1.weight 1/1.bias 1/1.weight",
    }
}
LEDGER = {1: ["format level secure sample_rates noise_multipliers", *["round accounts steps"] * 2]}
# To a depth of two. tests/released holds format 1, and test_checkpoint.py its migration.
CHECKPOINT = {
    2: """identity identity.settings identity.contents identity.arithmetic identity.data_rules
    progress progress.round progress.seconds progress.train_loss progress.setbacks
    progress.noise_only progress.failures progress.has_trained progress.chunk_bytes
    progress.failed_clients progress.first_failure
    tables tables.rounds.csv tables.statistics.csv
    server server.parameters server.buffers server.method server.rounds_trained server.strategy
    privacy privacy.clip privacy.calibrated_for privacy.noise_multipliers privacy.steps
    clients clients.each clients.clients clients.rows
    callbacks callbacks.is_stopping callbacks.callbacks callbacks.on_device"""
}
# What resuming compares. A changed digest, default or key would refuse every stored run.
CONTENTS = {
    2: {
        "the data": "270d7baed099aa178466d2bfd851805953c319720576bccaa8d0c2ef4579044a",
        "the weighting of rows": None,
        "the model's layout or frozen parameters": (
            "9c3b0c446f84941437831c7dbc097576e5739f8c5a6be1ea8c34564e1e197a96"
        ),
        "the strategy's class": "FedAvgM",
    }
}
SETTINGS = {
    2: """seed=0 rounds=2 device=cpu engine=loop chunk_megabytes=128 data.source=<python>
    data.normalize=False data.clients=2 data.partition=natural data.alpha=0.5
    data.shards_per_client=2 data.test_fraction=0.2 data.validation_fraction=0.2
    model.name=<python> client.epochs=1 client.batch_size=8 client.optimizer.name=sgd
    client.optimizer.lr=0.05 client.optimizer.momentum=0.0 client.optimizer.dampening=0.0
    client.optimizer.nesterov=False client.optimizer.weight_decay=0.0 client.method.name=FedPer
    client.method.local=[] server.strategy.name=FedAvgM server.strategy.server_learning_rate=1.0
    server.strategy.server_momentum=0.9 server.clients_per_round=2 server.evaluate_every=10
    server.callbacks.0.name=<python> server.callbacks.0.class=EarlyStopping faults.dropout=0.0
    faults.hostile=0.5 faults.attack=scale faults.scale=-10.0 privacy.level=local
    privacy.noise_multiplier=5.0 privacy.delta=1e-05 privacy.clip=1.0 privacy.microbatch_size=1
    privacy.secure=False"""
}
COMPARISON = {
    2: {
        "comparison.json": "format seeds arms data_rules reference target is_regression trial_seed",
        "arms": """name treatment variant folder reference unshared settings contents named space
        budget trials winner""",
        "comparison.csv": """arm epsilon test_accuracy test_accuracy_low test_accuracy_high
        test_auc test_auc_low test_auc_high test_f1 test_f1_low test_f1_high accuracy_lost
        accuracy_lost_low accuracy_lost_high reference paired worst_tenth worst_tenth_low
        worst_tenth_high test_loss level delta noise_multiplier rounds seeds status folder
        failed vary/client.batch_size""",
    }
}
COMPARISON[3] = COMPARISON[2] | {"comparison.json": COMPARISON[2]["comparison.json"] + " metric"}


def keys(table):
    """To a depth of two."""
    inner = {key: value for key, value in table.items() if isinstance(value, dict)}
    return {*table, *(f"{key}.{name}" for key, value in inner.items() for name in value)}


def header(file):
    with file.open(newline="") as opened:
        return next(csv.reader(opened))


def tensors(file):
    with safe_open(file, "pt") as opened:
        names = opened.keys()
        return {name: opened.get_tensor(name) for name in names}, opened.metadata()


def model():
    layers = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 3))
    layers.register_buffer("constant", torch.ones(1))
    return layers


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    """Of one run, with nearly every part that a run can have."""
    experiment = fedsim.Experiment(
        rounds=2,
        device="cpu",
        engine="loop",
        data={"validation_fraction": 0.2},
        client={"method": "FedPer"},
        server={"strategy": {"name": "FedAvgM", "server_momentum": 0.9}},
        faults={"hostile": 0.5},
        privacy={"level": "local", "noise_multiplier": 5.0},
    )
    # Exact numbers, so that their digest is the same on any machine.
    client = TensorDataset(torch.arange(120.0).reshape(20, 6) / 128, torch.arange(20) % 3)
    with pytest.MonkeyPatch.context() as patch:  # drawing is slow
        patch.setattr("fedsim.results.report.write_report", lambda run: None)
        patch.setattr("fedsim.comparison.report.body", lambda comparison: [])
        return fedsim.compare(
            experiment,
            vary={"client.batch_size": [8]},
            seeds=1,
            model=model,
            clients=[client, client],
            callbacks=[EarlyStopping("epsilon", patience=5, mode="min")],
            out=tmp_path_factory.mktemp("comparison"),
            verbose=False,
        )


@pytest.fixture
def run(comparison):
    return comparison.runs["client.batch_size=8"][0]


def test_the_summary(run):
    assert keys(run.summary) == set(SUMMARY[run.summary["format"]].split())


def test_the_tables_and_models(run):
    for name, expected in RUN_FILES[run.summary["format"]].items():
        file = run.path / name
        found = header(file) if file.suffix == ".csv" else sorted(tensors(file)[0])
        assert found == expected.split(), name


def test_the_statistics(run):
    measures = ["min", "max", "mean", "std", *(f"percentile/{at}" for at in range(7))]
    of_a_layer = [f"{w}/{kind}/{m}" for w in "Wb" for kind in ("data", "grad") for m in measures]
    of_a_layer += ["W/sparsity/zeros", "Wb/sparsity/zeros"]
    expected = {1: ["round", *(f"model/{layer}/{key}" for layer in "*01" for key in of_a_layer)]}
    assert header(run.path / "statistics.csv") == expected[run.summary["format"]]


def test_the_ledger(run):
    lines = list(map(json.loads, (run.path / "ledger.jsonl").read_text().splitlines()))
    assert list(map(set, lines)) == [set(line.split()) for line in LEDGER[lines[0]["format"]]]


def test_the_checkpoint(run):
    file = run.path / "checkpoint/state.safetensors"
    version, saved = json.loads(tensors(file)[1]["fedsim"])["format"], load_state(file)
    identity, server = saved["identity"], saved["server"]
    assert keys(saved) == set(CHECKPOINT[version].split())
    assert list(server["buffers"]) == ["constant"]
    assert list(server["strategy"]) == ["tree", "tensors", "unsaved"]
    assert list(server["strategy"]["tensors"]) == ["0", "1"]
    assert sorted(saved["clients"]["clients"]) == [0, 1]
    assert set(saved["clients"]["rows"]) == {"1.bias", "1.weight"}
    assert identity["contents"] == CONTENTS[version]
    settings = {f"{key}={value}" for key, value in identity["settings"].items()}
    assert set(SETTINGS[version].split()) - settings == set()  # a new key needs no migration


def test_the_comparison(comparison, run):
    plan = json.loads((comparison.path / "comparison.json").read_text())
    expected = {name: text.split() for name, text in COMPARISON[plan["format"]].items()}
    assert list(plan) == expected["comparison.json"]
    assert list(plan["arms"][0]) == expected["arms"]
    assert header(comparison.path / "comparison.csv") == expected["comparison.csv"]
    assert run.path == comparison.path / "client.batch_size=8/seed-0"


def test_the_manual_names_each_key_and_column(comparison, run):
    for page, names in {
        "runs.md": [*run.summary, *run.rounds, *run.clients],
        "comparing.md": comparison.table,
    }.items():
        text = (Path(__file__).parents[2] / "docs" / page).read_text()
        patterns = [p.replace("KEY", "*") for p in re.findall(r"`([^`\n]+)`", text)]
        named = [name for name in names if not name.startswith("test_")]  # as `models.md` has them
        assert [name for name in named if not any(fnmatch(name, p) for p in patterns)] == []


def test_what_is_returned_has_only_these_public_names(comparison, run):
    def public(thing):
        return {name for name in dir(thing) if not name.startswith("_")}

    assert public(comparison) == {"path", "table", "runs", "scores", "rounds", "tuning", "plot"}
    tables = {"rounds", "statistics", "clients", "classes"}
    assert public(run) == tables | {
        "path",
        "summary",
        "settings",
        "is_complete",
        "model",
        "plot",
        "state_dict",
    }
