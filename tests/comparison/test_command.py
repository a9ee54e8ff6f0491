"""`fedsim compare` as a user meets it."""

import signal
import subprocess
import sys

import pandas as pd
import pytest

import fedsim
from tests.cli.commands import status_of

EXPERIMENT = """
rounds = 2
engine = "loop"
[data]
source = "digits"
clients = 2
[model]
hidden = [4]
[client]
steps = 2
"""
# Dies without any cleaning up, in the middle of the second run.
KILLED = """
import os, signal, sys
import fedsim.results.report
from fedsim.cli import main
from fedsim.simulation.runner import Runner
play = Runner._play
def play_or_die(runner, number):
    if "FedAdam" in str(runner._folder) and number == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return play(runner, number)
Runner._play = play_or_die
fedsim.results.report.write_report = lambda run: None
main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, no_reports):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "exp.toml").write_text(EXPERIMENT)


def test_the_table_is_printed_and_report_writes_the_outputs_again(tmp_path, capsys):
    assert (
        status_of("compare", "exp.toml", "--vary", "model.hidden=[4, 4],[8]", "--seeds", "1") == 0
    )
    out, err = capsys.readouterr()
    folder = tmp_path / "runs/exp-comparison"
    accuracy = fedsim.load_run(folder / "model.hidden=_8/seed-0").summary["test_accuracy"]
    _, first, second, *_ = out.splitlines()
    assert first.startswith("model.hidden=[4, 4] ") and "(unpaired)" in second
    assert second.split()[:2] == ["model.hidden=[8]", f"{100 * accuracy:.1f}"]
    assert out.endswith("Report: runs/exp-comparison/report.html\n") and "[2/2]" in err
    (folder / "report.html").unlink()
    assert status_of("report", str(folder)) == 0 and (folder / "report.html").exists()


def test_a_level_is_all_that_epsilon_needs():
    arguments = ["--set", "privacy.level=local", "--epsilon", "2.5", "--seeds", "1", "--out", "out"]
    assert status_of("compare", "exp.toml", *arguments) == 0
    table = pd.read_csv("out/comparison.csv")
    assert list(table["arm"]) == ["plain", "clipping", "epsilon-2.5"]
    assert 2.4 < table["epsilon"][2] <= 2.5


def test_a_comparison_without_any_result_has_failed(capsys):
    vary = "client.optimizer.weight_decay=1e30"
    assert status_of("compare", "exp.toml", "--vary", vary, "--seeds", "1") == 1
    assert "diverged" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--epsilon 1,3", "exp.toml: there is no [privacy] table"),
        ("--epsilon 1,,3", "a value is missing"),
        ("--vary rounds", "write KEY=A,B"),
        ("--vary model.hidden=[1],[2,3", "[2,3 is not a valid TOML value"),
        ("--vary rounds=1 --vary rounds=2", "given twice"),
        ("--vary rounds=1,2 --seeds 0", "1 or more"),
        ("--vary server.strategy=FedAvg,FedAdamm", "Did you mean 'FedAdam'?"),
    ],
)
def test_bad_input_exits_with_2_and_leaves_nothing(tmp_path, capsys, arguments, message):
    assert status_of("compare", "exp.toml", *arguments.split()) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "runs").exists()


def test_a_killed_comparison_resumes_to_the_same_table(tmp_path, capsys):
    command = ["compare", "exp.toml", "--vary", "server.strategy=FedAvg,FedAdam", "--seeds", "1"]
    killed = subprocess.run([sys.executable, "-c", KILLED, *command], capture_output=True)
    assert killed.returncode == -signal.SIGKILL
    assert status_of(*command, "--resume") == 0
    assert "FedAvg, seed 0: already finished" in capsys.readouterr().err
    assert len(list(tmp_path.rglob("seed-0/report.html"))) == 2
    assert status_of(*command) == 0
    resumed, unbroken = (file.read_text() for file in tmp_path.glob("runs/*/comparison.csv"))
    assert resumed == unbroken
