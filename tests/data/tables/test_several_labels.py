"""Multi-label tables, from the files to predictions and a deployment's outline."""

import io
import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

import fedsim
from fedsim.deploy.outline import Outline
from fedsim.errors import InputError
from tests.cli.commands import status_of
from tests.data.tables.sample import inputs, labels, load, write

LABELS = ["cough", "fever", "rash"]
X = np.random.default_rng(0).normal(size=(120, 3)).round(3)
Y = X > [0, 0.5, -0.5]
SCHEMA = {
    "format": 2,
    "label": [
        {"name": "cough", "type": "category", "categories": ["0", "1"]},
        {"name": "fever", "type": "category", "categories": ["no", "yes"]},
        {"name": "rash", "type": "category", "categories": ["False", "True"]},
    ],
    "features": [{"name": name, "type": "number"} for name in "abc"],
}


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = {"cough": Y[:, 0].astype(int), "fever": np.where(Y[:, 1], "yes", "no"), "rash": Y[:, 2]}
    frame = pd.DataFrame(X, columns=list("abc")).assign(**flags)
    frame.to_csv("a.csv", index=False)
    write(Path("schema.json"), json.dumps(SCHEMA))
    return frame


@pytest.mark.parametrize(
    "data",
    [
        {"label": LABELS},
        {"label": [3, 4, -1]},
        {"label": LABELS, "positive": [1, "yes", True], "task": "multi-label"},
        {"label": None, "schema": "schema.json"},
        {"label": LABELS, "schema": "schema.json", "positive": [1, "yes", True]},
    ],
)
def test_each_column_is_a_label(table, data, caplog):
    caplog.set_level("INFO")
    found = load("a.csv", **data)
    assert (found.target.kind, found.target.classes) == ("labels", tuple(LABELS))
    assert labels(found).tolist() == Y.tolist() and inputs(found).shape == X.shape
    assert found.schema["format"] == 2 and "data.task" not in caplog.text


def test_a_row_that_lacks_one_label_is_left_out_and_counted(table, caplog):
    table.assign(fever=table.fever.where(table.index != 7)).to_csv("a.csv", index=False)
    assert labels(load("a.csv", label=LABELS)).tolist() == np.delete(Y, 7, axis=0).tolist()
    assert "a missing label, left out" in caplog.text and "line 9" in caplog.text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"label": []}, "at least one column"),
        ({"label": ["cough", "Cough"]}, "is there twice"),
        ({"label": ["cough", "a"]}, "'a' has .* data.positive"),
        ({"label": LABELS, "positive": [1]}, "'fever' has no label '1'"),
        ({"label": LABELS, "positive": [1, "yes", True, "x"]}, "no label column has 'x'"),
        ({"label": LABELS, "client_column": "rash"}, "'rash' is the label"),
        ({"label": LABELS, "drop": "rash"}, "'rash' is the label"),
        ({"label": LABELS, "types": {"rash": "number"}}, 'should be a "category"'),
        ({"label": LABELS[:2], "schema": "schema.json"}, "says otherwise"),
        ({"label": None, "schema": "schema.json", "positive": [0]}, "says otherwise"),
        ({"label": "rash", "task": "multi-label"}, "list their columns in data.label"),
    ],
)
def test_refusals(table, data, message):
    with pytest.raises(InputError, match=message):
        load("a.csv", **data)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 2', '"format": 1', 'needs "format": 2'),
        ('"no", "yes"', '"no", "yes", "high"', "'fever' is one of several labels"),
        ('"no", "yes"', '"no"', "json: label.1: a label needs at least two"),
    ],
)
def test_bad_schemas(table, old, new, message):
    write(Path("schema.json"), json.dumps(SCHEMA).replace(old, new))
    with pytest.raises(InputError, match=message):
        load("a.csv", label=None, schema="schema.json")


def test_a_private_run_predicts_the_labels_that_it_scored(table, capsys):
    table[:40].to_csv("test.csv", index=False)
    table[:40].drop(columns=LABELS).to_csv("new.csv", index=False)
    table[40:].to_csv("a.csv", index=False)
    experiment = fedsim.Experiment(
        rounds=3,
        data={"source": "a.csv", "test": "test.csv", "schema": "schema.json", "clients": 2},
        model={"name": "linear"},
        client={"batch_size": 20, "optimizer": {"lr": 1.0}},
        privacy={"level": "sample", "noise_multiplier": 1.0, "delta": 1e-5},
    )
    run = fedsim.simulate(experiment, out="run", verbose=False)
    capsys.readouterr()
    assert status_of("predict", "run", "new.csv") == 0
    found = pd.read_csv(io.StringIO(capsys.readouterr().out))
    predicted = found[[f"probability/{name}" for name in LABELS]].to_numpy() > 0.5
    assert [json.loads(cell) for cell in found.prediction] == [
        np.array(LABELS)[row].tolist() for row in predicted
    ]
    assert run.summary["test_f1"] == pytest.approx(f1_score(Y[:40], predicted, average="macro"))


def test_an_outline_from_the_schema_alone_fits_a_sites_table(table):
    write(Path("a.toml"), '[data]\nschema = "schema.json"\n')
    places = ["--host", "127.0.0.1", "--site", "north", "--site", "south", "--out", "out"]
    assert status_of("deploy", "init", "a.toml", *places) == 0
    outline = Outline.read(next(Path("out").rglob("outline.json")).parent)
    assert (outline.label.shape, outline.target.classes) == ((3,), tuple(LABELS))
    outline.check(load("a.csv", label=None, schema="schema.json"), "a.csv")


@pytest.mark.parametrize(
    ("names", "is_one_hot", "label", "is_offered"),
    [
        (["label_a", "label_b", "label_c"], False, ["label_a", "label_b", "label_c"], False),
        (["y1", "y2", "y3"], False, ["y1", "y2", "y3"], False),
        (LABELS, False, "rash", True),
        (["class_a", "class_b", "class_c"], True, "class_c", False),
    ],
)
def test_init(table, names, is_one_hot, label, is_offered):
    flags = np.eye(3)[X.argmax(axis=1)] if is_one_hot else Y
    table[list("abc")].join(pd.DataFrame(flags.astype(int), columns=names)).to_csv("b.csv")
    assert status_of("init", "b.csv") == 0
    text = Path("b.toml").read_text()
    assert tomllib.loads(text)["data"]["label"] == label
    assert (f"# label = {json.dumps(names)}" in text) == is_offered
