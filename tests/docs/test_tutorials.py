"""Each tutorial is followed from top to bottom, uncut, and prints what it shows."""

import re
from pathlib import Path

import pytest

from fedsim.cli import main
from tests.docs.manual import BLOCKS, FOLLOWED
from tests.docs.scripts import words_of
from tests.docs.test_commands import check_fedsim

DECIMAL = r"-?\d+\.\d+"


def lines_of(text):
    """Each line's words without its decimals, and those decimals. Durations are left out."""
    lines = re.sub(rf"{DECIMAL} s\b", "", text).splitlines()
    return [
        (re.sub(DECIMAL, "", line).split(), [float(n) for n in re.findall(DECIMAL, line)])
        for line in lines
    ]


def assert_is_excerpt(shown, printed):
    rest = iter(lines_of(printed))
    for words, numbers in lines_of(shown.text):
        found = next((ours for same, ours in rest if same == words), None)
        # Other processors round otherwise, which can change a test row or two.
        near = [pytest.approx(n, rel=0.02, abs=0.02 if abs(n) < 1 else 0.6) for n in numbers]
        assert found == near, f"{shown} is not in:\n{printed}"


@pytest.mark.slow
@pytest.mark.parametrize("page", FOLLOWED)
def test_a_tutorial_prints_what_it_shows(page, workplace, no_report, monkeypatch, capsys):
    monkeypatch.setattr("fedsim.comparison.api.write_outputs", lambda results: None)  # for speed
    is_followed = True  # until it needs a server that stays up, as tests/deploy has
    for block in (block for block in BLOCKS if block.page == page):
        printed = capsys.readouterr().out
        is_followed &= not block.text.startswith("fedsim deploy server")
        if block.language == "toml":
            Path(block.text.split()[1]).write_text(block.text)  # it begins with `# NAME`
        elif block.language == "json":
            Path("schema.json").write_text(block.text)
        elif block.language == "ini":
            assert block.text in Path("deployment/sites/north/site.toml").read_text()
        elif block.language == "python":
            exec(block.text, {})
        elif block.language == "sh" and not is_followed:
            for line in block.text.splitlines():
                check_fedsim(words_of(line))
        elif block.language == "sh":
            with pytest.raises(SystemExit, match=r"^0$"):
                main(words_of(block.text)[1:])
        elif is_followed:
            assert_is_excerpt(block, printed)
