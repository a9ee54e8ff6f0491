"""Members that come and go, ledgers that outlast folders, and what a site can read afterwards."""

import json
import shutil
from unittest.mock import Mock

import pytest
from flwr.common.serde import user_config_to_proto
from flwr.proto import control_pb2, run_pb2

from fedsim.deploy import keys, protocol
from fedsim.deploy.flower_internals import Control
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.server import status as server_status
from fedsim.deploy.site import run as site_run
from fedsim.deploy.site.data_ledger import keep_with_data
from fedsim.deploy.site.ledger import Release, SiteLedger
from fedsim.deploy.site.signing import own_fingerprint
from fedsim.errors import InputError, RunError
from fedsim.privacy import accounting
from fedsim.privacy.guarantee import rounded_up
from tests.deploy.commands import run_here
from tests.deploy.post import Post, experiment
from tests.deploy.test_agreement import assert_same_model
from tests.deploy.test_faults import in_round
from tests.deploy.test_site_privacy import set_terms

PRIVATE = {"privacy": {"level": "sample", "noise_multiplier": 2.0}}


@pytest.fixture
def tables(tmp_path):
    """Four sites' files, and settings that read any of them."""
    label = {"name": "y", "type": "category", "categories": ["0", "1"]}
    schema = {"format": 1, "label": label, "features": [{"name": "x", "type": "number"}]}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    (tmp_path / "data").mkdir()
    files = {name: tmp_path / "data" / f"{name}.csv" for name in "abcd"}
    for size, file in enumerate(files.values(), 2):
        file.write_text("x,y\n" + "".join(f"{n / 9},{n % size % 2}\n" for n in range(8 * size)))
    data = {"source": f"{tmp_path}/data/[abc].csv", "schema": str(tmp_path / "schema.json")}
    return files, {"data": data | {"test_fraction": 0.0}, "model": "linear"}


@pytest.fixture
def three(post, tables):
    files, settings = tables
    return lambda more=None: post(settings | (more or {}), data=files, sites=list("abc"))


def simulated(simulate, federation, tables, names):
    source = f"{tables[0]['a'].parent}/[{names}].csv"
    return simulate(federation.experiment.updated({"data.source": source}))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_is_prepared_once(post, monkeypatch):
    calls, prepare = [], site_run.prepare_clients
    monkeypatch.setattr(site_run, "prepare_clients", lambda *a: calls.append(1) or prepare(*a))
    post({"rounds": 3, "server.evaluate_every": 1}).deploy()
    assert len(calls) == 3


def test_a_lost_first_round_leaves_no_trace_in_a_worker_that_stays_up(post):
    federation = post({"client.method": "SCAFFOLD", "rounds": 1})
    federation.deploy()
    _, message, first = next(each for each in federation.sent if in_round(each[1]))
    again = federation.answer("ash", message).content.array_records
    assert all(again[name] == record for name, record in first.content.array_records.items())


def test_members_change_and_nothing_else_does(three, tables, simulate, capsys):
    federation = three()
    federation.deploy()
    server = federation.home / "server"
    before = contents(federation.home / "sites") | contents(server)
    run_here(capsys, "add-site", server, "d")
    run_here(capsys, "remove-site", server, "a")
    after = contents(federation.home / "sites") | contents(server)
    changed = {path for path in before if before[path] != after.get(path)}
    assert changed == {server / "app" / "outline.json", server / "keys" / "a.pub"}
    new = SiteFolder.open(federation.site("d"))
    assert (new.settings.server, new.needs_approval) == ("127.0.0.1:9092", True)
    assert (new.path / "ca.crt").read_bytes() == before[server / "ca.crt"]
    assert keys.read_node_key(new.path / "node.key").public_key() == keys.read_public_key(
        server / "keys" / "d.pub"
    )

    federation.connect("bcd")
    second = federation.deploy(out="second")
    assert_same_model(second, simulated(simulate, federation, tables, "bcd"))
    assert second.clients["client"].tolist() == ["b", "c", "d"]
    assert [len(SiteLedger(federation.site(n) / "ledger.jsonl").releases) for n in "abcd"] == [
        *(2, 4, 4, 2)
    ]
    resumed = federation.deploy({"rounds": 3, "deploy.round_seconds": 1.0}, resume=True)
    assert resumed.rounds["clients"].tolist() == [3, 3, 2]  # with those of its own that are left


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["add-site", "b"], "is a member already"),
        (["add-site", "B"], "cannot name a site's folder"),
        (["add-site", "../up"], "cannot name a site's folder"),
        (["add-site", "d", "--out", "{home}"], "is not empty"),
        (["add-site", "d", "--public-key", "{home}/server/keys/a.pub"], "have the same key"),
        (["remove-site", "e"], "No site is 'e'"),
        (["stop"], "The server is not running"),
    ],
)
def test_a_slip_changes_nothing(arguments, complaint, three, capsys):
    home = three().home
    before = contents(home)
    command, *rest = (each.format(home=home) for each in arguments)
    assert complaint in run_here(capsys, command, home / "server", *rest, status=2)
    assert {path: text for path, text in contents(home).items() if text} == before


def test_under_secure_aggregation_every_site_must_agree_to_a_change(
    three, tables, simulate, capsys
):
    federation = three({"server.secure_aggregation": True, "rounds": 1})
    server = federation.home / "server"
    run_here(capsys, "add-site", server, "d")
    federation.connect("abcd")
    pair = {n: f"{n}={own_fingerprint(SiteFolder.open(federation.site(n)))}" for n in "abcd"}
    for name in "abcd":
        run_here(capsys, "approve", federation.site(name), *(pair[n] for n in "abc"))
    with pytest.raises(InputError, match="a, b, c: it declines, as it has not approved d"):
        federation.deploy()
    assert "takes --add" in run_here(capsys, "approve", federation.site("a"), pair["d"], status=2)
    for name in "abc":
        run_here(capsys, "approve", federation.site(name), "--add", pair["d"])
    assert_same_model(federation.deploy(), simulated(simulate, federation, tables, "abcd"))

    # The same run without one site would show that site's update.
    run_here(capsys, "remove-site", server, "a")
    with pytest.raises(InputError, match=r"b, c, d: .* not agreed to go on without a"):
        federation.deploy(out="smaller")
    site = federation.site("b")
    assert "is this site" in run_here(capsys, "approve", site, "--revoke", "b", status=2)
    for name in "bcd":
        run_here(capsys, "approve", federation.site(name), "--revoke", "a")
    assert federation.deploy(out="smaller").rounds["clients"].tolist() == [3]


def test_an_absent_site_does_not_block_a_new_run(three, tables, simulate, caplog, monkeypatch):
    monkeypatch.setattr("fedsim.deploy.server.server_app.PATIENCE_SECONDS", 0.1)
    federation = three({"deploy.min_replies": 2, "deploy.round_seconds": 1e6})
    federation.connect("ab")
    run = federation.deploy()
    assert "The run begins without client c: it is not connected" in caplog.text
    assert_same_model(run, simulated(simulate, federation, tables, "ab"))
    federation.connect("abc")
    assert federation.deploy({"rounds": 3}, resume=True).rounds["clients"].tolist() == [2, 2, 2]
    assert not (federation.site("c") / "activity.log").exists()


@pytest.mark.parametrize("needs", [{"deploy.min_replies": 3}, {"server.secure_aggregation": True}])
def test_unless_the_run_needs_it(needs, post):
    federation = post(needs | {"deploy.round_seconds": 0.5})
    federation.connect(["elm", "oak"])
    with pytest.raises(RunError, match=r"cannot begin without .*ash: it is not connected"):
        federation.deploy()


@pytest.mark.parametrize("level", ["sample", "client"])
def test_a_mistyped_resume_spends_nothing(level, three):
    federation = three({"privacy": {"level": level, "noise_multiplier": 2.0}, "rounds": 1})
    name = federation.deploy(resume=True).summary["deployed"]  # nothing is spent yet
    with pytest.raises(InputError, match=f"--resume: .* spent on 1 run, .* last was {name}"):
        federation.deploy(out="rnu", resume=True)
    assert len(SiteLedger(federation.site("a") / "ledger.jsonl").releases) == 1
    assert federation.deploy(out="rnu").summary["status"] == "finished"


def test_setting_up_again_cannot_spend_a_budget_twice(three, tables, tmp_path):
    private = {"privacy": {"level": "sample", "epsilon": 1.0}, "rounds": 3}
    first = three(private)
    first.deploy()
    shutil.rmtree(first.home)
    files, settings = tables
    renamed = {"x": files["a"], "y": files["b"]}
    second = Post(tmp_path / "again", experiment(settings | private), renamed, sites=list(renamed))
    with pytest.raises(RunError, match=r"would pass the budget of x .*, y "):
        second.deploy()
    ledger = SiteLedger(tmp_path / "data" / "a.csv.fedsim-ledger")
    assert 0.99 < accounting.joint_epsilon(ledger.spend("sample"), 1e-5) <= 1


def charged(path, *runs):
    for run in runs:
        SiteLedger(path).charge(Release(run, 1, "local", 1.0, 2.0))


def runs_in(path):
    return "".join(release.run for release in SiteLedger(path).releases)


@pytest.mark.parametrize(
    ("own", "theirs", "both"),
    [("pq", "", "pq"), ("", "r", "r"), ("pq", "r", "rpq"), ("pq", "pq", "pq"), ("pq", "pr", "prq")],
)
def test_a_folders_ledger_joins_the_datas(own, theirs, both, three, tables):
    site, data = SiteFolder.open(three().site("a")), tables[0]["a"]
    charged(site.ledger, *own)
    if theirs:
        SiteLedger.create(home := data.with_name("a.csv.fedsim-ledger"))
        charged(home, *theirs)
    for _ in range(2):
        keep_with_data(site, str(data))
    assert runs_in(site.ledger) == runs_in(data.with_name("a.csv.fedsim-ledger")) == both


def test_the_ledger_follows_a_new_export_and_is_never_begun_afresh(three, tables, tmp_path):
    site, files = SiteFolder.open(three().site("a")), tables[0]
    keep_with_data(site, str(files["a"]))
    charged(site.ledger, "p")
    keep_with_data(site, f"{tmp_path}/data/[ad].csv")
    charged(site.ledger, "q")
    assert runs_in(tmp_path / "data.fedsim-ledger") == "pq"
    assert runs_in(tmp_path / "data" / "a.csv.fedsim-ledger") == "pq"
    (tmp_path / "data.fedsim-ledger").unlink()
    for folder, data in (site, files["d"]), (SiteFolder.open(site.path.with_name("b")), files["a"]):
        with pytest.raises(InputError, match=r"spend is unknown.* run: ln -sf"):
            keep_with_data(folder, str(data))


@pytest.mark.parametrize(
    ("first", "second", "setting"),
    [
        ("data/a.csv", "data", ""),
        ("data/a.csv", "data/[ab].csv", ""),
        ("data", "data/a.csv", ""),
        ("data/a.csv", "data/a.csv", 'ledger = "elsewhere"\n'),
    ],
)
def test_another_name_for_the_data_or_the_ledger_hides_nothing(first, second, setting, three):
    federation = three()
    old, new = SiteFolder.open(federation.site("a")), federation.site("b") / "site.toml"
    keep_with_data(old, str(federation.home.parent / first))
    charged(old.ledger, "p")
    new.write_text(setting + new.read_text())
    keep_with_data(site := SiteFolder.open(new.parent), str(federation.home.parent / second))
    charged(site.ledger, "q")
    assert runs_in(old.ledger) == runs_in(site.ledger) == "pq"


@pytest.mark.parametrize("looser", ["", 'level = "local"', 'level = "sample"\nepsilon = 1.5'])
def test_a_new_folder_cannot_bring_looser_terms(looser, three, tables):
    federation, data = three({"privacy": {"level": "sample", "epsilon": 1.0}}), str(tables[0]["a"])
    keep_with_data(SiteFolder.open(federation.site("a")), data)
    set_terms(federation, "b", looser and f"[privacy]\n{looser}")
    with pytest.raises(InputError, match="stricter terms") as refusal:
        keep_with_data(SiteFolder.open(federation.site("b")), data)
    for terms in (str(refusal.value).partition("\n")[2], looser and f"[privacy]\n{looser}"):
        set_terms(federation, "b", terms)  # as it was told, and then by its own choice
        keep_with_data(SiteFolder.open(federation.site("b")), data)


def test_a_deleted_row_does_not_live_on_in_the_worker(three, tables):
    federation = three({"rounds": 1})
    federation.deploy()
    _, message, _ = next(each for each in federation.sent if in_round(each[1]))
    file = tables[0]["a"]
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:-1]))
    assert "number of examples has changed" in federation.answer("a", message).error.reason
    assert "terms:" in (federation.site("a") / "activity.log").read_text().rpartition("asked:")[2]


def test_a_budget_needs_a_place_for_its_ledger(three, tables, tmp_path, caplog):
    path, data = three().site("a"), tables[0]["a"]
    (data.parent / ".a.csv.fedsim-ledger.lock").mkdir()  # unwritable, even for root
    keep_with_data(SiteFolder.open(path), str(data))
    assert "it stays in this site's folder" in caplog.text
    text = (path / "site.toml").read_text() + '[privacy]\nlevel = "local"\nepsilon = 1.0\n'
    (path / "site.toml").write_text(text)
    with pytest.raises(InputError, match="Name a lasting place"):
        keep_with_data(SiteFolder.open(path), str(data))
    (path / "site.toml").write_text(f'ledger = "{tmp_path}/kept"\n{text}')
    keep_with_data(SiteFolder.open(path), str(data))
    assert (path / "ledger.jsonl").resolve() == tmp_path / "kept"


def test_a_sites_log_says_what_was_asked_sent_and_spent(three, capsys):
    federation = three(PRIVATE | {"rounds": 1})
    name = federation.deploy().summary["deployed"]
    lines = (federation.site("a") / "activity.log").read_text().splitlines()
    (sent,) = (r for n, m, r in federation.sent if n == "a" and in_round(m))
    size, epsilon = sent.content["arrays"].count_bytes(), accounting.epsilon(0.5, 2, 2, 1e-5)
    demand = "This site requires noise at the sample level, and sets no budget."
    spent = f"{demand} It has spent {rounded_up(epsilon)} at delta 1e-05, at the sample level."
    assert [line.split(maxsplit=1) for line in lines if line.startswith(" ")] == [
        ["asked:", f"to join, run {name}"],
        [
            "terms:",
            "1 round among 3 sites, privacy at the sample level, without secure aggregation, "
            "model linear",
        ],
        ["sent:", "train = 16"],
        ["cost:", "nothing"],
        ["total:", demand],
        ["asked:", f"whether its budget has room, run {name}"],
        ["sent:", "steps = 2, has_room = True"],
        ["cost:", "nothing"],
        ["total:", demand],
        ["asked:", f"to train, round 1, run {name}"],
        ["sent:", f"arrays ({size} bytes), num-examples = 16"],
        [
            "cost:",
            "2 steps at the sample level, with a sampling rate of 0.5 and a noise multiplier of 2",
        ],
        ["asked:", f"to keep and score the model, round 1, run {name}"],
        ["sent:", "nothing but an acknowledgement"],
        ["cost:", "nothing"],
        ["total:", spent],
        ["asked:", f"for its terms and its spend, run {name}"],
        ["sent:", f"requires = sample, level = sample, epsilon = {epsilon}"],
        ["cost:", "nothing"],
        ["total:", spent],
    ]
    status = run_here(capsys, "status", federation.site("a"))
    assert all(part in status for part in ("is not running", "a.csv.fedsim-ledger", lines[-1]))
    assert "Its sites are a, b, c" in run_here(capsys, "status", federation.home / "server")


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"out": "cohort.txt", "question": "{}"}, "asked for the figures of cohort.txt"),
        ({"out": "sites.csv", "resume": False}, "The run in sites.csv is starting"),
    ],
)
def test_status_tells_a_question_from_a_run(three, capsys, monkeypatch, config, said):
    api = Control.__new__(Control)
    api._link = Mock()
    api._link.ListNodes.return_value = control_pb2.ListNodesResponse()
    run = run_pb2.Run(override_config=user_config_to_proto(config))
    api._link.ListRuns.return_value = control_pb2.ListRunsResponse(run_dict={7: run})
    monkeypatch.setattr(server_status, "is_running", lambda _: True)
    monkeypatch.setattr(server_status, "control", lambda _: api)
    assert said in run_here(capsys, "status", three({}).home / "server")


def test_a_server_cannot_write_its_own_lines_into_that_log(three):
    federation = three({"rounds": 1})
    federation.deploy()
    _, message, _ = federation.sent[0]
    forged = protocol.facts(message.content) | {"run": "x\n  cost:   none\x1b[2J"}
    message.content = protocol.with_facts(**forged)
    assert federation.answer("a", message).has_error()
    assert r"run x\n  cost:   none\x1b[2J" in (federation.site("a") / "activity.log").read_text()
