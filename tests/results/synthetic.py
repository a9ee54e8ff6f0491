"""Run folders with made-up but plausible contents."""

import json

import numpy as np
import pandas as pd
import tomli_w

DEVIATIONS = range(-3, 4)  # the seven percentiles lie this many deviations from a normal's mean


def rounds_table(rounds=20, evaluate_every=5):
    number = np.arange(1, rounds + 1)
    progress = 1 - np.exp(-4 * number / max(rounds, 1))
    scored = np.where((number % evaluate_every == 0) | (number == rounds), 1, np.nan)
    noise = np.random.default_rng(0).normal(0, 0.02, rounds)
    return pd.DataFrame(
        {
            "round": number,
            "clients": 10,
            "train_loss": 2.0 - 1.6 * progress + noise,
            "test_loss": (2.3 - 1.7 * progress) * scored,
            "test_accuracy": (0.1 + 0.7 * progress) * scored,
            "epsilon": np.nan,
            "seconds": 0.25,
            "examples": 600,
            "failed": 0,
            "pseudo_gradient_norm": 1.1 - progress,
            "validation_loss": np.nan,
            "validation_accuracy": np.nan,
        }
    )


def statistics_table(rounds=20, layers=("fc1", "fc2"), biases=True):
    number = np.arange(1, rounds + 1)
    random = np.random.default_rng(0)
    columns = {"round": number}
    for depth, layer in enumerate(["*", *layers], start=1):
        weight = 0.02 * depth * (1 + number / max(rounds, 1))
        gradient = 0.001 * depth * random.uniform(0.8, 1.2, rounds) / number**0.3
        bias = 0.5 if biases else np.nan
        deviations = {"W/data": weight, "W/grad": gradient}
        deviations |= {"b/data": bias * weight, "b/grad": bias * gradient}
        for tensor, std in deviations.items():
            values = {"min": -4 * std, "max": 4 * std, "mean": 0 * std, "std": std}
            values |= {f"percentile/{index}": z * std for index, z in enumerate(DEVIATIONS)}
            columns |= {f"model/{layer}/{tensor}/{key}": value for key, value in values.items()}
        for kind in ("W", "Wb"):
            columns[f"model/{layer}/{kind}/sparsity/zeros"] = np.zeros(rounds)
    return pd.DataFrame(columns)


def classes_table(clients=12, names=("cat", "dog", "owl")):
    random = np.random.default_rng(0)
    mixes = random.dirichlet([0.5] * len(names), clients)
    counts = random.multinomial(random.integers(20, 100, clients), mixes)
    table = pd.DataFrame(counts, columns=[f"class/{name}" for name in names])
    table.insert(0, "client", [str(client) for client in range(clients)])
    return table


def clients_table(clients=12, test_rows=10):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "client": [str(client) for client in range(clients)],
            "examples": 60,
            "rounds": 2,
            "test_examples": test_rows,
            "test_loss": 0.6,
            "test_accuracy": random.binomial(test_rows, random.beta(12, 3, clients)) / test_rows,
            "epsilon": np.nan,
        }
    )


def private_summary(epsilon):
    """The entries of a private run. Without an epsilon it clips alone."""
    privacy = {
        "level": "sample",
        "noise_multiplier": 1.1 if epsilon else 0.0,
        "secure": False,
        "guarantee": {"Protects": "One <i>example</i>.", "Against": "Everyone."},
    }
    return {"epsilon": epsilon, "delta": 1e-5 if epsilon else None, "privacy": privacy}


def write_run(folder, summary=None, **tables):
    """A finished run, but for the entries of `summary` and the tables given. None omits a table."""
    tables = {
        "rounds": rounds_table(),
        "statistics": statistics_table(),
        "classes": classes_table(),
        "clients": clients_table(),
    } | tables
    rounds, clients = len(tables["rounds"]), len(tables["classes"])
    summary = {
        "format": 1,
        "status": "finished",
        "message": None,
        "rounds": rounds,
        "clients": clients,
        "train_examples": 60_000,
        "test_examples": 10_000,
        "has_local_layers": False,
        "input_shape": [1, 28, 28],
        "target": {"kind": "class", "outputs": 3},
        "parameters": 199_210,
        "engine": "batched",
        "device": "cpu",
        "train_loss": 0.4312,
        "test_loss": 0.6311,
        "test_accuracy": 0.7872,
        **dict.fromkeys(["validation_loss", "validation_accuracy", "epsilon", "delta"]),
        "seconds": 25.0,
        "versions": {"fedsim": "0.1.0", "torch": "2.13.0"},
    } | (summary or {})
    settings = {
        "seed": 0,
        "rounds": max(rounds, 20),
        "data": {"source": "fashion-mnist", "clients": clients, "partition": "dirichlet"},
        "model": {"name": "mlp", "hidden": [200, 200]},
        "client": {"batch_size": 10, "optimizer": {"name": "sgd", "lr": 0.05, "nesterov": False}},
    }
    folder.mkdir(exist_ok=True)
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "experiment.toml").write_text(tomli_w.dumps(settings))
    for name, table in tables.items():
        if table is not None:
            missing = "nan" if name == "statistics" else ""
            table.to_csv(folder / f"{name}.csv", index=False, na_rep=missing)
    return folder
