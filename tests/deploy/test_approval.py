"""A server that sends what the site has not allowed. The site runs and sends nothing."""

import copy
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from flwr.app import Context, RecordDict

from fedsim.deploy import protocol
from fedsim.deploy.apps import client_app
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.site.ledger import SiteLedger
from fedsim.errors import InputError
from tests.deploy.commands import run_here
from tests.deploy.test_faults import in_round
from tests.deploy.test_formats import deployed

NET = """\
from os import system

from torch import nn

import {parts}


def make(note=""):
    return nn.Sequential(nn.Linear(6, {parts}.WIDTH), nn.Linear({parts}.WIDTH, 3))


def other():
    return make()
"""


@pytest.fixture
def federation(post, tmp_path, monkeypatch):
    """After one honest run, whose messages the server then sends again with another app."""
    parts = f"parts_{tmp_path.name}"  # the server's copy stays imported in this process
    (tmp_path / "net.py").write_text(NET.format(parts=parts))
    (tmp_path / f"{parts}.py").write_text("WIDTH = 4\n")
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path / "lib"])  # users add a Path too
    made = post({"model": f"{tmp_path}/net.py:make", "rounds": 1})
    made.deploy()
    made.trusting, made.parts, made.mark = False, f"{parts}.py", tmp_path / "ran"
    made.code = made.home / "server" / "app" / "code" / "0"
    made.honest = [message for name, message, _ in made.sent if name == "ash"]
    made.send(made.experiment)
    return made


def leave_a_mark(federation, file):
    with (federation.app / file).open("a") as code:
        code.write(f"\nopen({str(federation.mark)!r}, 'w').close()\n")


def edit(federation, old, new):
    file = federation.app / "experiment.toml"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def assert_refused(federation, reason):
    site = federation.site("ash")
    spent, federation.bundle = (site / "ledger.jsonl").read_text(), None
    # Its spend it tells from its ledger, without opening the app.
    for message in (m for m in federation.honest if m.metadata.message_type != protocol.SPEND):
        reply = federation.answer("ash", message)
        assert (reply.has_content(), reply.error.code) == (False, protocol.DECLINED)
        assert reason in reply.error.reason
    assert not federation.mark.exists()
    assert (site / "ledger.jsonl").read_text() == spent
    assert reason in (site / "activity.log").read_text().rpartition("asked:")[2]


def test_the_same_app_is_answered(federation):
    assert not any(federation.answer("ash", each).has_error() for each in federation.honest)


@pytest.mark.parametrize("file", ["code/0/net.py", "code/0/{parts}"])
def test_altered_code(file, federation):
    leave_a_mark(federation, file.format(parts=federation.parts))
    assert_refused(federation, "it has not approved the code of model")


def test_an_altered_app(federation):
    leave_a_mark(federation, "fedsim_app.py")
    assert_refused(federation, "the app is not fedsim's own")


def test_an_unapproved_file(federation):
    leave_a_mark(federation, "code/0/hook.py")
    edit(federation, "[client]", '[client]\ncallbacks = [{ name = "code/0/hook.py:Hook" }]')
    assert_refused(federation, "it has not approved the code of client.callbacks")


def test_a_file_that_approved_code_would_import(federation):
    leave_a_mark(federation, "code/0/os.py")
    assert_refused(federation, "it has not approved the code of model")


def test_a_stray_file_never_reaches_the_site(federation):
    leave_a_mark(federation, "code/0/stray.py")
    assert not any(federation.answer("ash", each).has_error() for each in federation.honest)
    assert not [*federation.site("ash").rglob("stray*"), *federation.mark.parent.glob("ran")]


@pytest.mark.parametrize(
    ("instead", "reason"),
    [
        ('net.py:system"\ncommand = "touch {mark}"', "it has not approved the code of model"),
        ('net.py:other"', "it has not approved the code of model"),
        ('net.py:make"\nnote = "/etc/passwd"', "it has not approved the code of model"),
        ('../../../{mark}.py:make"', "model names a file that did not come"),
    ],
)
def test_an_approved_file_serves_only_as_it_was_approved(instead, reason, federation):
    edit(federation, 'net.py:make"', instead.format(mark=federation.mark))
    assert_refused(federation, reason)


@pytest.mark.parametrize(
    ("table", "setting", "reason"),
    [
        ("model", 'loss = "os.system"', "model.loss names 'os.system', which is not part"),
        ("model", 'metric = "{file}:f"', "model.metric names a file that did not come"),
        ("client", 'method = "subprocess.run"', "client.method names 'subprocess.run'"),
        ("client", 'optimizer = "torch.optim.os.system"', "client.optimizer names 'torch.optim.os"),
        ("client", 'compression = "{file}:f"', "client.compression names a file"),
        ("client", 'callbacks = ["webbrowser"]', "client.callbacks names 'webbrowser'"),
        ("client", 'callbacks = [{{ name = "CSVLog", path = "{mark}" }}]', "only to a plain name"),
        ("client", 'callbacks = [{{ name = "CSVLog", path = "a/../.." }}]', "only to a plain name"),
    ],
)
def test_a_setting_that_names_a_module_or_a_path(table, setting, reason, federation, tmp_path):
    leave_a_mark(federation, file := tmp_path / "at_the_site.py")
    line = setting.format(file=file, mark=federation.mark)
    edit(federation, f"[{table}]", f"[{table}]\n{line}")
    assert_refused(federation, reason)


def test_the_servers_own_code_and_data_settings_mean_nothing_at_a_site(federation):
    leave_a_mark(federation, "code/0/theirs.py")
    edit(federation, "[data]", '[server]\nstrategy = "code/0/theirs.py:S"\n[data]')
    edit(federation, "[data]", '[data]\npartition = "code/0/theirs.py:split"')
    assert not any(federation.answer("ash", each).has_error() for each in federation.honest)
    assert not federation.mark.exists()


@pytest.fixture(scope="module")
def spent(tmp_path_factory):
    made = deployed(
        tmp_path_factory.mktemp("spent"), {"privacy": {"level": "sample", "epsilon": 2.0}}
    )
    made.mark = made.home / "ran"
    made.honest = [message for name, message, _ in made.sent if name == "ash" and in_round(message)]
    return made


def test_a_request_beyond_the_budget(spent):
    assert_refused(spent, "this round would pass its budget of epsilon 2")


@pytest.mark.parametrize("fact", ["planned", "round", "turn", "noise_multiplier"])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1, "1"])
def test_no_odd_number_gets_round_the_budget(fact, value, spent):
    """A count of NaN would drop out of a sum, and so be priced as nothing."""
    message = copy.deepcopy(spent.honest[0])
    asked = protocol.facts(message.content) | {"noise_multiplier": 1e-9, fact: value}
    message.content = protocol.with_facts(message.content, **asked)
    assert spent.answer("ash", message).error.reason == f"the message's {fact} is not valid"


def test_under_terms_no_built_in_callback_follows_the_exact_loss(post):
    federation = post({"privacy": {"level": "local", "noise_multiplier": 9.0}})
    with pytest.raises(InputError, match="under its terms it runs no EarlyStopping"):
        federation.deploy(
            {"client.callbacks": [{"name": "EarlyStopping", "monitor": "train_loss"}]}
        )


def test_the_servers_paths_are_not_looked_up(federation):
    edit(federation, "[data]", '[data]\nfolder = "~nobody-of-that-name/x"')
    assert not federation.answer("ash", federation.honest[0]).has_error()


@pytest.mark.parametrize(
    "text",
    [
        *(b"# coding: unicode_escape\n", "# \u202e\n".encode(), b"# \x1b[2K\n", b"#\r"),
        *(b"# caf\xe9\n", b"\n\n\n# caf\xe9\n"),
    ],
)
def test_code_that_may_not_run_as_it_reads_cannot_be_approved(text, federation, capsys):
    (file := federation.app / "code/0/net.py").write_bytes(text + file.read_bytes())
    assert_refused(federation, "it has not approved")
    hash = run_here(capsys, "approve", site := federation.site("ash")).split()[-1]
    assert "may not run as it" in run_here(capsys, "approve", site, "--code", hash, status=2)


def test_code_that_exits_fails_only_its_message(federation):
    with (federation.code / "net.py").open("a") as code:
        code.write("raise SystemExit\n")
    federation.trusting = True
    federation.send(federation.experiment)
    assert "it failed" in federation.answer("ash", federation.honest[0]).error.reason


def test_approve_shows_what_is_asked_for_and_takes_only_that(federation, capsys):
    site = federation.site("ash")
    (federation.code / federation.parts).write_text("WIDTH = 4  # the same, but for this\n")
    with pytest.raises(InputError, match=r"ash, elm, oak: .* There, run fedsim deploy approve"):
        federation.deploy(out="second")

    shown = run_here(capsys, "approve", site)
    files = map(json.loads, re.findall(r'file (".*")', shown.partition("not approved")[2]))
    assert [Path(file).read_text() for file in files] == [
        (federation.code / name).read_text() for name in ("net.py", federation.parts)
    ]
    command = shlex.split(shown.rpartition("run: fedsim deploy ")[2])
    assert "nothing that is asked for" in run_here(capsys, *command[:-1], "0" * 64, status=2)
    assert "Approved: model = 'net.py:make'" in run_here(capsys, *command)
    assert "No code is waiting" in run_here(capsys, "approve", site)
    with pytest.raises(InputError, match="without clients elm, oak: it declines"):
        federation.deploy(out="third")

    assert "nor the hash" in run_here(
        capsys, "approve", site, "--revoke", command[-1][:12], status=2
    )
    assert not (site / "signing.key").exists()
    run_here(capsys, "approve", site, "--revoke", command[-1])
    assert_refused(federation, "it has not approved")  # though that run is prepared by now


def test_a_new_run_gets_its_own_version_of_a_module(federation, tmp_path):
    federation.trusting = True
    worker = federation.workers["ash"]
    for width in (5, 7):
        (federation.code / federation.parts).write_text(f"WIDTH = {width}\n")
        federation.send(federation.experiment)
        if width == 5:  # the server's, which a real site's process never has
            del sys.modules[federation.parts[:-3]]
            sys.path[:] = [entry for entry in sys.path if not str(entry).startswith(str(tmp_path))]
        federation.answer("ash", federation.honest[0])
        assert worker._prepared.run._clients.model[0].out_features == width


def test_a_released_folder_runs_any_code_until_one_command_upgrades_it(federation, capsys):
    site = SiteFolder.open(federation.site("ash")).with_setting("format", 1)
    leave_a_mark(federation, "code/0/net.py")
    assert not federation.answer("ash", federation.honest[0]).has_error()
    federation.mark.unlink()
    assert "--upgrade" in run_here(capsys, "status", site.path)
    run_here(capsys, "approve", site.path, "--upgrade")
    assert_refused(federation, "it has not approved")


def test_on_another_supernode_the_app_works_and_says_what_it_cannot_enforce(federation, caplog):
    site = shutil.copytree(federation.site("ash"), federation.home / "theirs")
    (site / "approved-code.json").unlink()
    context = Context(1, 1, {"fedsim-site": str(site)}, RecordDict(), {})
    app = client_app(federation.app)
    assert not any(app(message, context).has_error() for message in federation.honest)
    assert "no approval is enforced" in caplog.text
    assert [release.round for release in SiteLedger(site / "ledger.jsonl").releases] == [1] * 4
