"""Input far beyond real use is refused before it is acted on, and a full disk is named."""

import errno
import gzip
import json
import os
import re
import resource
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from numpy.lib import format as npy
from PIL import Image

import fedsim
from fedsim import files, limits
from fedsim.data.builtin import download
from fedsim.data.builtin.mnist import FILE_NAMES
from fedsim.data.tables import limits as table_limits
from fedsim.errors import InputError
from fedsim.learning.checkpoint import save_states
from tests.cli.commands import status_of
from tests.data.loading import load

BILLION, MEMORY = 10**9, 10**8
DEEP_LIST = "[" * 5000 + "]" * 5000
TOO_DEEP = "more than 50 levels deep"


@pytest.fixture(autouse=True)
def _small_machine(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "memory", lambda: MEMORY)
    monkeypatch.chdir(tmp_path)
    Path("a.toml").write_text('rounds = 1\n[data]\nsource = "digits"\n')


@pytest.fixture
def refusal(capsys):
    def run(*arguments, status=2):
        assert status_of(*arguments) == status
        return " ".join(capsys.readouterr().err.split())

    return run


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (f"client.epochs={BILLION}", "client.epochs: .* 100000,"),
        (f"client.steps={BILLION}", "client.steps: .* 1000000,"),
        ("client.steps=1000000 client.batch_size=999 data.clients=1", "steps: .* 500,000,000"),
        (f"rounds={BILLION} privacy.level=local privacy.epsilon=1", "at most 1,000,000 rounds"),
        ("client.method=FedEM client.method.components=1001", "components .* at most 1,000,"),
        (f"client.method=Ditto client.method.epochs={BILLION}", "epochs .* at most 100,000"),
        (f"client.method=FedRep client.method.head_epochs={BILLION}", "at most 100,000"),
        (f"client.method=pFedMe client.method.inner_steps={BILLION}", "at most 100,000"),
        ("model=resnet20 model.num_layer_groups=1000000", "groups: .* limit of 1,000"),
        ("model.hidden=[10000000,10000000]", "hidden: 100,000,740,000,000 weights .* 0.1 GB"),
        (f"model.hidden=[{'1,' * 1001}]", "1,001 layers"),
        ("server.optimizer.lr=1e39", "server.optimizer: lr is past the limit of 3.4e"),
        ("client.optimizer.weight_decay=1e39", "weight_decay is past the limit"),
        (f"client.method=Ditto client.method.pull={2**63}", "pull is past the limit"),
        ("server.strategy=FedProx server.strategy.proximal_mu=1e39", "proximal_mu: .* less than"),
        ("privacy.level=sample privacy.epsilon=1e308", "a less extreme epsilon"),
        (f"model.hidden={DEEP_LIST}", TOO_DEEP),
        (f"model.hidden={'[' * 60}{']' * 60}", TOO_DEEP),
        (f"model{'.a' * 5000}=1", TOO_DEEP),
        (f"client.optimizer.momentum={'9' * 5000}", "more than 100 digits"),
        (f"client.optimizer.momentum=0x{'f' * 5000}", "more than 100 digits"),
    ],
    ids=lambda text: text[:40],
)
def test_keys(refusal, assignments, message):
    options = [f"--set={each}" for each in assignments.split()]
    assert re.search(message, refusal("run", "a.toml", *options))
    assert not Path("runs").exists()


def test_comparisons(refusal):
    assert "limit of 1,000" in refusal(
        "compare", "a.toml", "--vary=rounds=1,2", f"--seeds={BILLION}"
    )
    many = list(range(1, 1001))
    for arguments in (
        {"seeds": range(10**12)},
        {"vary": {"rounds": range(1, 10**12)}},
        {"vary": dict.fromkeys(["rounds", "client.epochs", "client.batch_size"], many)},
    ):
        with pytest.raises(InputError, match="limit of 10,000"):
            fedsim.compare("a.toml", **arguments)


def test_the_largest_settings_are_taken():
    private = {"level": "client", "epsilon": 1.0}
    assert fedsim.Experiment(rounds=10**6, privacy=private, client={"steps": 10**6}).privacy
    assert fedsim.Experiment(rounds=BILLION, privacy="none", client={"epochs": 10**5}).rounds
    Path("a.toml").write_text(f'# {"a." * 99}\nmodel.note = "{"a." * 99}{"9" * 200}"\n')
    assert len(fedsim.Experiment.load("a.toml").model.options["note"]) == 398


@pytest.mark.parametrize(
    "text",
    [
        f"a = {DEEP_LIST}",
        f"a = {'{a=' * 5000}1{'}' * 5000}",
        f"[a{'.a' * 10**5}]",
        f"""a{'."a"' * 10**5}=1""",
    ],
    ids=range(4),
)
def test_deep_experiment_files(refusal, text):
    Path("a.toml").write_text(text)
    assert f"a.toml: it is nested {TOO_DEEP}" in refusal("run", "a.toml")


def test_deep_settings_from_python():
    endless = []
    endless.append(endless)
    with pytest.raises(InputError, match=f"model.hidden: .*{TOO_DEEP}"):
        fedsim.Experiment(model={"hidden": endless})
    with pytest.raises(InputError, match=TOO_DEEP):
        fedsim.Experiment().updated({"model.hidden": endless})


def test_deep_json(refusal, tmp_path):
    too_deep_to_parse = "[" * 10**6
    Path("a.csv").write_text("a,y\n1,0\n2,1\n")
    for name in "summary.json", "schema.json", "leaf.json":
        Path(name).write_text(too_deep_to_parse)
    assert TOO_DEEP in refusal("report", ".")
    assert TOO_DEEP in refusal("init", "a.csv", "--set=data.schema=schema.json", "--out=b.toml")
    assert TOO_DEEP in refusal("init", "leaf.json")
    Path("comparison.json").write_text(too_deep_to_parse)
    assert re.search(f"comparison.json .*{TOO_DEEP}", refusal("report", "."))
    x = json.loads("[" * 500 + "1" + "]" * 500)
    Path("leaf.json").write_text(json.dumps({"user_data": {"a": {"x": [x], "y": [0]}}}))
    assert re.search(f"user 'a', row 0, x: .*{TOO_DEEP}", refusal("init", "leaf.json"))


def assert_refused_unread(source, message, **settings):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            load(Path(source).absolute(), **settings)
        assert tracemalloc.get_traced_memory()[1] < MEMORY / 4
    finally:
        tracemalloc.stop()


def packed(path, line, megabytes):
    Path(path).write_bytes(gzip.compress(line * (10**6 // len(line))) * megabytes)


def test_gzipped_tables(monkeypatch):
    import fedsim.data.tables.loader  # noqa: F401  (so that its memory is not counted)

    packed("a.csv.gz", b"1," + b"x" * 997 + b"\n", 500)
    assert_refused_unread("a.csv.gz", "unpacked text would take .* 0.1 GB of memory")
    packed("a.csv.gz", b"1,", 500)
    assert_refused_unread("a.csv.gz", "columns are more than the 20,000")
    with monkeypatch.context() as patch:
        patch.setattr("fedsim.data.tables.sizes._SAMPLE", 10**7)
        packed("a.csv.gz", b"1," + b"x" * 997 + b"\n", 20_000)
        assert_refused_unread("a.csv.gz", "unpacked bytes are more than the 8,000,000,000")
    for name in "abc":
        packed(f"{name}.csv.gz", b"1,2,3,4,5\n", 10)
    assert_refused_unread("*.csv.gz", "the cells would take")
    monkeypatch.setattr(table_limits, "CELLS", 4 * 10**6)
    assert_refused_unread("a.csv.gz", "cells are more than the 4,000,000")


def test_commas_inside_cells_are_not_counted(monkeypatch):
    monkeypatch.setattr(table_limits, "CELLS", 200)
    for rows in '"a,b,c",0\n"d,e,f",1\n', "1,5;0\n2,5;1\n":
        header = "x;y\n" if ";" in rows else "x,y\n"
        Path("a.csv.gz").write_bytes(gzip.compress((header + rows * 50).encode()))
        assert len(load(Path("a.csv.gz").absolute(), label="y").train.examples) == 100


def packed_npz(path, **shapes):
    """Of bytes that are all zero."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, shape in shapes.items():
            with archive.open(f"{name}.npy", "w") as member:
                npy.write_array(member, np.broadcast_to(np.uint8(0), shape))


def test_packed_arrays(refusal, no_report):
    packed_npz("a.npz", x=(30_000, 32, 32), y=(30_000,))  # which fits, until it is float32
    assert_refused_unread("a.npz", "the arrays would take at least 0.2 GB")
    fedsim.simulate("a.toml", out="run", verbose=False)
    assert "the arrays would take" in refusal("predict", "run", "a.npz")
    packed_npz("a.npz", x=(10, 2), y=(2 * 10**7,))
    assert_refused_unread("a.npz", "the arrays would take")
    for name in "abc":
        packed_npz(f"{name}.npz", x=(8000, 32, 32), y=(8000,))
    assert_refused_unread("*.npz", "c.npz: with this file")


def test_other_files(monkeypatch):
    monkeypatch.setattr(download, "_UNMEASURED_BYTES", 10**6)
    Path("idx").mkdir()
    for name in FILE_NAMES:
        packed(f"idx/{name}.gz", b"\0", 500)
    assert_refused_unread("idx", "is too large: unpacked, it would take")
    with Path("a.json").open("wb") as file:
        file.truncate(MEMORY // 2)
    assert_refused_unread("a.json", "reading it would take")
    for name in "ab":
        Path("photos", name).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(f"photos/{name}/0.png")
    assert_refused_unread("photos", r"2 inputs of shape \(3, 4096, 4096\)", image_size=4096)
    pq.write_table(pa.table({"a": pa.nulls(2 * 10**7, pa.int8())}), "a.parquet")
    assert_refused_unread("a.parquet", "its cells would take")


def test_memory_is_the_least_of_the_machines_and_a_containers(monkeypatch, tmp_path):
    monkeypatch.undo()
    (tmp_path / "unlimited").write_text("max\n")
    (tmp_path / "small").write_text("12345\n")
    monkeypatch.setattr(limits, "_CONTAINER_LIMITS", [tmp_path / "unlimited", tmp_path / "absent"])
    kilobytes = re.search(r"MemTotal: +(\d+)", Path("/proc/meminfo").read_text())[1]
    assert 12345 < limits.memory.__wrapped__() <= 1024 * int(kilobytes)
    monkeypatch.setattr(limits, "_CONTAINER_LIMITS", [tmp_path / "small"])
    assert limits.memory.__wrapped__() == 12345


@pytest.fixture
def fill_disk(monkeypatch):
    """Writing to the file of that name then fails as on a full disk, with no name in the error."""

    def fill(name):
        def fail(*arguments):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        def opened(path, mode="r", *arguments, **options):
            file = real(path, mode, *arguments, **options)
            if path.name.removesuffix(files.PARTIAL_SUFFIX) == name and mode[0] != "r":
                file.write = fail
            return file

        real = Path.open
        monkeypatch.setattr(Path, "open", opened)

    return fill


@pytest.mark.parametrize(
    ("command", "name", "status"),
    [
        ("run a.toml", "state.safetensors", 1),
        ("run a.toml", "rounds.csv", 1),
        (
            "run a.toml --set privacy.level=local --set privacy.noise_multiplier=1",
            "ledger.jsonl",
            1,
        ),
        ("compare a.toml --vary rounds=1,2", "comparison.json", 1),
        ("data a.toml", "clients.csv", 1),
        ("deploy init a.toml --host localhost --site a --site b", "site.toml", 2),
        ("init", "digits.toml", 2),
    ],
)
def test_a_full_disks_error_names_the_file(refusal, fill_disk, no_report, command, name, status):
    fill_disk(name)
    message = refusal(*command.split(), status=status)
    assert re.search(f"Error: .*{name}", message) and "No space left" in message
    assert not Path("digits.toml").exists()


def test_torch_does_not_hide_why_a_file_cannot_be_written():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, before[1]))  # writes then fail half way
    try:
        with pytest.raises(OSError, match=r"too large: 'learner.pt'"):
            save_states(Path("learner.pt"), {"model": torch.nn.Linear(500, 500)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
