"""Experiment files as people type them."""

import re

import pytest

from fedsim import Experiment
from fedsim.errors import InputError

TEXT = """rounds = 100
[data]
source = "tables/new.csv"
label = "True, = .5"
partition = "dirichlet"
normalize = true
[model]
name = "mlp"
[client]
batch_size = 8
optimizer = { name = "sgd", lr = 0.5 }
"""


def load(text, folder):
    (folder / "exp.toml").write_bytes(text.encode())
    return Experiment.load(folder / "exp.toml")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r"),
        (TEXT, f"```toml\n{TEXT}```"),
        ("rounds =", "rounds\N{NO-BREAK SPACE}="),
        ("100", '"100"'),
        ("100", "1e2"),
        ("[data]", "[Data]"),
        ("batch_size", "Batch-Size"),
        ("tables/new", "tables\\new"),
        ('"tables/new.csv"', "\u201ctables\\new.csv\u201d"),
        ('"tables/new.csv"', "tables/new.csv  # bare"),
        ('"dirichlet"', '"Dirichlet "'),
        ('"mlp"', "MLP"),
        ("true", "True"),
        ("0.5", ".5"),
        ("0.5", "0,5"),
    ],
)
def test_slips_that_can_mean_one_thing(old, new, tmp_path):
    assert load(TEXT.replace(old, new), tmp_path) == load(TEXT, tmp_path)
    assert load(TEXT, tmp_path).data.label == "True, = .5"


def test_a_name_that_stands_for_its_table_is_mended_too(tmp_path):
    text = 'model = "Linear"\nclient.optimizer = "Adam"\nclient.method = "FedEM"\n'
    experiment = load(
        text + 'privacy = { level = "client", epsilon = 1, clip = "Adaptive" }', tmp_path
    )
    assert (experiment.model.name, experiment.client.optimizer.name) == ("linear", "adam")
    assert (experiment.client.method.name, experiment.privacy.clip) == ("FedEM", "adaptive")


def test_a_column_or_label_that_looks_like_a_number_stays_text(tmp_path):
    data = load('data = { label = "3", positive = ["1"] }', tmp_path).data
    assert (data.label, data.positive) == ("3", ["1"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("100", "1,000", "line 1, 'rounds = 1,000'"),
        ("rounds =", "rounds:", "line 1, 'rounds: 100'"),
        ("[model]", "[data]", "line 7, '[data]': it is set twice"),
        ("rounds = 100", "rounds = 100\nRounds = 5", "Rounds: unknown key"),
    ],
)
def test_other_slips_are_shown(old, new, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        load(TEXT.replace(old, new), tmp_path)
