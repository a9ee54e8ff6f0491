"""What a sweep spends beside training, and runs side by side."""

import json
import signal
import subprocess
import sys
import threading

import pandas as pd
import pytest
import torch

import fedsim
from fedsim.data import cache
from fedsim.errors import InputError
from fedsim.preparation import data
from tests.cli.commands import status_of

RATES = {"client.optimizer.lr": [0.05, 0.5]}
EXPERIMENT = """
rounds = 4
engine = "loop"
data = { source = "digits", clients = 2 }
model.hidden = [4]
client.steps = 2
server.callbacks = [{ name = "hooks.py:Fatal" }]
[arms.first]
[arms.second]
client.epochs = 1
"""
# Once, it kills its own process. Later it kills the comparison, and waits to be ended with it.
HOOKS = """
import os, pathlib, signal, time

class Fatal:
    def on_round_end(self, state):
        for name, victim in ("crash", os.getpid()), ("kill", os.getppid()):
            try:
                pathlib.Path(name).unlink()
            except FileNotFoundError:
                continue
            os.kill(victim, signal.SIGKILL)
            time.sleep(60)
"""


def counting(monkeypatch, name):
    calls, function = [], getattr(data, name)
    monkeypatch.setattr(data, name, lambda *a, **k: calls.append(1) or function(*a, **k))
    return calls


def test_the_data_is_read_once_and_split_once_for_each_seed(quick, monkeypatch):
    reads, splits = counting(monkeypatch, "load_source"), counting(monkeypatch, "federate")
    settings = {"data": {"source": "digits", "clients": 2}, "rounds": 1, "client.steps": 1}
    options = {"vary": RATES | {"data.normalize": [False, True]}, "model": None, "clients": None}
    kept = quick(settings, **options)
    assert (len(reads), len(splits)) == (1, 2 * 2)

    monkeypatch.setattr(cache, "MOST_BYTES", 0)
    assert quick(settings, **options, out="no room").table.equals(kept.table)
    assert len(reads) == 2 and len(splits) > 8


def test_a_table_that_is_read_once_is_encoded_for_each_seed_as_for_a_run_alone(quick, tmp_path):
    rows = {"age": range(60), "ward": [f"w{row // 2}" for row in range(60)], "ill": [*"yn"] * 30}
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    table = {"source": str(tmp_path / "rows.csv"), "label": "ill", "types": {"ward": "category"}}
    comparison = quick(
        {"data": table | {"clients": 2}}, vary=RATES, model=None, clients=None, seeds=3
    )
    run = comparison.runs["client.optimizer.lr=0.5"][2]
    alone = fedsim.simulate(run.path / "experiment.toml", out=tmp_path / "alone", verbose=False)
    for name in "schema.json", "model.safetensors":
        assert (run.path / name).read_bytes() == (alone.path / name).read_bytes()
    assert json.loads((run.path / "schema.json").read_text())["read"]["notes"]


def test_run_reports_can_be_skipped_and_drawn_later(quick):
    folder = quick(vary=RATES, run_reports=False).path
    assert list(folder.rglob("report.html")) == [folder / "report.html"]
    quick(vary=RATES, resume=True)
    assert len(list(folder.rglob("report.html"))) == 1 + 4


def test_objects_that_cannot_reach_another_process_are_refused(quick):
    lock = threading.Lock()
    with pytest.raises(InputError, match="Use jobs=1"):
        quick(vary=RATES, jobs=2, model=lambda: lock and torch.nn.Linear(6, 3))


@pytest.mark.slow
def test_jobs_give_the_same_trials_and_models(quick):
    options = {"tune": {"client.batch_size": "2..16"}, "trials": 4, "run_reports": False}
    options |= {"vary": RATES, "model": lambda: torch.nn.Linear(6, 3)}
    one, two = quick(**options), quick(**options, jobs=2, out="two")
    assert two.tuning.equals(one.tuning) and two.table.equals(one.table)
    for arm, runs in one.runs.items():
        torch.testing.assert_close(
            two.runs[arm][1].state_dict(), runs[1].state_dict(), rtol=0, atol=0
        )


@pytest.mark.slow
def test_jobs_outlive_a_crash_end_with_a_kill_and_resume(tmp_path, monkeypatch, no_reports):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "exp.toml").write_text(EXPERIMENT)
    (tmp_path / "hooks.py").write_text(HOOKS)
    command = ["compare", "exp.toml", "--seeds", "1", "--no-run-reports", "--resume", "--out"]

    (tmp_path / "crash").touch()
    assert status_of(*command, "out", "--jobs", "2") == 1
    assert set(fedsim.load_comparison("out").table["status"]) == {"finished", "running"}

    (tmp_path / "kill").touch()
    words = [sys.executable, "-m", "fedsim", *command, "out", "--jobs", "2"]
    # The pipes close only once the worker has ended too.
    killed = subprocess.run(words, capture_output=True, timeout=50)
    assert killed.returncode == -signal.SIGKILL

    assert status_of(*command, "out") == status_of(*command, "unbroken") == 0
    assert fedsim.load_comparison("out").table.equals(fedsim.load_comparison("unbroken").table)
