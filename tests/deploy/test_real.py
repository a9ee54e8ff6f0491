"""With Flower's real SuperLink and SuperNodes, and nginx."""

import json
import shutil
import ssl
import subprocess
import sys
from contextlib import ExitStack, closing

import httpx
import numpy as np
import pytest

import fedsim
from fedsim.deploy import keys
from fedsim.deploy.flower_internals import Control
from fedsim.deploy.folders import ServerFolder
from fedsim.deploy.processes import environment, free_ports, is_listening, running
from fedsim.deploy.server.superlink import control
from fedsim.deploy.setup import set_up
from fedsim.deploy.site.ledger import SiteLedger
from tests.deploy.commands import PATIENCE, run_here, wait_until, working_in
from tests.deploy.post import CODE, experiment
from tests.deploy.test_agreement import HEART, assert_same_model

pytestmark = [
    pytest.mark.deployment,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:pathspec"),
    pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc"),
]
HOSPITALS = {"cleveland": 303, "va": 200}


def test_a_rehearsal_survives_ctrl_c_and_gives_the_simulations_model(deploy, simulate, tmp_path):
    settings = {"client.method": "SCAFFOLD", "deploy.round_seconds": float(PATIENCE)}
    settings |= {"client.compression": {"name": "top-k", "share": 0.5}}
    settings |= {"data.clients": 2, "data.partition": "quantity", "data.alpha": 5.0}
    given = experiment(settings | {"server.strategy": f"{CODE}:Watched"})
    (tmp_path / "two.toml").write_text(given.to_toml())
    server = tmp_path / "runs" / "two.deployment" / "server"

    first = deploy("local", "two.toml").wait_for("Starting a SuperLink")
    (server / "pause-2").touch()
    wait_until((server / "paused").exists, first)
    assert "--out runs/two --resume" in first.wait_for("round 1/2: 2 sites").interrupt()
    assert working_in(tmp_path) == []
    assert fedsim.load_run(tmp_path / "runs" / "two").summary["status"] == "interrupted"

    (server / "pause-2").unlink()
    assert "Finished 2 rounds" in deploy("local", "two.toml", "--resume").ends_with(0)
    assert working_in(tmp_path) == []
    run = fedsim.load_run(tmp_path / "runs" / "two")
    simulated = simulate(experiment(settings))
    assert_same_model(run, simulated)
    assert run.summary["test_loss"] == pytest.approx(simulated.summary["test_loss"], abs=1e-5)
    assert (run.path / "report.html").exists()


def test_hospitals_behind_the_proxy(nginx, deploy, simulate, heart, tmp_path, capsys):
    settings = {
        "rounds": 3,
        "data.source": str(heart / "processed.[cv]*.data"),
        "data.test_fraction": 0.0,
        "model": f"{CODE}:Pausing",
        "privacy": {"level": "sample", "epsilon": 2.0},
        "deploy.round_seconds": float(PATIENCE),
    }
    simulated = simulate(given := fedsim.Experiment.load(HEART, settings))
    home, ports = tmp_path / "deployment", free_ports(2)
    schema = str(simulated.path / "schema.json")  # these files are public
    watched = given.updated({"server.strategy": f"{CODE}:Watched", "data.schema": schema})
    set_up(watched, home, ["127.0.0.1"], ports, sites=HOSPITALS)

    def join(name):
        file = heart / f"processed.{name}.data"
        return deploy("client", home / "sites" / name, "--data", file)

    folder, va = home / "server", home / "sites" / "va"
    for name in HOSPITALS:
        shown = run_here(capsys, "approve", home / "sites" / name)
        run_here(capsys, "approve", home / "sites" / name, "--code", shown.split()[-1])
    server = deploy("server", folder).wait_for("Listening")
    check_strangers_are_turned_away(home, ports[0], heart, capsys)
    sites = {name: join(name).wait_for("has joined") for name in HOSPITALS}
    check_another_app_is_not_run(folder, tmp_path)

    # A site is killed in round 2, and comes back. The run is stopped before round 3.
    (va / "pause").touch()
    (folder / "pause-3").touch()
    first = deploy("start", folder, "--out", "run")
    wait_until((va / "paused").exists, first, *sites.values())
    sites["va"].kill()
    wait_until(lambda: not working_in(va))
    (va / "pause").unlink()
    sites["va"] = join("va").wait_for("has joined")
    wait_until((folder / "paused").exists, first)
    first.wait_for("Round 2 goes on without client va: it lost its connection")
    assert "has done 2 of 3 rounds" in run_here(capsys, "status", folder)
    assert "Another run is under way" in run_here(capsys, "start", folder, status=2)
    assert f"--out {tmp_path / 'run'} --resume" in run_here(capsys, "stop", folder)
    first.ends_with(1)
    (folder / "pause-3").unlink()
    deploy("start", folder, "--out", "run", "--resume").ends_with(0)

    run = fedsim.load_run(tmp_path / "run")
    assert (run.summary["status"], run.rounds["clients"].tolist()) == ("finished", [2, 1, 2])
    assert 2 >= run.summary["epsilon"] == pytest.approx(simulated.summary["epsilon"], rel=1e-12)
    header, *entries = map(json.loads, (run.path / "ledger.jsonl").read_text().splitlines())
    noise = np.load(home / "server" / "first.npy")[:, -20_000:].std(axis=1)
    for client, (name, rows) in enumerate(HOSPITALS.items()):
        steps, sigma = round(rows / 16), header["noise_multipliers"][client]
        own = SiteLedger(home / "sites" / name / "ledger.jsonl").spend("sample")
        assert own == {(16 / rows, sigma): 3 * steps}
        assert [e["steps"][e["accounts"].index(client)] for e in entries] == [steps] * 3
        assert noise[client] == pytest.approx(0.05 * sigma / 16 * steps**0.5, rel=0.03)

    run_here(capsys, "remove-site", folder, "va")
    assert "does not know this key" in sites.pop("va").ends_with(1)
    assert "1 of 1 sites are connected" in run_here(capsys, "status", folder)
    for command in (*sites.values(), server):
        command.interrupt()
    assert working_in(tmp_path) == []


OTHER_APP = """
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server, client = ServerApp(), ClientApp()
client.train()(lambda message, context: open({mark!r}, "w"))


@server.main()
def main(grid, context):
    messages = [Message(RecordDict(), node, "train") for node in grid.get_node_ids()]
    print([reply.error.reason for reply in grid.send_and_receive(messages)])
"""


def check_another_app_is_not_run(folder, tmp_path):
    app = shutil.copytree(folder / "app", tmp_path / "other-app")
    (app / "fedsim_app.py").write_text(OTHER_APP.format(mark=str(tmp_path / "ran")))
    with closing(control(ServerFolder.open(folder))) as api:
        wait_until(lambda: api.connected() == set(HOSPITALS))
        output = "".join(api.output(api.start(app, {})))
    assert output.count("the message is not one of fedsim's") == 2, output
    assert not (tmp_path / "ran").exists()


def check_strangers_are_turned_away(home, port, heart, capsys):
    def join_with(file, content):
        site = shutil.copytree(home / "sites" / "va", home / f"wrong-{file}")
        (site / file).write_bytes(content)
        data = shutil.copy(heart / "processed.va.data", site)
        return run_here(capsys, "client", site, "--data", data, status=1)

    assert "does not know this key" in join_with("node.key", keys.make_node_key()[0])
    authority = keys.make_certificates(["127.0.0.1"]).authority
    assert "is not the one that" in join_with("ca.crt", authority)

    authority = home / "server" / "ca.crt"
    with closing(Control(f"127.0.0.1:{port}", authority)) as api:
        with pytest.raises(httpx.HTTPStatusError, match="403"):
            api.start(home / "server" / "app", {})
        with pytest.raises(httpx.HTTPStatusError, match="403"):
            api.register("stranger", keys.make_node_key()[1])
    with httpx.Client(verify=ssl.create_default_context(cafile=authority), trust_env=False) as web:
        for path in ("/docs", "/v1/fleet/register-node", "/v1/fleet/%2e%2e/control/start-run"):
            assert web.post(f"https://127.0.0.1:{port}{path}").status_code == 403
    assert "StartRun" not in (home / "server" / "logs" / "superlink.log").read_text()


def test_the_app_runs_under_plain_flwr_run(simulate, tmp_path):
    """On someone else's federation: no keys, no names, and none of our commands."""
    one = {"data.clients": 1, "data.partition": "iid", "data.test_fraction": 0.0, "rounds": 1}
    given = experiment(one | {"deploy.round_seconds": float(PATIENCE)})
    set_up(given, tmp_path / "ours", ["127.0.0.1"], (9092, 9093), is_rehearsal=True)
    link_port, node_port = free_ports(2)
    address, home = f"127.0.0.1:{link_port}", tmp_path / "home"
    home.mkdir()
    (home / "config.toml").write_text(
        f'[superlink.theirs]\naddress = "{address}"\ninsecure = true\n'
    )
    link = ["flower-superlink", "--insecure", "--port", link_port, "--isolation", "process"]
    executor = ["flower-superexec", "--insecure", "--runtime-api-address", address]
    node = ["flower-supernode", "--insecure", "--superlink", address, "--port", node_port]
    node += ["--node-config", f"fedsim-site='{tmp_path / 'ours' / 'sites' / '0'}'"]
    with ExitStack() as stack:
        superlink = stack.enter_context(running("link", link, tmp_path))
        superlink.wait_until(lambda: is_listening(link_port))
        stack.enter_context(running("executor", executor, tmp_path))
        stack.enter_context(running("node", node, tmp_path))
        command = ["flwr", "run", tmp_path / "ours" / "server" / "app", "theirs", "--stream"]
        command += ["--run-config", f"out='{tmp_path / 'run'}'"]
        result = subprocess.run(
            command, env=environment(home), capture_output=True, text=True, timeout=PATIENCE
        )
    assert "round 1/1: 1 site" in result.stdout, result.stdout + result.stderr
    assert_same_model(fedsim.load_run(tmp_path / "run"), simulate(given))
