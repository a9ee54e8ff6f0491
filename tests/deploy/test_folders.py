"""What `deploy init` writes, and what the other commands refuse before they start anything."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from cryptography import x509
from flwr.superlink.routers.fleet.router import router

import fedsim
from fedsim.cli import main
from fedsim.deploy import keys
from fedsim.deploy.bundle import write_experiment
from fedsim.deploy.flower_internals import NODE_ROUTES
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.outline import Outline
from fedsim.deploy.processes import environment, free_ports
from fedsim.deploy.server import proxy
from fedsim.deploy.setup import set_up
from tests.deploy.commands import wait_until, working_in

TABLE = "x,kind,label\n" + "".join(f"{n},{'ab'[n % 2]},{'ny'[n > 9]}\n" for n in range(20))
SCHEMA = {
    "format": 1,
    "label": {"name": "label", "type": "category", "categories": ["n", "y"]},
    "features": [
        {"name": "x", "type": "number", "scale": 10},
        {"name": "kind", "type": "category", "categories": ["a", "b"]},
    ],
}


@pytest.fixture
def deploy(tmp_path, monkeypatch, capsys):
    """Returns the exit status and all that was printed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name in ("north", "St Mary's"):
        (tmp_path / "data" / f"{name}.csv").write_text(TABLE)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    (tmp_path / "e.toml").write_text(
        '[data]\nsource = "data/*.csv"\nschema = "schema.json"\n'
        '[privacy]\nlevel = "local"\nepsilon = 2\n'
    )

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["deploy", *arguments])
        return exit.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def home(deploy, tmp_path):
    set_up(fedsim.Experiment.load("e.toml"), tmp_path / "deployment", ["127.0.0.1"], free_ports(2))
    return tmp_path / "deployment"


def test_each_secret_is_in_one_folder_and_closed_to_others(home):
    files = [path for path in home.rglob("*") if path.is_file()]
    secrets = {path: path.read_bytes() for path in files if b"PRIVATE KEY" in path.read_bytes()}
    assert sorted(str(path.relative_to(home)) for path in secrets) == [
        *("server/server.key", "sites/St-Mary-s/node.key", "sites/north/node.key")
    ]
    assert len(set(secrets.values())) == 3
    assert {path.stat().st_mode & 0o777 for path in secrets} == {0o600}
    assert {path.parent.stat().st_mode & 0o777 for path in secrets} == {0o700}
    at_site = "".join(path.read_text() for path in files if "sites" in path.parts)
    assert str(home.parent) not in at_site
    terms = SiteFolder.open(home / "sites" / "north").settings.privacy
    assert (terms.level, terms.epsilon) == ("local", 2)


def test_a_site_may_bring_its_own_key(deploy, tmp_path):
    _, public = keys.make_node_key()
    (tmp_path / "own.pub").write_bytes(keys.public_line(public))
    hosts = ("--host", "fl.example.org", "--host", "2001:db8::1")
    assert deploy("init", "e.toml", *hosts, "--public-key", "north=own.pub")[0] == 0
    home = tmp_path / "deployment"
    assert not (home / "sites" / "north" / "node.key").exists()
    assert keys.read_public_key(home / "server" / "keys" / "north.pub") == public
    certificate = x509.load_pem_x509_certificate((home / "server" / "server.crt").read_bytes())
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert [str(name.value) for name in names] == ["fl.example.org", "2001:db8::1", "127.0.0.1"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--host", "example.org:9092"], "not a host name"),
        (["--host", "a; return 200"], "not a host name"),
        (["--host", "0.0.0.0"], "not a host name"),
        (["--site", "../up"], "cannot name a site's folder"),
        (["--site", "a", "--site", "A"], "cannot name a site's folder"),
        (["--public-key", "north"], "write NAME=FILE"),
        (["--public-key", "north=e.toml"], "not the public half"),
        (["--out", "data"], "is not empty"),
        (["--set", "data.normalize=true"], "learns the scaling from private rows"),
    ],
)
def test_init_refuses_and_writes_nothing(arguments, complaint, deploy, tmp_path):
    status, said = deploy("init", "e.toml", "--host", "127.0.0.1", *arguments)
    assert (status, complaint in said) == (2, True), said
    assert not (tmp_path / "deployment").exists()


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("mine.csv", "x,label\n1,y\n2,n\n", "kind"),
        ("deployment/sites/north/ledger.jsonl", "", "spend is unknown"),
        ("deployment/sites/north/node.key", "nonsense", "not an ECDSA key"),
        ("deployment/sites/north/ca.crt", "nonsense", "ca.crt cannot be used"),
        (
            "deployment/sites/north/site.toml",
            'format = 1\nname = "north"\nserver = "127.0.0.1:1"\nprivacy.epsilom = 1',
            "Did you mean 'epsilon'",
        ),
    ],
)
def test_a_site_is_checked_before_it_joins(file, content, complaint, deploy, home, tmp_path):
    (tmp_path / "mine.csv").write_text(TABLE)
    (tmp_path / file).write_text(content)
    status, said = deploy("client", "deployment/sites/north", "--data", "mine.csv")
    assert (status, complaint in said) == (2, True), said


def test_slips_in_the_order_of_things(deploy, home):
    site = "deployment/sites/north"
    assert "--data: give the path" in deploy("client", site)[1]
    assert "Give the server's folder" in deploy("server", site)[1]
    assert "The server is not running" in deploy("start", "deployment/server")[1]
    changed = deploy("start", "deployment/server", "--set", "data.test_fraction=0.5")
    assert "data.test_fraction: the sites' folders say 0.2" in changed[1]
    (home / "sites" / "north" / "node.key").chmod(0o644)
    assert "open to other users" in deploy("client", site, "--data", "data/north.csv")[1]


def test_only_the_code_that_is_imported_travels(home, tmp_path):
    (tmp_path / "net.py").write_text("import parts\nfrom kit.blocks import block\nimport torch\n")
    (tmp_path / "parts.py").write_text("import data\n")  # that folder holds no code
    (tmp_path / "passwords.py").write_text("")
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit" / "blocks.py").write_text("")
    given, out = fedsim.Experiment(model=f"{tmp_path}/net.py:make"), tmp_path / "out"
    write_experiment(given, Outline.read(home / "server" / "app"), out)
    moved = shutil.move(out, tmp_path / "moved")
    assert sorted(path.name for path in moved.rglob("*.py")) == ["blocks.py", "net.py", "parts.py"]
    loaded = fedsim.Experiment.load(moved / "experiment.toml")
    assert loaded.model.name == f"{moved}/code/0/net.py:make"


def test_the_proxy_passes_just_the_routes_that_flower_gives_nodes():
    theirs = {route.path for route in router.routes if "register" not in route.path}
    assert set(NODE_ROUTES) == theirs
    text = proxy.configuration(["localhost"], 1, 2)
    assert set(re.findall(r"location = (\S+)", text)) == theirs
    assert re.findall(r"listen (\S+)", text) == ["127.0.0.1:1"]
    assert "listen 0.0.0.0:1 " in proxy.configuration(["fl.example.org"], 1, 2)


def test_flower_stays_quiet_whatever_the_environment_says(monkeypatch, tmp_path):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "1")
    monkeypatch.setenv("FLWR_INTERNAL_GRPC_CONTROL_API", "1")  # would open another port
    assert environment(tmp_path)["FLWR_TELEMETRY_ENABLED"] == "0"
    assert "FLWR_INTERNAL_GRPC_CONTROL_API" not in environment(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")
def test_a_kill_leaves_no_grandchild(tmp_path):
    code = (
        "import pathlib, sys, time; from fedsim.deploy.processes import running\n"
        "script = '(trap \"\" TERM; touch up; sleep 600) & sleep 600'\n"
        "with running('sh', ['sh', '-c', script], pathlib.Path(sys.argv[1])): time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], env=environment(tmp_path)) as top:
        wait_until((tmp_path / "up").exists)
        assert len(working_in(tmp_path)) >= 3
        os.kill(top.pid, signal.SIGKILL)
    wait_until(lambda: not working_in(tmp_path))


def test_a_schema_is_learnt_only_without_privacy_and_with_a_warning(deploy, tmp_path):
    plain = '[data]\nsource = "data/*.csv"\nlabel = "label"\ntypes = { x = "number" }\n'
    (tmp_path / "plain.toml").write_text(plain)
    (tmp_path / "private.toml").write_text(f'{plain}[privacy]\nlevel = "local"\nepsilon = 2\n')
    host = "--host", "127.0.0.1"
    for command in (("init", "private.toml", *host), ("local", "private.toml")):
        status, said = deploy(*command)
        assert (status, "data.schema: without one" in said) == (2, True), said
    status, said = deploy("init", "plain.toml", *host, "--set", "data.normalize=true")
    assert (status, "each party would scale by its own data" in said) == (2, True), said
    status, said = deploy("init", "plain.toml", *host)
    assert (status, "taken to be public" in " ".join(said.split())) == (0, True), said
