"""A server and four sites, each on a network host of its own, with TLS and secure aggregation."""

import os
import secrets
import shutil
import subprocess

import pytest

import fedsim
from fedsim.deploy.site.ledger import SiteLedger
from fedsim.privacy import accounting
from tests.deploy.commands import PATIENCE, run_here, wait_until, working_in
from tests.deploy.post import CODE
from tests.deploy.test_agreement import HEART, assert_same_model

pytestmark = pytest.mark.deployment

HOSPITALS = {"cleveland": 303, "hungarian": 294, "switzerland": 123, "va": 200}
SERVER = "192.0.2.10"


@pytest.fixture
def hosts(nginx):
    """Each host's command prefix. They share a bridge, and have no way to anything else."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root, and Debian's package iproute2")
    spaces = {name: f"fedsim-{secrets.token_hex(4)}" for name in ("server", *HOSPITALS)}

    def ip(host, command):
        subprocess.run(["ip", "-n", spaces[host], *command.split()], check=True)

    try:
        for host, space in spaces.items():
            if subprocess.run(["ip", "netns", "add", space]).returncode:
                pytest.skip("needs the right to make network namespaces")
            ip(host, "link set lo up")
        ip("server", "link add hub up type bridge")
        ip("server", f"address add {SERVER}/24 dev hub")
        for number, name in enumerate(HOSPITALS, 1):
            ip("server", f"link add to{number} type veth peer name out netns {spaces[name]}")
            ip("server", f"link set to{number} master hub up")
            ip(name, f"address add 192.0.2.{number}/24 dev out")
            ip(name, "link set out up")
        yield {host: ["ip", "netns", "exec", space] for host, space in spaces.items()}
    finally:
        for space in spaces.values():
            subprocess.run(["ip", "netns", "delete", space], stderr=subprocess.DEVNULL)


def test_a_consortium(hosts, deploy, simulate, heart, tmp_path, capsys):
    *founders, _ = HOSPITALS
    settings = {
        "rounds": 3,
        "data.source": str(heart / "processed.[chs]*.data"),
        "data.test_fraction": 0.0,
        "model": f"{CODE}:Pausing",
        "server.secure_aggregation": True,
        "deploy.round_seconds": float(PATIENCE),
    }
    simulated = simulate(given := fedsim.Experiment.load(HEART, settings))
    public = {"data.schema": str(simulated.path / "schema.json")}
    held = given.updated(public | {"server.callbacks": [f"{CODE}:Holding"]})
    (tmp_path / "heart.toml").write_text(held.to_toml())
    home, folder = tmp_path / "deployment", tmp_path / "deployment" / "server"
    names = [part for name in founders for part in ("--site", name)]
    run_here(capsys, "init", tmp_path / "heart.toml", "--host", SERVER, *names, "--out", home)

    def approve(name, others, *flag):
        site = home / "sites" / name
        for other in others:
            pair = run_here(capsys, "fingerprint", home / "sites" / other).strip()
            run_here(capsys, "approve", site, *flag, pair)
        if not flag:
            run_here(
                capsys, "approve", site, "--code", run_here(capsys, "approve", site).split()[-1]
            )

    def join(name):
        file = heart / f"processed.{name}.data"
        return deploy("client", home / "sites" / name, "--data", file, host=hosts[name])

    def at_server(command, *arguments):
        return deploy(command, folder, *arguments, host=hosts["server"])

    for name in founders:
        approve(name, founders)
    server, sites = at_server("server"), {name: join(name) for name in founders}
    server.wait_for("Listening")

    # A site is killed in round 2, which waits for it. The server is killed before round 3.
    victim = home / "sites" / "hungarian"
    (victim / "pause").touch()
    (folder / "pause-3").touch()
    first = at_server("start", "--out", "run")
    wait_until((victim / "paused").exists, first, *sites.values())
    sites["hungarian"].kill()
    wait_until(lambda: not working_in(victim))
    (victim / "pause").unlink()
    sites["hungarian"] = join("hungarian")
    wait_until((folder / "paused").exists, first)
    first.wait_for("Round 2 asks again, for want of client hungarian")
    server.kill()
    assert "--out run --resume" in first.ends_with(1)
    wait_until(lambda: not working_in(folder))
    (folder / "pause-3").unlink()
    server = at_server("server").wait_for("Listening")
    at_server("start", "--out", "run", "--resume").ends_with(0)
    run = fedsim.load_run(tmp_path / "run")
    assert run.rounds["clients"].tolist() == [3, 3, 3]
    assert_same_model(run, simulated)

    at_server("add-site", "va").ends_with(0)
    approve("va", founders)
    for name in founders:
        approve(name, ["va"], "--add")
    sites["va"] = join("va")
    private = "privacy={level='sample', noise_multiplier=2.0}"
    at_server("start", "--out", "second", "--set", private).ends_with(0)
    second = fedsim.load_run(tmp_path / "second")
    assert second.rounds["clients"].tolist() == [4, 4, 4]

    for client, (name, rows) in enumerate(HOSPITALS.items()):
        ledger = SiteLedger(heart / f"processed.{name}.data.fedsim-ledger")
        plain = {"hungarian": [1, 2, 2, 3], "va": []}.get(name, [1, 2, 3])
        assert [(each.run, each.round, each.level) for each in ledger.releases] == [
            *((run.summary["deployed"], round, None) for round in plain),
            *((second.summary["deployed"], round, "sample") for round in (1, 2, 3)),
        ]
        steps = 3 * round(rows / 16)
        assert ledger.spend("sample") == {(16 / rows, 2.0): steps}
        own = accounting.epsilon(16 / rows, 2.0, steps, 1e-5)
        assert second.clients["epsilon"][client] == pytest.approx(own, rel=0.02)
