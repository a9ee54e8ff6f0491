"""The package as a user gets it: built, installed with no extras, and run outside the checkout."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

import fedsim
from tools.gpu.gather import with_dependencies

ROOT = Path(__file__).parents[1]
PYTHON, TORCH = os.environ.get("FEDSIM_TEST_PYTHON"), os.environ.get("FEDSIM_TEST_TORCH")
DIGITS = 'rounds = 2\ndata = { source = "digits", clients = 2 }\n'
pytestmark = [
    pytest.mark.wheel,
    pytest.mark.skipif(PYTHON is None or TORCH is None, reason="is run by make test-wheel"),
]


def call(*command, cwd, status=0):
    # These could lead back to the checkout, or make every command compile torch anew.
    leaks = ("PYTHON", "MYPY", "GIT_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(leaks)}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def pip_wheel(source, folder):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", source, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout as it would be committed now."""
    folder = tmp_path_factory.mktemp("repository")
    call("git", "init", cwd=folder)
    call("git", "--git-dir", folder / ".git", "--work-tree", ROOT, "add", "--all", cwd=ROOT)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    call("git", *author, "commit", "--no-gpg-sign", "--no-verify", "-m", "Test", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return pip_wheel(ROOT, tmp_path_factory.mktemp("wheel"))


def link_dependencies(packages):
    """Those that fedsim declares, from this environment, where they are unpacked and compiled."""
    for found in map(distribution, with_dependencies(["fedsim"]) - {"fedsim"}):
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(found.locate_file(top))


@pytest.fixture(scope="module")
def scripts(wheel, tmp_path_factory):
    """The `bin` of a new environment that holds the wheel and its dependencies alone."""
    folder = tmp_path_factory.mktemp("environment")
    call(PYTHON, "-m", "venv", folder, cwd=ROOT)
    install = [folder / "bin" / "pip", "install", "--no-compile"]
    if call(PYTHON, "-VV", cwd=ROOT) == call(sys.executable, "-VV", cwd=ROOT):
        link_dependencies(next(folder.glob("lib/*/site-packages")))
        install.append("--no-index")  # so that pip fails if the wheel needs any other
    else:
        call(*install, *shlex.split(TORCH), cwd=ROOT)
    call(*install, wheel, cwd=folder)
    return folder / "bin"


@pytest.fixture
def command(scripts, tmp_path):
    return lambda line: call(scripts / "fedsim", *shlex.split(line), cwd=tmp_path)


def test_the_wheel_holds_the_package_and_its_licence_and_nothing_else(wheel, repository):
    package = call("git", "ls-files", "fedsim", cwd=repository).splitlines()
    about = ["METADATA", "RECORD", "WHEEL", "entry_points.txt", "licenses/LICENSE"]
    about = [f"fedsim-{fedsim.__version__}.dist-info/{name}" for name in about]
    assert set(contents(wheel)) == {*package, *about}


def test_a_git_url_gives_the_same_wheel(wheel, repository, tmp_path):
    assert contents(pip_wheel(f"git+{repository.as_uri()}", tmp_path)) == contents(wheel)


def test_the_source_distribution_gives_the_same_wheel(wheel, tmp_path):
    # build makes the source distribution, and then the wheel from that.
    call(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    assert contents(tmp_path / wheel.name) == contents(wheel)


IMPORT_ALL = """
import importlib, pkgutil, fedsim
for module in pkgutil.walk_packages(fedsim.__path__, "fedsim."):
    if not module.name.endswith("__main__") and ".export." not in module.name:
        print(importlib.import_module(module.name).__file__)
"""


def test_every_module_but_those_for_onnx_imports_without_the_extras(scripts, wheel, tmp_path):
    files = call(scripts / "python", "-c", IMPORT_ALL, cwd=tmp_path).splitlines()
    assert all(Path(file).is_relative_to(scripts.parent) for file in files)
    modules = [name for name in contents(wheel) if name.endswith(".py")]
    modules = [name for name in modules if "/export/" not in name or "__init__" in name]
    assert len(files) == len(modules) - len(["fedsim/__init__.py", "fedsim/__main__.py"])


def test_init_run_report_and_predict_on_a_table(command, scripts, tmp_path):
    rows = [f"{size},{'yes' if size >= 100 else 'no'}" for size in range(200)]
    (tmp_path / "sizes.csv").write_text("\n".join(["size,label", *rows]))
    (tmp_path / "new.csv").write_text("size\n3\n197\n")
    command("init sizes.csv")
    command("run sizes.toml --set rounds=5 --out run")
    (tmp_path / "run/report.html").unlink()
    command("report run")
    assert "<svg" in (tmp_path / "run/report.html").read_text(encoding="utf-8")
    predicted = csv.DictReader(command("predict run new.csv").splitlines())
    assert [row["prediction"] for row in predicted] == ["no", "yes"]
    without_onnx = [scripts / "fedsim", "export", "run", "--out", "sizes.onnx"]
    call(*without_onnx, cwd=tmp_path, status=2)  # an error of ours, and not a traceback


def test_a_comparison_spends_what_privacy_forecasts(command, tmp_path):
    (tmp_path / "digits.toml").write_text(DIGITS + 'privacy = { level = "sample", epsilon = 3 }')
    forecast = json.loads(command("privacy digits.toml --json"))
    command("compare digits.toml --seeds 1 --out arms")
    with (tmp_path / "arms/comparison.csv").open() as file:
        arms = {row["arm"]: row for row in csv.DictReader(file)}
    assert list(arms) == ["plain", "clipping", "epsilon-3"]
    assert float(arms["epsilon-3"]["epsilon"]) == pytest.approx(forecast["epsilon"])
    assert "<svg" in (tmp_path / "arms/report.html").read_text(encoding="utf-8")


def test_deploy_init_writes_the_folders(command, tmp_path):
    (tmp_path / "digits.toml").write_text(DIGITS)
    command("deploy init digits.toml --host 127.0.0.1")
    assert (tmp_path / "deployment/server/nginx.conf").is_file()
    assert len(list(tmp_path.glob("deployment/sites/*/site.toml"))) == 2


# Reading the types of torch and the rest would take a minute, and says nothing about ours.
MYPY_SETTINGS = """
[mypy]
follow_imports = skip
[mypy-fedsim.*]
follow_imports = silent
"""


def test_mypy_sees_a_type_for_every_public_name(scripts, tmp_path):
    names = []
    for name in fedsim.__all__:
        inner = getattr(getattr(fedsim, name), "__all__", None)
        names += [f"{name}.{each}" for each in inner] if inner else [name]
    lines = ["import fedsim", *(f"reveal_type(fedsim.{name})" for name in names)]
    (tmp_path / "script.py").write_text("\n".join([*lines, "fedsim.load_run(3)"]))
    (tmp_path / "mypy.ini").write_text(MYPY_SETTINGS)
    mypy = [sys.executable, "-m", "mypy", "--python-executable", scripts / "python"]
    output = call(*mypy, "script.py", cwd=tmp_path, status=1)
    types = dict(zip(names, re.findall(r'Revealed type is "(.*)"', output), strict=True))
    assert [name for name, seen in types.items() if seen == "Any"] == []
    assert re.findall(r"error: .*\[([\w-]+)\]", output) == ["arg-type"]
