"""From tables to inputs, targets and clients, and the schema that says how."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fedsim import Experiment
from fedsim.data.partitioning.hold_out import HoldOut
from fedsim.errors import InputError
from tests.data.tables.sample import HEADER, features, inputs, labels, load, rows, write

ROOT = Path(__file__).parents[3]


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "a.csv", [HEADER, *rows(60)])


def test_inputs_are_scikit_learns_fitted_on_the_training_rows(file):
    found = load(file, seed=2, client_column="site", test_fraction=0.3)
    frame = pd.read_csv(file, parse_dates=["seen on"])
    frame["seen on"] = (frame["seen on"] - pd.Timestamp(0)).dt.days
    train = frame.iloc[found.train.rows]
    assert 5 in found.train.rows and 30 < len(train) < 54

    def encoded(name, encoder):
        return np.nan_to_num(encoder.fit(train[[name]]).transform(frame[[name]]))

    expected = [
        encoded("body mass", StandardScaler()),
        encoded("change", StandardScaler()),
        frame[["change"]].isna(),
        encoded("ward", OneHotEncoder(sparse_output=False)),
        encoded("seen on", StandardScaler()),
    ]
    np.testing.assert_allclose(inputs(found), np.hstack(expected), atol=1e-5)
    assert labels(found).tolist() == (frame["outcome"] == "yes").tolist()
    assert set(frame["site"][found.train.rows_of(1)]) == {"Süd"}


def test_held_out_rows_leave_no_trace_in_the_schema(file, monkeypatch):
    monkeypatch.setattr(HoldOut, "_by_content", lambda *_: None)  # so that edited rows stay out
    found, table = load(file, test_fraction=0.3, clients=2), rows(60)
    for row in found.test.rows:
        table[row][1:4] = "99999", "", "Secret"
    other = load(write(file, [HEADER, *table]), test_fraction=0.3, clients=2)
    assert features(other) == features(found)
    assert "Secret" not in json.dumps(other.schema)


def test_a_number_to_predict_is_standardised_by_the_training_rows(file):
    found = load(file, label="body mass", test_fraction=0.3, partition="dirichlet", clients=3)
    mass, target = pd.read_csv(file)["body mass"].to_numpy(), found.target
    train = mass[found.train.rows]
    assert (target.kind, labels(found).dtype) == ("number", torch.float32)
    assert (target.shift, target.scale) == pytest.approx((train.mean(), train.std()))
    np.testing.assert_allclose(labels(found) * target.scale + target.shift, mass[:, None], 1e-6)


@pytest.mark.parametrize(
    ("values", "keys", "classes", "first"),
    [
        (["10", "2", "2.0", "-1"], {}, ("-1", "2", "10"), [2, 1, 1, 0]),
        (["007", "010"], {}, ("007", "010"), [0, 1]),
        (["True", "False"], {"positive": False}, ("True", "False"), [0, 1]),
        (["0", "1", "2"], {"positive": [1, 2.0]}, ("0", "1 or 2"), [0, 1, 1]),
        (["None", "Mild"], {}, ("Mild", "None"), [1, 0]),
        (["1", "3"], {"types": {"outcome": "number"}}, (), [[-1], [1]]),
    ],
)
def test_kinds_of_label(values, keys, classes, first, tmp_path):
    table = [["x", "outcome"], *([str(n), value] for n, value in enumerate(values * 6))]
    found = load(write(tmp_path / "a.csv", table), **keys)
    assert found.target.classes == classes
    assert labels(found)[: len(first)].tolist() == first


def test_identifiers_and_free_text_make_no_features(tmp_path):
    count = np.arange(600)
    frame = pd.DataFrame({"PatientID": count * 7, "paid": count * 3, "outcome": count % 2})
    frame["name"] = [f"P{n}" for n in count]
    frame["remark"] = [f"was seen again on day {n % 9}" if n % 4 == 0 else "NA" for n in count]
    frame["town"] = [f"town {n % 150}" for n in count]
    frame["country"], frame["unused"] = "NZ", None
    frame.to_csv(file := tmp_path / "a.csv")
    found = load(file)
    assert list(features(found)) == ["paid", "town"]
    assert inputs(found).shape == (600, 101)
    assert found.schema["read"]["columns_left_out"] == {
        **dict.fromkeys(["unnamed 0", "PatientID", "name", "remark"], "an identifier or free text"),
        "unused": "empty",
        "country": "the same in every training row",
    }
    assert "PatientID" in features(load(file, types={"patient id": "number"}))


def test_dropping_and_weighing(tmp_path, caplog):
    table = rows()
    table[1][5], table[2][0] = "NA", ""
    file = write(tmp_path / "a.csv", [HEADER, *table])
    keys = {"client_column": 0, "weight_column": "body mass", "drop": ["ward", -2]}
    found = load(file, drop_incomplete=True, **keys)
    assert list(features(found)) == ["change"]
    kept = [float(row[1]) for at, row in enumerate(table) if at not in (1, 2, 5)]
    assert found.train.weights.tolist() == pytest.approx(kept)
    for what, line in (("no label,", 3), ("no client,", 4), ("Incomplete rows,", 7)):
        assert f"{what} left out: {file}, line {line}." in caplog.text
    with pytest.raises(InputError, match=r"line \d+: the weight in 'change' is -"):
        load(file, weight_column="change")


def test_a_file_for_each_client_with_held_out_files(tmp_path):
    for name, count in {"site 10": 8, "site 2": 12, "test": 5, "held/site 10": 4}.items():
        write(tmp_path / "a [b]" / f"{name}.csv", [HEADER, *rows(count, seed=count)])
    folder = tmp_path / "a [b]"
    found = load(folder / "*.csv", test=folder / "test.csv")
    assert found.client_names == ("site 2", "site 10")
    assert (found.train.sizes.tolist(), found.test.sizes.sum()) == ([12, 8], 5)
    assert load(folder).fingerprint == found.fingerprint
    with pytest.raises(InputError, match="Name them by a glob"):
        load(write(tmp_path / "deep/a/data.csv", [HEADER, *rows()]).parents[1])
    found = load(folder / "site*", validation=folder / "held")
    assert found.validation.sizes.tolist() == [0, 4]
    found = load(folder / "**" / "site 10.csv")
    assert found.client_names == ("held", ".")


def test_test_rows_go_to_the_client_that_they_name(file, tmp_path, caplog):
    table = [[site, *row[1:]] for site, row in zip(["SÜD"] * 3 + ["Ost"], rows(), strict=False)]
    found = load(file, client_column="site", test=write(tmp_path / "t.csv", [HEADER, *table]))
    assert (found.test.sizes.tolist(), len(found.test.rows)) == ([0, 3], 4)
    assert "line 5 ('Ost')" in caplog.text


def test_only_test_rows_that_name_no_client_are_dealt_out(file, tmp_path, caplog):
    caplog.set_level("INFO")
    write(tmp_path / "held/a.csv", [HEADER, *(["Ost", *row[1:]] for row in rows(4))])
    found = load(file, client_column="site", test=tmp_path / "held")
    assert (found.test.sizes.tolist(), len(found.test.rows)) == ([0, 0], 4)
    assert "do not train, scored only overall: 4" in caplog.text and "dealt" not in caplog.text
    write(tmp_path / "held/b.csv", [row[1:] for row in [HEADER, *rows(6)]])
    found = load(file, client_column="site", test=tmp_path / "held")
    assert (found.test.sizes.sum(), len(found.test.rows)) == (6, 10)
    assert "dealt out for per-client figures: 6." in caplog.text


def test_test_labels_that_training_never_saw(file, tmp_path, caplog):
    table = rows()
    table[3][5] = "maybe"
    found = load(file, test=write(tmp_path / "t.csv", [HEADER, *table]))
    assert (found.target.classes, len(found.test.rows)) == (("no", "yes"), 23)
    assert "t.csv, line 5 ('maybe')" in caplog.text
    table[4][5] = "maybe"
    with pytest.raises(InputError, match="2 of 24 rows have labels that training lacks"):
        load(file, test=write(tmp_path / "t.csv", [HEADER, *table]))
    dotted = write(tmp_path / "t.csv", [HEADER, *([*row[:5], f"{row[5]}."] for row in rows())])
    for keys in ({}, {"positive": "yes"}):
        with pytest.raises(InputError, match=r"'no\.', 'yes\.', where training has 'no', 'yes'"):
            load(file, test=dotted, **keys)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: row[:3] + row[4:], "c.csv lacks the column 'ward'"),
        (lambda row: [*row, row[1][:2]], "c.csv has columns that other files lack: 'bo'"),
        (lambda row: [row[0], re.sub(r".*\d", "low", row[1]), *row[2:]], "c.csv, line 2: 'body m"),
    ],
)
def test_a_client_file_with_other_columns(change, message, tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.csv", [HEADER, *rows()])
    write(tmp_path / "c.csv", list(map(change, [HEADER, *rows()])))
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_a_site_with_its_own_words_is_reported(tmp_path, caplog):
    write(tmp_path / "a.csv", [HEADER, *rows()])
    write(tmp_path / "b.csv", [HEADER, *([*row[:5], row[5][0]] for row in rows())])
    load(tmp_path)
    assert "Files that share no value of 'outcome'" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"label": None}, "data.label: a table needs this key"),
        ({"label": 6}, "Its positions are 0 to 5"),
        ({"label": 1.5}, "data.label: should be a column's name"),
        ({"label": "seen on"}, "holds dates"),
        ({"positive": "ill"}, "has no label 'ill', only 'no', 'yes'"),
        ({"positive": ["no", "yes"]}, "that is every label"),
        ({"drop": "wards"}, "Did you mean 'ward'?"),
        ({"drop": [0, 1, 2, 3, 4]}, "no column is left"),
        ({"client_column": 5}, "'outcome' is the label"),
        ({"client_column": 0, "weight_column": 0}, "'site' names the clients"),
        ({"sheet": "Data"}, "data.sheet: it does not apply, as no file is a workbook"),
        ({"day_first": False, "drop": "seen on"}, "data.day_first: it does not apply"),
        ({"test": "/no/such.csv"}, "data.test: there is no file"),
    ],
)
def test_bad_keys(keys, message, file):
    with pytest.raises(InputError, match=re.escape(message)):
        load(file, **keys)


def test_with_a_runs_schema_one_site_loads_alone(file, tmp_path, caplog):
    whole = load(file, client_column="site")
    schema = write(tmp_path / "schema.json", json.dumps(whole.schema))
    own = [0, 12, 24]  # one class and one ward
    table = [HEADER, *(rows(60)[at] for at in own)]
    for content in (table, table[1:], [row[:0:-1] for row in table]):
        site = write(tmp_path / "site.csv", content)
        found = load(site, schema=schema, label=None, client_column="site")
        assert torch.equal(inputs(found), inputs(whole)[own])
        assert (labels(found).tolist(), found.target) == ([0, 0, 0], whole.target)
    load(file, schema=schema, sheet="Data")  # another site may have a workbook
    assert "data.sheet has no effect" in caplog.text
    conflicts = {"label": "ward", "positive": "no", "drop": "ward"}
    for key, value in (conflicts | {"client_column": "change", "weight_column": "ward"}).items():
        with pytest.raises(InputError, match=f"data.{key}: .* says otherwise"):
            load(file, schema=schema, **{key: value})


# Never edit these two: users' files are like them.
FORMAT_1 = {
    "format": 1,
    "label": {"name": "y", "type": "category", "categories": ["a", "b", "c"], "positive": ["a"]},
    "features": [
        {"name": "n", "type": "number", "shift": 3.0, "scale": 2.0, "flag_missing": True},
        {"name": "unit", "type": "number"},
        {"name": "day", "type": "date", "shift": 10.0, "scale": 5.0},
        {"name": "hue", "type": "category", "categories": ["2", "10", "red"]},
    ],
    "columns": ["n", "unit", "day", "hue", "y"],
}
FORMAT_1_ROWS = """n,unit,day,hue,y
1,-1,1970-01-06,red,a
5,1,1970-01-16,10,b
,-1,1970-01-06,2,c
,1,1970-01-16,,c
"""


def test_format_1_is_written_and_read_as_ever(tmp_path):
    file = write(tmp_path / "a.csv", FORMAT_1_ROWS)
    learnt = load(file, label="y", positive="a", types={"hue": "category"}, clients=1)
    assert {key: value for key, value in learnt.schema.items() if key != "read"} == FORMAT_1
    schema = write(tmp_path / "schema.json", json.dumps(FORMAT_1 | {"read": ["anything"]}))
    found = load(file, schema=schema, label=None, clients=1)
    assert inputs(found).tolist() == [
        [-1, 0, -1, -1, 0, 0, 1],
        [1, 0, 1, 1, 0, 1, 0],
        [0, 1, -1, -1, 1, 0, 0],
        [0, 1, 1, 1, 0, 0, 0],
    ]
    assert (labels(found).tolist(), found.target.classes) == ([1, 0, 0, 0], ("b or c", "a"))
    write(schema, json.dumps(FORMAT_1).replace('"scale": 2.0', '"scale": 1e-40'))
    with pytest.raises(InputError, match="'n' has a value too large for its scale"):
        load(file, schema=schema, label=None, clients=1)


MANUAL = re.findall(r"```json\n(.*?)```", (ROOT / "docs/tables.md").read_text(), re.DOTALL)[0]


def test_the_manuals_schema(tmp_path):
    text = "Ward,name,Age,admitted,diagnosis\nb,Ann,65,2024-12-31,Mild\nZ,Bo,,2024-01-01,healthy\n"
    schema = write(tmp_path / "schema.json", MANUAL)
    found = load(write(tmp_path / "a.csv", text), schema=schema, label="diagnosis", clients=1)
    assert inputs(found).tolist() == [[1, 0, 1, 0, 1, 0], [0, 1, 0, 0, 0, 0]]
    assert (labels(found).tolist(), found.target.classes) == ([1, 0], ("healthy", "mild or severe"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 3', "Upgrade fedsim"),
        ('"format": 1,', "", "a schema starts with"),
        ('"scale": 15', '"scale": 0', "features.0.scale: should be greater than 0"),
        ('"shift": 50', '"mean": 50', "features.0.mean: unknown key"),
        ('"B"', '"A"', "listed twice"),
        ('"format": 1', '"format": 0', "format: should be 1"),
        ('"shift": 50', '"shift": true', "features.0.shift: should be a valid number"),
        ('"B"', '"na"', "'na' marks a missing value"),
        ('"name": "ward"', '"name": "ward", "scale": 2', "a category has no shift or scale"),
        ('"age"', "age", "not valid JSON: .* line 6"),
    ],
)
def test_bad_schemas(old, new, message, file, tmp_path):
    with pytest.raises(InputError, match=message):
        load(file, schema=write(tmp_path / "schema.json", MANUAL.replace(old, new)))


def test_the_heart_files(shared_data):
    keys = Experiment.load(ROOT / "experiments/heart.toml").data.model_dump(exclude_unset=True)
    found = load(**keys | {"source": shared_data / "heart"})
    assert found.train.sizes.tolist() == [303, 294, 123, 200]
    assert labels(found).bincount().tolist() == [411, 509]
    assert features(found)["thal"]["categories"] == ["3", "6", "7"]


@pytest.mark.parametrize(("name", "width"), [("penguins.csv", 11), ("penguins_raw.csv", 20)])
def test_the_penguin_tables(name, width, shared_data):
    keys = Experiment.load(ROOT / "experiments/penguins.toml").data.model_dump(exclude_unset=True)
    found = load(**keys | {"source": shared_data / "penguins" / name})
    assert found.client_names == ("Biscoe", "Dream", "Torgersen")
    assert found.train.sizes.tolist() == [168, 124, 52]
    assert labels(found).bincount().tolist() == [152, 68, 124]
    assert inputs(found).shape[1] == width
