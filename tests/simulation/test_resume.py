"""However a run is stopped, resuming it ends where an unbroken run does."""

import errno
import itertools
import os
import re
import shutil

import pytest
import torch
from torch import nn

import fedsim
from fedsim.callbacks import CSVLog
from fedsim.clients.batched.engine import BatchedEngine
from fedsim.errors import InputError, RunError
from fedsim.results.checkpoint import load_checkpoint, save_checkpoint
from fedsim.results.folder import CHECKPOINT, default_folder, holding
from fedsim.results.tables import GrowingTable
from fedsim.simulation import journal
from tests.support import CLASSES, datasets

MOMENTUM = {"server.strategy": {"name": "FedAvgM", "server_momentum": 0.9}}


def stateful_model():
    layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, CLASSES)
    return nn.Sequential(*layers)


def stop_after(number):
    def stop(round):
        if round.number == number:
            raise KeyboardInterrupt

    return stop


def assert_same_run(actual, expected):
    for name in ("model.safetensors", "statistics.csv", "clients.csv", "experiment.toml"):
        assert (actual.path / name).read_bytes() == (expected.path / name).read_bytes(), name
    assert actual.rounds.drop(columns="seconds").equals(expected.rounds.drop(columns="seconds"))


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize(
    "strategy", [MOMENTUM["server.strategy"], "FedAdam", "FedYogi", "FedAdagrad", "QFedAvg", "Krum"]
)
def test_after_ctrl_c(quick, tmp_path, strategy, engine):
    settings = {"server.strategy": strategy, "server.clients_per_round": 3, "engine": engine}
    settings |= {"client.batch_size": 12}
    with pytest.raises(KeyboardInterrupt):
        quick(settings, model=stateful_model, on_round=stop_after(3))
    assert fedsim.load_run(tmp_path / "run").summary["status"] == "interrupted"
    played = []
    resumed = quick(settings, model=stateful_model, resume=True, on_round=played.append)
    assert [round.number for round in played] == [4, 5, 6]
    assert_same_run(resumed, quick(settings, model=stateful_model, out="unbroken"))


@pytest.mark.parametrize("interval", [0, 1000])
def test_after_a_kill_or_a_full_disk_at_every_write(quick, tmp_path, monkeypatch, interval):
    """A copy of the folder taken just before a write is what a kill there would leave."""
    monkeypatch.setattr(journal, "SECONDS_BETWEEN_SAVES", interval)
    settings = MOMENTUM | {"rounds": 2, "engine": "loop", "client.steps": 1}
    expected, append, fsync = quick(settings, out="unbroken"), GrowingTable.append, os.fsync

    for allowed in itertools.count():
        writes, full = itertools.count(), tmp_path / f"full{allowed}"

        def write(torn=None, writes=writes, allowed=allowed, full=full):
            if (number := next(writes)) < allowed:
                return
            if torn:
                with torn.open("ab") as file:
                    file.write(b"3,0.12")
            if number == allowed:
                shutil.copytree(full, tmp_path / f"killed{allowed}")
            raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", lambda file: write() or fsync(file))
            patch.setattr(
                GrowingTable, "append", lambda t, row: write(t._log.path) or append(t, row)
            )
            try:
                quick(settings, out=full)
                break
            except RunError as error:
                assert re.search("No space left.*--resume", str(error))
        for folder in (full, f"killed{allowed}"):
            assert_same_run(quick(settings, out=folder, resume=True), expected)
    assert allowed > 10


def test_raising_rounds_continues_a_finished_run(quick):
    settings = MOMENTUM | {"server.evaluate_every": 3}
    quick(settings | {"rounds": 3})
    assert_same_run(quick(settings, resume=True), quick(settings, out="unbroken"))


def other_rows():
    clients = datasets([20, 13, 9, 30, 20])
    clients[3].tensors[0][0, 0] += 1
    return clients


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"client.optimizer.lr": 0.1}, {}, r"client\.optimizer\.lr was 0\.05 and is now 0\.1"),
        ({"rounds": 5}, {}, "rounds was 6 and is now 5"),
        ({"seed": 1, "rounds": 9}, {}, "seed was 0"),
        ({"server.strategy": "FedAdam"}, {}, r"server\.strategy\.name was 'FedAvg'"),
        ({"server.optimizer": "sgd"}, {}, r"server\.optimizer\.name was None"),
        ({}, {"clients": other_rows()}, "the data has changed"),
        ({}, {"model": stateful_model}, "the model's layout"),
    ],
)
def test_any_other_change_is_refused_by_name_and_harms_nothing(quick, settings, arguments, message):
    folder = quick().path
    before = contents(folder)
    with pytest.raises(InputError, match=message):
        quick(settings, resume=True, **arguments)
    assert contents(folder) == before


def as_an_older_version_wrote(folder, missing):
    saved = load_checkpoint(folder / CHECKPOINT)
    settings = saved["identity"]["settings"]
    for key in missing:
        del settings[key]
    save_checkpoint(folder / CHECKPOINT, saved)


def test_keys_that_came_with_a_later_version_are_read_as_their_defaults(quick):
    """Of the schema, filled in by the run, of an optimiser, and of one of Flower's strategies."""
    settings = MOMENTUM | {"server.evaluate_every": 3, "data.shards_per_client": 2}
    missing = ["data.alpha", "data.shards_per_client", "chunk_megabytes"]
    missing += ["client.optimizer.momentum", "server.strategy.server_learning_rate"]
    as_an_older_version_wrote(quick(settings | {"rounds": 3}).path, missing)
    for key, value in {"data.alpha": 2.0, "client.optimizer.momentum": 0.5}.items():
        with pytest.raises(InputError, match=f"resume: {key} was None and is now {value}. Only"):
            quick(settings | {key: value}, resume=True)
    assert_same_run(quick(settings, resume=True), quick(settings, out="unbroken"))


def test_one_more_callback_from_python_is_no_new_key(quick):
    quick(callbacks=[CSVLog("first.csv")])
    with pytest.raises(InputError, match=r"server\.callbacks\.1\.name was None"):
        quick(callbacks=[CSVLog("first.csv"), CSVLog("second.csv")], resume=True)


def test_code_may_move_and_gain_comments_but_not_change(quick, tmp_path):
    code = "from torch import nn\ndef net(): return nn.Sequential(nn.Tanh(), nn.Linear(6, 3))\n"

    def run(place, text):
        file = tmp_path / place / "net.py"
        file.parent.mkdir()
        file.write_text(text)
        return quick({"model.name": f"{file}:net"}, model=None, resume=True)

    run("a", code)
    assert run("b", f"# A note.\n{code}").summary["status"] == "finished"
    with pytest.raises(InputError, match=r"the code that model\.name names has changed"):
        run("c", code.replace("Tanh", "ReLU"))


@pytest.mark.parametrize("name", ["rounds.csv", "checkpoint/state.safetensors"])
def test_a_damaged_file_is_named(quick, name):
    file = quick().path / name
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=name):
        quick(resume=True)


def test_a_pickle_in_place_of_the_checkpoint_is_not_loaded(quick):
    torch.save({"format": 1}, quick().path / "checkpoint/state.safetensors")
    with pytest.raises(InputError, match="damaged"):
        quick(resume=True)


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_of_other_files_is_left_alone(quick, tmp_path, resume):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        quick(out=tmp_path, resume=resume)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_another_runs_folder_is_refused(quick):
    folder = quick().path
    with pytest.raises(InputError, match="already holds a run"):
        quick()
    with holding(folder), pytest.raises(InputError, match="in use"):
        quick(resume=True)


def test_default_folders_count_up_and_resume_takes_the_latest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for expected in ("a.b", "a.b-2", "a.b-3"):
        folder = default_folder("a.b", resume=False)
        folder.mkdir(parents=True)
        assert folder.name == default_folder("a.b", resume=True).name == expected


def test_a_run_resumes_on_a_card_of_another_size(quick, monkeypatch, caplog):
    rooms, train = [], BatchedEngine.train

    def on_a_card(megabytes, rounds):
        monkeypatch.setattr(
            "fedsim.preparation.training.default_chunk_megabytes", lambda _: megabytes
        )
        monkeypatch.setattr("fedsim.preparation.clients.default_chunk_megabytes", lambda _: None)
        return quick({"rounds": rounds}, resume=True)

    def noting(self, task, clients):
        rooms.extend([self.chunk_bytes // 2**20] * bool(task.round))
        return train(self, task, clients)

    monkeypatch.setattr(BatchedEngine, "train", noting)
    assert "chunk_megabytes" not in on_a_card(20_000, rounds=1).settings
    on_a_card(4000, rounds=2)
    assert rooms == [20_000, 4000]
    assert "chunk size in MiB was 20000 and is now 4000" in caplog.text


@pytest.mark.parametrize(
    "change", [{"device": "auto"}, {"kernels": "fastest"}, {"chunk_megabytes": 7}]
)
def test_the_devices_settings_may_change(quick, change):
    quick({"rounds": 3})
    resumed = quick(change, resume=True)
    torch.testing.assert_close(
        resumed.state_dict(), quick(out="whole").state_dict(), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA"),
        RuntimeError("can't allocate memory: you tried to"),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
    ],
)
def test_running_out_of_memory_shrinks_the_chunk_for_good(quick, monkeypatch, caplog, error):
    expected, sizes, train = quick(out="roomy"), [], BatchedEngine._train_chunk
    most = 2

    def cramped(self, task, chunk):
        if task.round:  # and not the trial
            sizes.append(len(chunk))
            if len(chunk) > most:
                raise error
        return train(self, task, chunk)

    monkeypatch.setattr(BatchedEngine, "_train_chunk", cramped)
    quick({"rounds": 3})
    assert "Memory ran out" in caplog.text and sizes[0] == 5
    sizes.clear()
    resumed = quick(resume=True)
    assert max(sizes) <= most
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict())
    most = 0
    with pytest.raises(RuntimeError, match="not even one client fits"):
        quick({"rounds": 7}, resume=True)
