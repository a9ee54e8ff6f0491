"""The command as a user meets it, with real processes where signals matter."""

import gzip
import json
import signal
import subprocess
import sys
import time

import pytest
import torch

import fedsim
from tests.cli.commands import status_of

EXPERIMENT = """
rounds = 3
[data]
source = "digits"
[model]
name = "linear"
[server]
strategy = "FedAdam"
clients_per_round = 4
"""
FEDSIM = [sys.executable, "-m", "fedsim"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "exp.toml").write_text(EXPERIMENT)


def test_a_run_prints_its_result_and_report_writes_the_page_again(tmp_path, capsys):
    assert status_of("run", "exp.toml") == 0
    out, err = capsys.readouterr()
    accuracy = fedsim.load_run("runs/exp").summary["test_accuracy"]
    assert f"Test accuracy {accuracy:.2%}" in out
    assert out.endswith("Report: runs/exp/report.html\n")
    assert "round 3/3: accuracy" in err
    report = tmp_path / "runs/exp/report.html"
    report.unlink()
    assert status_of("report", "runs/exp") == 0
    assert "<svg" in report.read_text()
    assert status_of("run", "exp.toml", "--out", "runs/exp") == 2
    assert status_of("report", "runs") == 2


def test_a_users_own_model_and_strategy(tmp_path):
    (tmp_path / "parts.py").write_text("from torch import nn\nfirst = nn.Flatten\n")
    (tmp_path / "mine.py").write_text(
        "from flwr.serverapp.strategy import FedAvg\nfrom torch import nn\n"
        "from parts import first\n"
        "def net(num_outputs): return nn.Sequential(first(), nn.Linear(64, num_outputs))\n"
        "class FirstFew(FedAvg):\n"
        "    def __init__(self, few):\n"
        "        super().__init__()\n"
        "        self.few = few\n"
        "    def aggregate_train(self, number, replies):\n"
        "        assert len(replies) == 4\n"
        "        return super().aggregate_train(number, replies[: self.few])\n"
    )
    sets = ["model.name=mine.py:net", "server.strategy=mine.py:FirstFew", "server.strategy.few=2"]
    assert status_of("run", "exp.toml", *(f"--set={each}" for each in sets)) == 0
    assert fedsim.load_run("runs/exp").summary["parameters"] == 650


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("server.clients_per_rond=2", "Did you mean 'clients_per_round'?"),
        ("client.optimizer.lr=-0.1", "client.optimizer.lr: should be greater than 0"),
        ("server.clients_per_round=11", "11 is more than the 10 clients"),
        ("data.clients=5000", "only 1,797 rows"),
        ("model.name=lenet", "lenet"),
        ("model.name=mpl", "Did you mean 'mlp'?"),
        ("model.hiden=[3]", "model.hiden: there is no such option"),
        ("model.name=absent.py:net", "there is no file"),
        ("server.strategy=fedavg", "Did you mean 'FedAvg'?"),
        (f"device=cuda:{torch.cuda.device_count()}", "CUDA device"),
        ('data.source="[red]\\u001b[2J"', "[red]\\x1b[2J"),
    ],
)
def test_bad_input_exits_with_2_and_leaves_nothing(assignment, message, tmp_path, capsys):
    assert status_of("run", "exp.toml", "--set", assignment) == 2
    error = capsys.readouterr().err
    assert "exp.toml" in error
    assert message in error
    assert not (tmp_path / "runs").exists()


def test_broken_and_missing_files(tmp_path, capsys):
    (tmp_path / "exp.toml").write_text("rounds = 3\n[data\n")
    assert status_of("run", "exp.toml") == status_of("run", "absent.toml") == 2
    broken, missing = capsys.readouterr().err.splitlines()
    assert "exp.toml: not valid TOML" in broken and "line 2" in broken
    assert "absent.toml: cannot read" in missing


def test_a_truncated_data_file(tmp_path, capsys):
    header = bytes([0, 0, 8, 3]) + b"".join(n.to_bytes(4) for n in (10, 28, 28))
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(header + bytes(100)))
    assert status_of("run", "exp.toml", "--set=data.source=mnist", "--set=data.folder=.") == 2
    assert "train-images-idx3-ubyte.gz" in capsys.readouterr().err


def test_divergence_exits_with_1_and_a_report(tmp_path, capsys):
    sets = ["model.name=mlp", "client.optimizer.lr=1e30"]
    assert status_of("run", "exp.toml", *(f"--set={each}" for each in sets)) == 1
    assert "diverged in round 1" in capsys.readouterr().err
    assert "diverged in round 1" in (tmp_path / "runs/exp/report.html").read_text()


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fedsim", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "flwr", "numpy", "pandas", "pydantic", "matplotlib"}


def test_help_explains_arguments_too(capsys):
    assert status_of("run", "--help") == 0
    assert "The experiment file." in capsys.readouterr().out


def test_ctrl_c_then_kill_then_resume(tmp_path):
    arguments = ["run", "exp.toml", "--set=rounds=120", "--resume"]
    table = tmp_path / "runs/exp/rounds.csv"

    def stop_at(rows, sign):
        process = subprocess.Popen([*FEDSIM, *arguments], stderr=subprocess.PIPE, text=True)
        try:
            while not table.exists() or table.read_bytes().count(b"\n") < rows:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.005)
            process.send_signal(sign)
            return process.communicate(timeout=60)[1], process.returncode
        finally:
            process.kill()

    error, status = stop_at(10, signal.SIGINT)
    assert status == 130
    assert "--resume" in error and "Traceback" not in error
    assert stop_at(30, signal.SIGKILL)[1] == -signal.SIGKILL
    assert status_of(*arguments) == status_of(*arguments, "--out=unbroken") == 0
    resumed, unbroken = fedsim.load_run("runs/exp"), fedsim.load_run("unbroken")
    assert resumed.rounds["round"].tolist() == list(range(1, 121))
    for name in ("model.safetensors", "statistics.csv", "clients.csv"):
        assert (resumed.path / name).read_bytes() == (unbroken.path / name).read_bytes()


def test_the_privacy_calculator_both_ways(capsys):
    common = ["privacy", "--sample-rate=0.01", "--steps=120", "--delta=1e-5", "--json"]
    assert (
        status_of(*common, "--noise-multiplier=0.7") == status_of(*common, "--epsilon=2.4612") == 0
    )
    forward, backward = map(json.loads, capsys.readouterr().out.splitlines())
    assert 2.4612 <= forward["epsilon"] <= 1.02 * 2.4612
    assert 0.7 <= backward["noise_multiplier"] <= 0.71
    for wrong in ([], ["--epsilon=1", "--noise-multiplier=1"], ["--epsilon=-1"], ["exp.toml"]):
        assert status_of(*common, *wrong) == 2


def test_privacy_of_an_experiment_trains_nothing_and_the_run_repeats_it(tmp_path, capsys):
    assert status_of("privacy", "exp.toml") == 2
    sets = ["--set=privacy.level=client", "--set=privacy.noise_multiplier=2"]
    assert status_of("privacy", "exp.toml", *sets) == 0
    assert not (tmp_path / "runs").exists()
    forecast = capsys.readouterr().out
    assert "Sample rate: 0.4\nSteps: 3\n" in forecast
    assert status_of("run", "exp.toml", *sets) == 0
    assert forecast[forecast.index("Guarantee: Epsilon") :] in capsys.readouterr().out
