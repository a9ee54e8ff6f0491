import re
from pathlib import Path

import pytest

from fedsim import Experiment
from fedsim.errors import InputError
from fedsim.experiment.loader import parse_assignments

TEXT = '# Café\nrounds = 3\n[data]\nsource = "digits"\n[client]\nepochs = 2\n'


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "study" / "exp.toml"
    path.parent.mkdir()
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_windows_saves_them(file, encoding):
    expected = Experiment.load(file)
    file.write_text(TEXT, encoding=encoding, newline="\r\n")
    assert Experiment.load(file) == expected


def test_set_takes_toml_values_and_bare_words(file):
    assignments = [
        "server.strategy=FedAdam",
        "server.strategy.eta = 1e-2",
        "model.hidden=[8, 4]",
        "data.normalize=true",
        "client.steps=5",
    ]
    experiment = Experiment.load(file, parse_assignments(assignments))
    assert experiment.server.strategy.model_dump() == {"name": "FedAdam", "eta": 0.01}
    assert experiment.model.options == {"hidden": [8, 4]}
    assert experiment.data.normalize is True
    assert (experiment.client.epochs, experiment.client.steps) == (None, 5)


def test_paths_are_relative_to_the_file_or_for_set_to_the_shell(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file.write_text('model = "net.py:make"\n[data]\nsource = "mnist"\nfolder = "../idx"\n')
    experiment = Experiment.load(
        Path("study/exp.toml"), parse_assignments(["server.strategy=s.py:S"])
    )
    assert experiment.model.name == f"{tmp_path}/study/net.py:make"
    assert (experiment.data.source, experiment.data.folder) == ("mnist", f"{tmp_path}/idx")
    assert experiment.server.strategy.name == f"{tmp_path}/s.py:S"


def test_only_sample_weights_takes_balanced_for_a_word(file):
    text = 'data.test = "balanced"\nclient.sample_weights = "balanced"\n'
    file.write_text(text + 'compare.plain.data.test = "none"')
    experiment = Experiment.load(file)
    assert experiment.client.sample_weights == "balanced"
    assert experiment.data.test == str(file.parent / "balanced")
    assert experiment.compare["plain"]["data"]["test"] == str(file.parent / "none")


def test_a_file_in_the_home_folder(file, monkeypatch):
    monkeypatch.setenv("HOME", str(file.parent))
    assert Experiment.load("~/exp.toml").rounds == 3


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("client.batchsize=4", "client.batchsize: unknown key. Did you mean 'batch_size'?"),
        ("client.lr=0.1", "Did you mean 'client.optimizer.lr'"),
        ("rounds=2.5", "rounds: should be a valid integer, not 2.5"),
        ("rounds=true", "rounds: should be a valid integer"),
        ("client.optimizer.lr=nan", "lr: should be a finite number"),
        ("client.optimizer.nesterov=true", "nesterov needs a momentum"),
        ("client={epochs=1,steps=2}", "epochs or steps, not both"),
        ("data.partition=dirichelt", "'dirichlet'"),
        ("data=digits", "data: should be a table"),
        ("device=gpu", "'gpu' is not auto, cpu, cuda"),
        ("rounds.x=1", "rounds is not a table"),
        ("rounds", "write KEY=VALUE"),
        ("model.hidden=[1,", "not a valid TOML value"),
    ],
)
def test_bad_settings_name_the_key_and_the_cure(file, assignment, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Experiment.load(file, parse_assignments([assignment]))


def test_all_problems_are_listed_at_once():
    with pytest.raises(InputError, match=r"2 problems:\n  seed: .*\n  rounds: "):
        Experiment(seed=-1, rounds=0)


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("experiments/**/*.toml")))
def test_shipped_experiments_load_and_survive_being_saved(path, file):
    experiment = Experiment.load(path)
    file.write_text(experiment.to_toml())
    assert Experiment.load(file).model_dump() == experiment.model_dump()
