"""Experiments on the files of inputs.py, and what is kept of their results.

Only public names are used, so that this runs on any release. Add cases, but never change one.
"""

import contextlib
import io
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import fedsim
from fedsim.callbacks import EarlyStopping
from fedsim.cli import main

FORMAT_1 = Path(__file__).with_name("format_1")

SITES = {"source": "sites.npz", "test": "test.npz"}
POOLED = {"source": "pooled.npz", "test": "test.npz", "clients": 6}
OWN = {"source": "own_code.py:pooled", "test": "own_code.py:held_out", "clients": 3}
IMAGES = {"source": "images.npz", "clients": 3}
HELD_OUT = {"source": "sites.npz", "validation_fraction": 0.2}
WITH_SCHEMA = {"source": "visits", "schema": "schema.json"}
ADAPTIVE = {"level": "client", "epsilon": 8.0, "clip": "adaptive", "count_noise": 4.0}
SOME = {"server.clients_per_round": 2}

# Each is stopped after two of its four rounds, but for the first.
STORED = {
    "finished": {"client.method": "FedPer", "model": {"name": "mlp", "hidden": [2]}},
    "fedadam": {"server.strategy": "FedAdam", **SOME},
    "server-adam": {"server.optimizer": "adam", "server.callbacks": ["KeepBest"], "data": HELD_OUT},
    "scaffold": {"client.method": "SCAFFOLD", **SOME},
    "sample": {"privacy": {"level": "sample", "epsilon": 3.0}, "data": HELD_OUT, **SOME},
    "client": {"privacy": ADAPTIVE, "data": HELD_OUT, **SOME},
    "local": {"privacy": {"level": "local", "epsilon": 8.0, "clip": 0.1}, **SOME},
    "table": {"data": {"source": "visits", "label": "outcome"}},
    "private-table": {"data": WITH_SCHEMA, "privacy": {"level": "sample", "epsilon": 3.0}},
}
# Killed while its third round trained, so its ledger is ahead of its checkpoint.
KILLED = {"privacy": {"level": "sample", "epsilon": 3.0, "secure": True}}
COMPARED = {"data": {"source": "sites.npz"}, "privacy": {"level": "sample", "epsilon": 3.0}}
DEPLOYED = {
    "data": WITH_SCHEMA,
    "model": {"name": "mlp", "hidden": [2]},
    "client.method": "FedPer",
    "privacy": {"level": "sample", "epsilon": 3.0},
}
DEPLOYED_AT = ("east", "west")

# None holds out rows: which rows a new run holds out is not promised.
SEEDED = {
    "loop": {"engine": "loop", "seed": 7},
    "iid": {"data": POOLED, **SOME},
    "dirichlet": {"data": POOLED | {"partition": "dirichlet"}, "client.epochs": 2},
    "shards": {"data": POOLED | {"partition": "shards"}, "server.strategy": "FedMedian"},
    "quantity": {"data": POOLED | {"partition": "quantity"}, "client.optimizer": "adam"},
    "flower partitioner": {"data": POOLED | {"partition": "own_code.py:partitioner"}},
    "synthetic": {"data": {"source": "synthetic", "clients": 3, "test_fraction": 0.0}},
    "images": {"data": IMAGES | {"augment": ["crop", "flip"], "normalize": True}},
    "resnet": {"data": IMAGES, "model": {"name": "resnet20", "num_layer_groups": 1}, "rounds": 1},
    "table": {"data": {"source": "visits", "label": "outcome", "test": "test.csv"}},
    "schema": {"data": WITH_SCHEMA | {"test": "test.csv"}},
    "function": {"data": OWN | {"validation": "own_code.py:held_out"}},
    "streams": {"data": {"source": "own_code.py:streams"}},
    "lazy": {"data": {"source": "own_code.py:lazy"}},
    "faults": {"data": POOLED, "faults": {"dropout": 0.3, "hostile": 0.4, "scale": -1.0}},
    "own code": {
        "engine": "loop",  # draws inside a model repeat only within an engine
        "model": "own_code.py:Noisy",
        "client.method": "own_code.py:Shifted",
        "server.strategy": "own_code.py:Jittered",
        "server.callbacks": ["own_code.py:Nudge"],
    },
    "fedprox": {"server.strategy": {"name": "FedProx", "proximal_mu": 0.5}},
    "fedyogi": {"server.strategy": "FedYogi", "client.schedule": "cosine"},
    "fedem": {"client.method": {"name": "FedEM", "components": 2}},
    "fine-tune": {"client.method": "FineTune"},
    "sample": {"privacy": {"level": "sample", "epsilon": 3.0}, **SOME},
    "microbatches": {"privacy": {"level": "sample", "noise_multiplier": 1.0, "microbatch_size": 3}},
    "client": {"privacy": ADAPTIVE, "data": POOLED, **SOME},
    "local": {"privacy": {"level": "local", "noise_multiplier": 0.5, "clip": 0.1}},
    "alone": {"baseline": "alone"},
    "pooled": {"baseline": "pooled"},
}


def experiment(settings):
    """From a file in the working folder, beside the inputs."""
    base = fedsim.Experiment(
        rounds=4,
        device="cpu",
        data=SITES,
        model="linear",
        client={"batch_size": 8},
        server={"evaluate_every": 2},
    )
    whole = {key: value for key, value in settings.items() if key == "data"}
    made = fedsim.Experiment(**base.model_dump(exclude_unset=True) | whole).updated(settings)
    Path("experiment.toml").write_text(made.to_toml())
    return fedsim.Experiment.load("experiment.toml")


def command(*arguments):
    """What `fedsim` prints."""
    printed = io.TextIOWrapper(io.BytesIO(), write_through=True)
    with contextlib.redirect_stdout(printed), pytest.raises(SystemExit) as end:
        main([str(argument) for argument in arguments])
    assert end.value.code == 0
    return printed.buffer.getvalue().decode()


def predictions(folder):
    new = "new.csv" if (folder / "schema.json").exists() else "new.npz"
    client = ["--client", "north"] * (folder / "clients.safetensors").exists()
    lines = command("predict", folder, new, *client).splitlines()
    return [float(line.rpartition(",")[2]) for line in lines[1:]]


def result(run):
    """The model by twenty of its values and its sum, and what the run reported."""
    state = run.state_dict()
    values = torch.cat([state[name].double().flatten() for name in sorted(state)])
    return {
        "model": [*values[:: -(-len(values) // 20)].tolist(), values.mean().item()],
        "rounds": run.summary["rounds"],
        "train_loss": run.rounds["train_loss"].dropna().tolist(),
        "test_loss": run.summary["test_loss"],
        "test_examples": run.clients["test_examples"].tolist(),
        "epsilon": run.summary["epsilon"],
    }


def ledger(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def learner_epoch(load=None, save=None):
    """One more epoch of a Learner with all that its checkpoint can hold. Returns its parameters."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loss = nn.CrossEntropyLoss(reduction="none")
    learner = fedsim.Learner(model, loss, None, "cpu", optimizer, lr_scheduler=scheduler)
    if load:
        learner.load_checkpoint(load)
    batches = [(torch.rand(8, 4), torch.arange(8) % 3)] * 2
    (row,) = learner.fit(batches, validation=batches, callbacks=[EarlyStopping()], verbose=False)
    if save:
        learner.save_checkpoint(save)
    return {"epoch": row["epoch"], "model": learner.get_param_tensor().tolist()}


def recorded(name):
    return json.loads((FORMAT_1 / f"{name}.json").read_text())


def assert_same(found, expected):
    """To rounding. An epsilon is a bound, which the accountant gives to within 2%."""
    for key, value in expected.items():
        tolerance = {"rel": 0.02} if key == "epsilon" and value else {"abs": 1e-5}
        assert found[key] == pytest.approx(value, **tolerance), key
