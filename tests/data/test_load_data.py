"""`fedsim.load_data` and `fedsim data`, and the least size of a client."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import fedsim
from fedsim.errors import InputError
from tests.cli.commands import status_of
from tests.support import datasets

SKEWED = {"source": "digits", "clients": 40, "partition": "dirichlet", "alpha": 0.02}


def load(seed=0, **data):
    return fedsim.load_data(fedsim.Experiment(seed=seed, data=SKEWED | data), verbose=False)


def test_it_is_what_a_run_trains_and_scores_on(tmp_path, no_report):
    settings = {"rounds": 2, "seed": 3, "engine": "loop", "model": "linear"}
    data = SKEWED | {"clients": 5, "min_examples": 9, "normalize": True, "validation_fraction": 0.1}
    experiment = fedsim.Experiment(**settings, data=data)
    run = fedsim.simulate(experiment, out=tmp_path / "run", verbose=False)
    data = fedsim.load_data(experiment, verbose=False)

    assert data.table.filter(like="class/").equals(run.classes.drop(columns="client"))
    assert [len(rows) for rows in data.test.clients] == list(run.clients["test_examples"])
    x, y = next(iter(DataLoader(data.validation, batch_size=1000)))
    accuracy = (run.model()(x).argmax(1) == y).float().mean()
    assert accuracy.item() == pytest.approx(run.summary["validation_accuracy"])

    objects = {"clients": data.clients, "test": data.test}
    again = fedsim.simulate(fedsim.Experiment(**settings), **objects, out=tmp_path / "again")
    assert again.summary["train_examples"] == len(data.train) == run.summary["train_examples"]
    assert again.summary["test_accuracy"] == pytest.approx(run.summary["test_accuracy"], abs=0.03)


@pytest.mark.parametrize("partition", ["dirichlet", "quantity"])
def test_min_examples_moves_only_the_rows_that_it_must(partition, caplog):
    before = load(partition=partition, test_fraction=0.0)
    empty = (before.table["examples"] == 0).sum()
    assert (
        f"{empty} of the 40 clients have no rows to train on. They still take places" in caplog.text
    )
    caplog.clear()

    after = load(partition=partition, test_fraction=0.0, min_examples=12).table
    sizes, classes = before.table["examples"], before.table.filter(like="class/")
    assert after["examples"].min() == 12 and not caplog.text
    assert after.filter(like="class/").sum().equals(classes.sum())
    assert (after.filter(like="class/") - classes).clip(0).sum(axis=None) == (12 - sizes).clip(
        0
    ).sum()
    held = (after.filter(like="class/")[sizes == 0] > 0).sum(axis=1).mean()
    assert held < 2.5 if partition == "dirichlet" else held > 5  # the skew is kept


def test_min_examples_counts_the_rows_that_are_left_to_train_on():
    table = load(min_examples=20, validation_fraction=0.2).table
    assert table["examples"].min() == 20 and table.iloc[:, 1:4].sum(axis=None) == 1797


def test_a_least_size_that_cannot_be_had_is_refused():
    with pytest.raises(InputError, match="40 clients with 40 rows each need 1,600"):
        load(min_examples=40)
    experiment = fedsim.Experiment(data={"min_examples": 10})
    with pytest.raises(InputError, match="1 of the 2 clients have fewer than 10"):
        fedsim.load_data(experiment, clients=datasets([5, 50]))


def test_the_datas_own_seed_fixes_the_split():
    fixed = fedsim.Experiment(seed=5, data=SKEWED | {"seed": 1})
    assert fedsim.load_data(fixed).table.equals(load(seed=1).table)
    assert not load(seed=5).table.equals(load(seed=1).table)


def test_a_large_population_is_made_only_as_it_is_read():
    source = {"source": "synthetic", "clients": 100_000, "synthetic": {"rows": 10}}
    data = fedsim.load_data(fedsim.Experiment(data=source), verbose=False)
    assert len(data.clients) == len(data.table) == 100_000 and len(data.clients[-2:]) == 2
    assert len(rows := list(data.clients[-1])) == data.table["examples"].iloc[-1]
    assert rows[0][0].shape == (60,) and torch.equal(rows[-1][0], data.train[-1][0])
    assert (
        "Of 100,000 clients" in data._repr_html_() and data.plot().get_ylabel() == "training rows"
    )
    plt.close("all")


def test_the_command_prints_and_draws_who_holds_what(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = {
        "site": ["=north"] * 6 + ["<b>south"] * 4,
        "age": np.arange(10.0),
        "ill": [*"yyyynnnnny"],
    }
    pd.DataFrame(rows).to_csv("rows.csv", index=False)
    keys = 'source = "rows.csv", label = "ill", client_column = "site", test_fraction = 0.0'
    (tmp_path / "exp.toml").write_text(f"data = {{ {keys} }}")

    assert status_of("data", "exp.toml") == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == ["Client", "Training", "Classes", "#n", "#y"]
    assert ["=north", "6", "2", "2", "4"] in lines and ["<b>south", "4", "2", "3", "1"] in lines
    folder = tmp_path / "runs/exp-data"
    assert "'=north,6,0,0,2,4" in (folder / "clients.csv").read_text()
    assert "<b>" not in (folder / "report.html").read_text()
    assert (folder / "figures/classes-by-client.pdf").exists()
    assert status_of("data", "exp.toml", "--out", str(folder)) == 2
