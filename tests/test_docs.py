"""The manual's examples run, and its tables leave out no key."""

import re
import tomllib
from pathlib import Path

import pytest

from fedsim import Experiment
from fedsim.experiment.problems import dotted_keys

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [
        pytest.param(code, id=f"{name}-{index}")
        for name, text in sorted(PAGES.items())
        for index, code in enumerate(pattern.findall(text))
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "experiments").symlink_to(ROOT / "experiments")
    exec(code, {})


@pytest.mark.parametrize("code", blocks("toml"))
def test_toml_examples_are_valid(code):
    Experiment(**tomllib.loads(code))


def test_every_key_is_documented():
    keys, manual = list(dotted_keys(Experiment)), "".join(PAGES.values())
    leaves = [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]
    named = [key for key in leaves if "calibrated_for" not in key]
    assert len(named) > 30
    assert [key for key in named if f"`{key}`" not in manual] == []


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        folder = ROOT if name == "README.md" else ROOT / "docs"
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
            assert (folder / target).exists(), (name, target)
