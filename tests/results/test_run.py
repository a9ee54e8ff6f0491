import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from fedsim.errors import InputError
from fedsim.results.run import FORMAT, load_run
from tests.results.synthetic import classes_table, clients_table, rounds_table, write_run

HEADER = b"round,train_loss,test_loss,test_accuracy\n"


def test_a_run_holds_its_summary_and_settings(tmp_path):
    run = load_run(str(write_run(tmp_path)))
    assert run.summary["engine"] == "batched"
    assert run.settings["client"]["optimizer"]["lr"] == 0.05
    assert repr(run) == f"Run('{tmp_path}', status='finished', rounds=20, test_accuracy=0.7872)"


def test_floats_come_back_exactly(tmp_path):
    rounds = rounds_table(500)
    rounds["train_loss"] *= 10.0 ** np.arange(-250, 250)
    rounds.loc[:1, "train_loss"] = [np.inf, 5e-324]
    run = load_run(write_run(tmp_path, rounds=rounds))
    pd.testing.assert_frame_equal(run.rounds, rounds, check_exact=True)


@pytest.mark.parametrize("names", [["NA", "nan", "", 'a,"b"\n猫'], ["007", "1e3", "2", "3"]])
def test_client_names_stay_text(tmp_path, names):
    clients, classes = clients_table(4).assign(client=names), classes_table(4).assign(client=names)
    run = load_run(write_run(tmp_path, clients=clients, classes=classes))
    assert list(run.clients["client"]) == list(run.classes["client"]) == names
    assert run.clients["epsilon"].isna().all()


@pytest.mark.parametrize("table", ["rounds", "statistics"])
def test_a_torn_last_line_is_ignored(tmp_path, table):
    file = write_run(tmp_path, {"status": "running"}) / f"{table}.csv"
    file.write_bytes(file.read_bytes()[:-1])
    assert list(getattr(load_run(tmp_path), table)["round"]) == list(range(1, 20))


def test_a_killed_run_has_empty_tables_and_no_model(tmp_path):
    write_run(tmp_path, {"status": "running"}, clients=None)
    (tmp_path / "rounds.csv").write_text("round,cli")
    run = load_run(tmp_path)
    assert run.clients.empty and run.rounds.empty
    assert run.rounds["test_accuracy"].dtype == float
    with pytest.raises(InputError, match=r"model\.safetensors is missing.*--resume"):
        run.state_dict()


def test_the_state_dict_is_the_saved_model(tmp_path):
    state = torch.nn.Linear(3, 2).state_dict()
    save_file(state, write_run(tmp_path) / "model.safetensors")
    torch.testing.assert_close(load_run(tmp_path).state_dict(), state, rtol=0, atol=0)


def test_other_folders_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"not a run folder: it has no summary\.json"):
        load_run(tmp_path)
    with pytest.raises(InputError, match="typo is not a run folder: there is no such folder"):
        load_run(tmp_path / "typo")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("summary.json", b'{"format": 1, "sta', "line 1"),
        ("summary.json", b"[]", "no format number"),
        ("summary.json", b'{"format": %d}' % (FORMAT + 1), "Upgrade fedsim"),
        ("summary.json", b'{"format": 1, "rounds": "many"}', "rounds cannot be 'many'"),
        ("experiment.toml", b"seed = \n", "line 1"),
        ("experiment.toml", None, "No such file"),
        ("rounds.csv", HEADER + b"1,2\n2,1,1,1\n", "line 2 has 2 cells, not 4"),
        ("rounds.csv", HEADER + b"1,2,3,4,5\n", "line 2 has 5 cells, not 4"),
        ("rounds.csv", HEADER + b"1,oops,,\n", "oops"),
        ("statistics.csv", b"\xff\xfe\n", "utf-8"),
        ("classes.csv", b"", "no column 'client'"),
        ("clients.csv", None, "No such file"),
        ("model.safetensors", b"cut short", "damaged"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(tmp_path, name, content, cause):
    file = write_run(tmp_path) / name
    if content is None:
        file.unlink()
    else:
        file.write_bytes(content)
    with pytest.raises(InputError, match=f"{re.escape(str(file))}.*{cause}"):
        run = load_run(tmp_path)
        _ = run.rounds, run.statistics, run.classes, run.clients, run.state_dict()


def test_reading_tables_imports_neither_torch_nor_matplotlib(tmp_path):
    code = (
        "import sys, fedsim; fedsim.load_run(sys.argv[1]).rounds;"
        "print(*{'torch', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, write_run(tmp_path)]).split() == []
