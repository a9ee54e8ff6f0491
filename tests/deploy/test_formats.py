"""What a deployment stores and sends, in today's formats.

If a test of what is written fails, raise that FORMAT, and go on reading the old one too.
"""

import copy
import json
import re
import shutil
import tomllib

import pytest
import safetensors.torch

import fedsim
from fedsim.deploy import protocol
from fedsim.deploy.folders import ServerFolder, SiteFolder
from fedsim.deploy.outline import Outline
from fedsim.deploy.server.roster import Roster
from fedsim.deploy.site import kept_state
from fedsim.deploy.site.approval import approved
from fedsim.deploy.site.ledger import Release, SiteLedger
from fedsim.errors import InputError
from tests.deploy.post import CODE, Post, experiment

# A resumed run compares it with the one in its sites.json, whichever version wrote that.
OUTLINE_DIGEST = "5a8c0a565a5c8220fc9d760d67da80109fff4d2e0094980e052a7c7091490ee3"


def deployed(home, settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedsim.results.report.write_report", lambda run: None)
        patch.setattr("fedsim.deploy.apps.print_notices", lambda: None)
        federation = Post(home, experiment({"rounds": 1} | settings))
        federation.written = {str(p.relative_to(home)) for p in home.rglob("*") if p.is_file()}
        federation.run_name = federation.deploy().summary["deployed"]
    return federation


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    privacy = {"level": "sample", "noise_multiplier": 4.0, "epsilon": 3.0}
    settings = {"privacy": privacy, "client.method": "FedPer"}
    return deployed(tmp_path_factory.mktemp("private"), settings)


def test_the_folders(private):
    experiment_files = {"experiment.toml", "outline.json"}
    assert {name for name in private.written if not name.startswith(("sites/e", "sites/o"))} == {
        *(f"server/{name}" for name in ("server.toml", "nginx.conf", "ca.crt")),
        *(f"server/{name}" for name in ("server.crt", "server.key")),
        *(f"server/keys/{name}.pub" for name in ("ash", "elm", "oak")),
        *(f"server/app/{name}" for name in (*experiment_files, "fedsim_app.py", "pyproject.toml")),
        *(f"sites/ash/{name}" for name in (*experiment_files, "site.toml", "ledger.jsonl")),
        *(f"sites/ash/{name}" for name in ("ca.crt", "node.key")),
    }
    assert tomllib.loads((private.home / "server/server.toml").read_text()) == {
        "format": 1,
        "port": 9092,
        "control_port": 9093,
    }
    assert tomllib.loads((private.site("ash") / "site.toml").read_text()) == {
        "format": 2,
        "name": "ash",
        "server": "127.0.0.1:9092",
        "privacy": {"level": "sample", "epsilon": 3.0, "delta": 1e-5},
    }


def test_the_app_which_runs_on_whatever_fedsim_is_installed_later(private):
    app = private.home / "server" / "app"
    assert [line for line in (app / "fedsim_app.py").read_text().splitlines() if line] == [
        "from pathlib import Path",
        "from fedsim.deploy.apps import client_app, server_app",
        "server = server_app(Path(__file__).parent)",
        "client = client_app(Path(__file__).parent)",
    ]
    table = tomllib.loads((app / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    assert table["config"] == {"out": "", "resume": False, "question": ""}


def test_the_outline_and_the_roster(private):
    assert json.loads((private.site("ash") / "outline.json").read_text()) == {
        "format": 1,
        "sites": ["ash", "elm", "oak"],
        "inputs": {"shape": [6], "dtype": "float32"},
        "label": {"shape": [], "dtype": "int64"},
        "target": {"kind": "class", "outputs": 3, "classes": [*"012"], "shift": 0.0, "scale": 1.0},
        "at_server": [],
        "public": [],
    }
    assert json.loads((private.home / "run" / "sites.json").read_text()) == {
        "format": 2,
        "run": private.run_name,
        "sites": ["ash", "elm", "oak"],
        "outline": OUTLINE_DIGEST,
        "sizes": {"train": [16, 21, 42]},
        "offers": {},
        "absent": [],
    }


def test_a_sites_ledger_and_state(private):
    assert (private.site("ash") / "ledger.jsonl").read_text() == (
        '{"format": 1}\n'
        f'{{"run": "{private.run_name}", "round": 1, "level": "sample", "sample_rate": 0.5, '
        '"noise_multiplier": 4.0, "steps": 2}\n'
    )
    state = private.site("ash") / "runs" / private.run_name / "state-1.safetensors"
    with safetensors.safe_open(state, "pt") as file:
        assert json.loads(file.metadata()["fedsim"])["format"] == 2
    kept = kept_state.load(state.parent, 1)
    assert (kept["each"], kept["clients"]) == ({}, [0])
    assert sorted(kept["rows"]) == ["fc2.bias", "fc2.weight"]


def form_of(content):
    """Each record's keys, and those of the facts."""
    facts = protocol.facts(content) if "fedsim" in content else {}
    return {name: list(facts if name == "fedsim" else record) for name, record in content.items()}


def exchanges(federation):
    return {
        message.metadata.message_type: (form_of(message.content), form_of(reply.content))
        for name, message, reply in federation.sent
        if name == "ash"
    }


HEADING = ["fedsim", "protocol", "run", "site", "sites", "outline", "examples"]


def test_the_messages_of_a_private_run(private):
    model, in_round = {"arrays": ["parameters"]}, [*HEADING, "round", "turn"]
    statistics = "statistics_noise", "statistics_steps"
    assert exchanges(private) == {
        "query.join": ({"fedsim": [*HEADING, "model", "if_unspent"]}, {"fedsim": ["train"]}),
        "query.budget": (
            {"fedsim": [*HEADING, "noise_multiplier", "planned", *statistics]},
            {"fedsim": ["steps", "has_room"]},
        ),
        "train": (
            model
            | {"config": ["server-round"], "fedsim": [*in_round, "noise_multiplier", "planned"]},
            model | {"metrics": ["num-examples"]},
        ),
        "evaluate": (model | {"buffers": [], "fedsim": in_round}, {"fedsim": []}),
        "query.spend": (
            {"fedsim": [*HEADING, "level"]},
            {"fedsim": ["requires", "budget", "level", "epsilon"]},
        ),
    }
    assert {protocol.facts(message.content)["protocol"] for _, message, _ in private.sent} == {3}


def test_the_messages_of_a_plain_run(tmp_path):
    federation = deployed(tmp_path, {"model": f"{CODE}:normalised"})
    buffers = ["1.running_mean", "1.running_var", "1.num_batches_tracked"]
    model, in_round = {"arrays": ["parameters"], "buffers": buffers}, [*HEADING, "round", "turn"]
    assert exchanges(federation) == {
        "query.join": (
            {"fedsim": [*HEADING, "model", "if_unspent"]},
            {"fedsim": ["train", "test", "validation"]},
        ),
        "train": (
            model | {"config": ["server-round"], "fedsim": in_round},
            model | {"metrics": ["num-examples", "train_loss"]},
        ),
        "evaluate": (model | {"fedsim": in_round}, {"fedsim": ["test"]}),
        "query.spend": ({"fedsim": [*HEADING, "level"]}, {"fedsim": ["gap"]}),
    }
    totals = protocol.facts(federation.sent[-4][2].content)["test"]
    assert set(totals) == {
        *("rows", "loss", "accuracy", "labelled", "right", "predicted", "pairs", "wins")
    }


def test_what_every_version_must_understand():
    record = protocol.with_facts(name="ash").config_records["fedsim"]
    assert dict(record) == {"json": '{"name": "ash"}'}
    assert (protocol.NAME, protocol.DECLINED) == ("query.name", 100)


@pytest.mark.parametrize("other", [{"protocol": 1}, {"fedsim": "0.0.0"}])
def test_a_site_declines_every_message_of_another_version(other, private, monkeypatch):
    monkeypatch.setattr("fedsim.deploy.apps.print_notices", lambda: None)
    ledger = (private.site("ash") / "ledger.jsonl").read_text()
    messages = [copy.deepcopy(message) for name, message, _ in private.sent if name == "ash"]
    for message in messages:  # another version's facts may all be others
        message.content = protocol.with_facts(message.content, **protocol.versions() | other)
    errors = [private.answer("ash", message).error for message in messages]
    reason = f"it has another version of fedsim, {fedsim.__version__} (protocol 3)"
    assert [(error.code, error.reason) for error in errors] == [(protocol.DECLINED, reason)] * 5
    assert (private.site("ash") / "ledger.jsonl").read_text() == ledger


READERS = {
    "server/server.toml": lambda file: ServerFolder.open(file.parent),
    "sites/ash/site.toml": lambda file: SiteFolder.open(file.parent),
    "sites/ash/outline.json": lambda file: Outline.read(file.parent),
    "sites/ash/ledger.jsonl": SiteLedger,
    "sites/ash/approved-code.json": lambda file: approved(SiteFolder(file.parent, None)),
    "run/sites.json": lambda file: Roster.load(file.parent),
}
NEWER, UNSTATED = (
    "has format 9, and this fedsim reads up to format [12]",
    "does not state its format",
)


@pytest.mark.parametrize("name", READERS)
def test_a_file_of_a_newer_format_or_of_none_is_refused(name, private, tmp_path):
    file = tmp_path / name.rpartition("/")[2]
    text = shutil.copyfile(private.home / name, file).read_text()
    READERS[name](file)
    file.write_text(re.sub("[12]", "9", text, count=1))  # the format comes first
    with pytest.raises(InputError, match=NEWER):
        READERS[name](file)
    file.write_text(text.replace("format", "other", 1))
    with pytest.raises(InputError, match=UNSTATED):
        READERS[name](file)


@pytest.mark.parametrize(
    ("header", "complaint"),
    [
        ({"fedsim": '{"format": 3}'}, "has format 3, and this fedsim reads up to format 2"),
        (None, UNSTATED),
    ],
)
def test_so_is_a_sites_state(header, complaint, tmp_path):
    safetensors.torch.save_file({}, tmp_path / "state-1.safetensors", header)
    with pytest.raises(InputError, match=complaint):
        kept_state.load(tmp_path, 1)


@pytest.mark.parametrize("zeros", [1, 30, 150])
def test_a_sites_ledger_whose_end_is_zeroed_is_damaged_not_torn(zeros, tmp_path):
    SiteLedger.create(path := tmp_path / "ledger.jsonl")
    for round in (1, 2):
        SiteLedger(path).charge(Release("run", round, "sample", 0.5, 4.0, 2))
    path.write_bytes(path.read_bytes()[:-zeros] + bytes(zeros))
    with pytest.raises(InputError, match=r"ledger\.jsonl is missing or damaged.*zeroed"):
        SiteLedger(path)
