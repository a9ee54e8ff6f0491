"""What `fedsim init` guesses of a table, and what a run says of codes."""

import tomllib

import numpy as np
import pandas as pd
import pytest

from fedsim.data.tables.settings import TableSettings
from fedsim.data.tables.suggestions import suggest_settings
from tests.cli.commands import status_of
from tests.data.loading import load

ROWS = 200
RNG = np.random.default_rng(0)
FLAG, NUMBER = RNG.integers(2, size=ROWS), RNG.normal(size=ROWS).round(3)
WORD = RNG.choice(list("SCQ"), ROWS)
GAPPY = np.where(np.arange(ROWS) % 50, WORD, "")
CODE = RNG.choice(np.arange(94100, 94130), ROWS)


@pytest.fixture
def saved(tmp_path):
    def save(columns):
        pd.DataFrame(columns).to_csv(tmp_path / "a.csv", index=False)
        return str(tmp_path / "a.csv")

    return save


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"PassengerId": range(ROWS), "a": NUMBER, "b": FLAG, "c": GAPPY}, ["b", "c", "a"]),
        ({"a": NUMBER, "b": FLAG, "c": WORD}, ["c", "b", "a"]),
        ({"a": NUMBER, "Sex": FLAG, "c": GAPPY}, ["c", "a", "Sex"]),
        ({"survived": FLAG, "class": WORD, "alone": FLAG}, ["survived", "class", "alone"]),
        ({"SalePrice": NUMBER, "a": WORD, "garden": FLAG}, ["SalePrice", "garden", "a"]),
        ({"Target": GAPPY, "a": NUMBER, "b": FLAG}, ["Target", "b", "a"]),
        ({"a": FLAG, "b": NUMBER, "same": 1, "counter": range(ROWS)}, ["b", "a"]),
    ],
)
def test_labels_in_order(saved, columns, expected):
    found = suggest_settings(saved(columns), TableSettings())
    assert [found.settings["label"], *found.other_labels] == expected


def test_the_labels_of_real_tables(shared_data):
    for source, label in {"heart": 13, "penguins/penguins.csv": "species"}.items():
        found = suggest_settings(str(shared_data / source), TableSettings()).settings
        assert found == {"label": label}


CODES = {
    "ZipCode": CODE,
    "store_id": CODE % 5,
    "patientid": CODE,
    "area": [f"{n:05}" for n in RNG.permutation(ROWS) * 7],
    "rec": RNG.permutation(ROWS) + 1000,
    "acct": RNG.integers(10**9, 10**10, ROWS),
}
QUANTITIES = {
    "paid": CODE,
    "lines_of_code": CODE,
    "day": range(ROWS),
    "income": RNG.integers(10**4, 10**6, ROWS),
    "type": FLAG,
    "state": NUMBER,
}


def test_a_run_names_the_codes_that_it_reads_as_quantities(saved, caplog):
    file = saved(CODES | QUANTITIES | {"y": FLAG})
    load(file, label="y")
    assert f"identifiers or codes: {', '.join(map(repr, CODES))}. List" in caplog.text
    caplog.clear()
    load(file, label="y", drop=list(CODES)[1:], types={"zip code": "number"})
    assert "codes" not in caplog.text
    load(saved({"a": NUMBER, "icd_code": CODE}), label="icd_code")
    assert "codes: 'icd_code'" in caplog.text


def test_init_writes_what_to_do_with_codes(saved, tmp_path, capsys):
    file = saved(CODES | QUANTITIES | {'say "hi"\x1b': WORD, "y": FLAG})
    given = ["--set", "data.drop=paid", "--set", 'data.types={patientid="number"}']
    assert status_of("init", file, "--out", str(tmp_path / "a.toml"), *given) == 0
    data = tomllib.loads(text := (tmp_path / "a.toml").read_text())["data"]
    assert data["label"] == "y"
    assert data["types"] == {"patientid": "number", "ZipCode": "category", "store_id": "category"}
    assert data["drop"] == ["paid", "area", "rec", "acct"]
    out, err = capsys.readouterr()
    assert "data.label, data.types, data.drop" in out and "Runners-up: 'type', " in out
    assert '# Runners-up for the label: "type", ' in text and "\x1b" not in out + text
    assert "identifiers or codes" not in err


def test_the_only_input_is_not_dropped(saved):
    found = suggest_settings(saved({"rec": range(ROWS), "y": NUMBER}), TableSettings())
    assert found.settings == {"label": "y"}
