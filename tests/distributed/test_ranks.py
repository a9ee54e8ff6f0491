"""Runs on real processes, against the same run on one."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import fedsim
from fedsim.clients.task import Recipe
from fedsim.distributed import group
from fedsim.distributed.backend import split_by_work
from fedsim.optim import SGDConfig

BASE = {
    "rounds": 4,
    "device": "cpu",
    "data": {"source": "digits", "clients": 9, "partition": "quantity", "alpha": 2.0},
    "model": {"name": "mlp", "hidden": [16]},
    "server": {"clients_per_round": 5},
}
SECURE = {"server.secure_aggregation": True, "server.clients_per_round": 9}
CASES = {
    "mean": {"client.method": "SCAFFOLD", "faults.dropout": 0.2},
    "each": {"server.strategy": "FedMedian", "client.method": "FedPer"},
    "reported": {"client.method": f"{Path(__file__).parents[1]}/deploy/reporting.py:Reporting"},
    "top-k": {
        "client.compression": {"name": "top-k", "share": 0.1},
        "server.sampler": "power-of-choice",
        "faults": {"slowness": 1.0, "deadline": 2.0},
    },
    "buffer": {"server.buffer": 3, "faults.slowness": 1.0, "client.compression": "quantize"},
    "sample": {"privacy": {"level": "sample", "epsilon": 4.0}},
    "client": {"privacy": {"level": "client", "noise_multiplier": 0.3, "clip": "adaptive"}},
    "local": {"privacy": {"level": "local", "noise_multiplier": 0.1}},
    "secure": SECURE | {"client.method": "SCAFFOLD"},
    "shared": SECURE
    | {"client.steps": 1, "privacy": {"level": "sample", "epsilon": 4.0, "noise": "shared"}},
    "correlated": {
        "server.clients_per_round": 3,
        "privacy": {"level": "client", "noise_multiplier": 0.3, "noise": "correlated"},
    },
}
# Starting torch is most of the time, so one launch plays every case.
EVERY_CASE = """
import contextlib, pathlib, sys
import fedsim.results.report
from fedsim.cli import main
from fedsim.distributed import group
fedsim.results.report.write_report = lambda run: None
with group.joined("cpu"):
    group.joined = lambda device: contextlib.nullcontext()
    for file in sorted(pathlib.Path().glob("*.toml")):
        try:
            main(["run", str(file), "--out", file.stem])
        except SystemExit as end:
            pathlib.Path(f"{file.stem}.{group.dist.get_rank()}.status").write_text(str(end.code))
threads = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
assert not any("gloo" in name for name in threads), "they could abort the process as it exits"
"""


def experiment(settings):
    made = fedsim.Experiment(**BASE).updated(settings)
    return made.updated({"privacy.count_noise": 1.0}) if "adaptive" in str(settings) else made


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *arguments, cwd, port=None):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}", *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=cwd, env=environment, **pipes)


def alone(settings, folder, **arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedsim.results.report.write_report", lambda run: None)
        return fedsim.simulate(experiment(settings), out=folder, verbose=False, **arguments)


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """In torchrun's form for several machines: two launchers, each with a folder of its own."""
    folders, port = [tmp_path_factory.mktemp("node") for _ in range(2)], free_port()
    for folder in folders:
        for name, settings in (CASES | {"bad": {"client.callbacks": ["CSVLog"]}}).items():
            (folder / f"{name}.toml").write_text(experiment(settings).to_toml())
        (folder / "play.py").write_text(EVERY_CASE)
    nodes = [
        torchrun(1, "--nnodes=2", f"--node-rank={rank}", "play.py", cwd=folder, port=port)
        for rank, folder in enumerate(folders)
    ]
    try:
        output = "".join(node.communicate(timeout=300)[0] for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], output
    return folders, output


@pytest.mark.ranks
def test_two_nodes_give_one_processs_run_and_one_writes(played, tmp_path):
    (folder, other), output = played
    assert {path.suffix for path in other.iterdir()} <= {".toml", ".py", ".status"}
    for name, settings in CASES.items():
        shared, single = fedsim.load_run(folder / name), alone(settings, tmp_path / name)
        torch.testing.assert_close(shared.state_dict(), single.state_dict(), atol=1e-5, rtol=0)
        assert shared.summary["epsilon"] == single.summary["epsilon"]
        tables = (run.rounds.drop(columns="seconds") for run in (shared, single))
        np.testing.assert_allclose(*tables, rtol=1e-3, err_msg=name)
    assert output.count("Finished 4 rounds") == len(CASES)

    assert (folder / "bad.0.status").read_text() == "2"
    assert output.count("only rank 0 writes") == 1


@pytest.mark.ranks
def test_a_killed_rank_leaves_a_run_that_resumes_on_another_number(tmp_path):
    settings = CASES["sample"] | {"rounds": 150, "client.method": "FedPer", "client.steps": 1}
    (tmp_path / "exp.toml").write_text(experiment(settings).to_toml())
    process = torchrun(2, "-m", "fedsim", "run", "exp.toml", "--out", "run", cwd=tmp_path)
    rounds = tmp_path / "run/rounds.csv"
    while process.poll() is None and not (rounds.exists() and rounds.read_text().count("\n") > 20):
        time.sleep(0.01)
    ranks = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    os.kill(max(map(int, ranks)), signal.SIGKILL)
    output, _ = process.communicate(timeout=120)
    assert process.returncode, output
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] != "finished"

    resumed = alone(settings, tmp_path / "run", resume=True)
    whole = alone(settings, tmp_path / "whole")
    torch.testing.assert_close(resumed.state_dict(0), whole.state_dict(0), atol=1e-5, rtol=0)
    assert resumed.rounds["round"].tolist() == list(range(1, 151))
    assert resumed.summary["epsilon"] == whole.summary["epsilon"]


def test_a_cohort_is_split_by_work():
    sizes = np.array([100, 10, 40, 50, 0, 8])
    by_epochs = split_by_work(range(6), sizes, Recipe(SGDConfig(), batch_size=10), 2)
    assert sorted(sizes[share].sum() for share in by_epochs) == [100, 108]
    by_steps = split_by_work(range(6), sizes, Recipe(SGDConfig(), batch_size=10, steps=3), 2)
    assert [len(share) for share in by_steps] == [3, 3]
    assert sorted(by_steps[0] + by_steps[1]) == list(range(6))


def test_ranks_with_cards_take_their_own_and_talk_through_gloo(monkeypatch):
    taken = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    place = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 1, "GLOO_SOCKET_IFNAME": "lo"}
    for name, value in (place | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}).items():
        monkeypatch.setenv(name, str(value))
    with group.joined("cuda"):
        assert (taken, group.dist.get_backend()) == ([1], "gloo")
