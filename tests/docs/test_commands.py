"""Every command in the manual is parsed by its own program, and run if it can be."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer.main

import fedsim
from fedsim.cli import app, main
from fedsim.experiment.loader import parse_assignments
from tests.docs.manual import SPANS, blocks
from tests.docs.scripts import SCRIPTS, words_of
from tools.docs import ROOT

NOT_RUN = {
    r"^fedsim deploy (server|client|start|stop) ": "needs several machines; tests/deploy has some",
    r"^fedsim deploy (describe|evaluate) ": "needs sites to ask; tests/deploy has some",
    r"^fedsim deploy (fingerprint|approve|status|\w+-site) ": "needs folders; see tests/deploy",
    r"^(flwr|flower-supernode) ": "needs a federation that already runs",
    r"^fedsim .*experiments/lora/": "downloads a model; tests/simulation/test_lora.py may",
    r"^fedsim .*cifar10\.toml": "downloads CIFAR-10",
    r"^python -m experiments\.private": "takes half an hour; its parts have their own tests",
    r"^(python3 -m tools\.gpu|pytest )": "runs tests; tests/devices/test_check.py tries the check",
    r"^make ": "installs, tests or takes hours; the demo's own command is run below",
    r"^(pip|apt-get) install ": "downloads, and changes the machine",
}
MARKS = {
    r"^fedsim deploy local ": pytest.mark.deployment,
    r"^torchrun ": pytest.mark.ranks,
    r"^(fedsim audit \S|flwr|flower-)": pytest.mark.slow,
    r"^fedsim compare .*--(epsilon|vary|tune)": pytest.mark.slow,
    r"^fedsim (run|compare) experiments/(?!digits|penguins|lora|\S*cifar10)": pytest.mark.slow,
}
BRIEFLY = ("--set", "rounds=2", "--set", "client.steps=1")


def marked(script):
    lines = [shlex.join(words) for words in script.commands]
    marks = [mark for rule, mark in MARKS.items() if any(re.search(rule, line) for line in lines)]
    return pytest.param(script, marks=marks, id=str(script))


@pytest.mark.parametrize("script", [marked(script) for script in SCRIPTS])
def test_commands(script, workplace, request):
    for words in script.commands:
        line = shlex.join(words)
        if words[:2] == ("fedsim", "compare"):  # its own report is drawn, but not one for each run
            request.getfixturevalue("no_report")
        if words[0] in CHECKS:
            CHECKS[words[0]](words)
        if not any(re.search(rule, line) for rule in NOT_RUN):
            assert words[0] in RUNS, f"Run {line!r} here, or say in NOT_RUN why not."
            provide_files(words, request)
            RUNS[words[0]](words)


def test_each_excuse_is_still_needed():
    lines = [shlex.join(words) for script in SCRIPTS for words in script.commands]
    assert [rule for rule in NOT_RUN if not any(re.search(rule, line) for line in lines)] == []


def test_overrides_within_sentences_are_valid():
    spans = [span for span in SPANS if span.text.startswith("--set ")]
    assert spans
    for span in spans:
        assignments = parse_assignments(words_of(span.text)[1::2])
        fedsim.Experiment.load(ROOT / "experiments/digits.toml", assignments)


@pytest.mark.slow
def test_the_demo_prints_what_the_readme_shows(workplace, no_report, capsys):
    succeed(shlex.split(recipe("demo").splitlines()[-1])[1:])
    (shown,) = blocks("output", "README.md")
    printed = capsys.readouterr().out.split("\n\n")[0]

    number = r"-?\d+\.\d+"
    assert re.sub(number, "", printed).split() == re.sub(number, "", shown.text).split()
    ours, readmes = ([float(n) for n in re.findall(number, t)] for t in (printed, shown.text))
    assert ours == pytest.approx(readmes, rel=0.05, abs=0.3)  # other processors round otherwise


def provide_files(words, request):
    line = " ".join(words)
    if words[:2] == ("fedsim", "export"):
        pytest.importorskip("onnxruntime", reason="needs the extra called onnx")
    if "heart" in line or "penguins" in line:
        public = request.getfixturevalue("shared_data")
        for folder in Path(), Path("experiments"):
            shutil.copytree(public / "heart", folder / "heart", dirs_exist_ok=True)
            shutil.copy(public / "penguins/penguins.csv", folder)
    files = [Path(word) for word in words if word.endswith(".toml") and Path(word).exists()]
    if any("fashion-mnist" in file.read_text(encoding="utf-8").lower() for file in files):
        request.getfixturevalue("fashion_mnist")
    if "finished" in words:
        data = {"source": "hospitals", "label": "diagnosis"}
        fedsim.simulate(fedsim.Experiment(rounds=1, data=data), out="finished", verbose=False)


def split_command(words):
    """fedsim's command of that name, and its arguments."""
    command, arguments = typer.main.get_command(app), list(words[1:])
    while hasattr(command, "commands") and arguments and not arguments[0].startswith("-"):
        command = command.commands[arguments.pop(0)]
    return command, arguments


def check_fedsim(words):
    command, arguments = split_command(words)
    if arguments and arguments[0] not in ("--help", "--version"):
        given = command.make_context(command.name, arguments).params
        if given.get("file") and str(given["file"]).startswith("experiments/"):
            fedsim.Experiment.load(given["file"], parse_assignments(given["assignments"] or ()))


def run_fedsim(words):
    command, arguments = split_command(words)
    if not arguments:  # the sentence only names it
        extra = ["--help"]
    elif command.name == "compare":
        extra = [*BRIEFLY, "--seeds", "1"]
    elif command.name == "local":  # each site takes seconds to start
        extra = [*BRIEFLY, "--set", "rounds=1", "--set", "data.clients=1"]
    else:
        extra = BRIEFLY if command.name in ("run", "audit") else []
    succeed([*words[1:], *extra])


def succeed(arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 0


def run_torchrun(words):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *address]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launcher, *words[1:], *BRIEFLY], check=True, env=environment)
    (folder,) = Path("runs").iterdir()
    assert fedsim.load_run(folder).summary["status"] == "finished"


def run_keygen(words):
    if not shutil.which("ssh-keygen"):
        pytest.skip("needs ssh-keygen")
    subprocess.run(words, check=True)
    own = ["--host", "127.0.0.1", "--set", "data.clients=1", "--site", "a"]
    succeed(["deploy", "init", "experiments/digits.toml", *own, "--public-key", "a=node.key.pub"])


def recipe(*arguments):
    dry_run = ["make", "--dry-run", "--no-print-directory", *arguments]
    return subprocess.run(dry_run, cwd=ROOT, check=True, capture_output=True, text=True).stdout


def check_make(words):
    """A folder's name, such as `docs`, would pass for a target."""
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {word for word in words[1:] if "=" not in word} <= set(targets)
    recipe(*words[1:])


def check_pip(words):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert not any(re.fullmatch(r"fedsim(\[.*\])?", word) for word in words), "It is not on PyPI."
    for extras in re.findall(r"\[([\w,-]+)\]", " ".join(words)):
        assert set(extras.split(",")) <= project["optional-dependencies"].keys()


def check_apt(words):
    assert set(words[2:]) <= set(re.findall(r"[\w-]+", (ROOT / ".ci/run").read_text()))


def check_flower(words):
    program = [Path(sys.executable).with_name(words[0]), *words[1:2] * (words[0] == "flwr")]
    environment = os.environ | {"FLWR_HOME": str(Path.cwd()), "COLUMNS": "200", "TERM": "dumb"}
    usage = subprocess.check_output([*program, "--help"], env=environment, text=True)
    assert {w for w in words if w.startswith("--")} <= set(re.findall(r"--[\w-]+", usage))


CHECKS = {
    "fedsim": check_fedsim,
    "make": check_make,
    "pip": check_pip,
    "apt-get": check_apt,
    "flwr": check_flower,
    "flower-supernode": check_flower,
}
RUNS = {"fedsim": run_fedsim, "torchrun": run_torchrun, "ssh-keygen": run_keygen}
