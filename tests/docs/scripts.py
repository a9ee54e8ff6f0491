"""The commands in the manual and in the experiments' comments."""

import re
import shlex
from dataclasses import dataclass

from tests.docs.manual import SPANS, blocks
from tools.docs import ROOT

_PROGRAMS = r"fedsim|make|pip|python3?|pytest|torchrun|flwr|flower-\w+|ssh-keygen|apt-get|git"
_WORD = r"""(?:"[^"]*"|'[^']*'|\S)+"""
_PLACEHOLDERS = {
    "EXP.toml": "experiments/digits.toml",
    **dict.fromkeys(["DATA", "[DATA]"], "hospitals"),
    **dict.fromkeys(["RUN", "DIR", "DIR..."], "finished"),
    **{"Q": "0.1", "N": "10", "D": "1e-5", "S": "1.2", "E": "3"},
    "KEY=VALUE": "rounds=3",
    "data.source=FILE": "data.source=penguins.csv",
    "data.source=FOLDER/processed.*.data": "data.source=heart/processed.*.data",
}


@dataclass(frozen=True)
class Script:
    """Commands that follow one another, as lists of words."""

    place: str
    commands: tuple[tuple[str, ...], ...]

    def __str__(self):
        return self.place


def words_of(line):
    words = shlex.split(line, comments=True)
    return tuple(_PLACEHOLDERS.get(word, word) for word in words if word != "...")


def _in_manual():
    for block in blocks("sh"):
        yield str(block), block.text.replace("\\\n", " ").splitlines()
    for span in SPANS:
        if re.match(rf"({_PROGRAMS}) ", span.text):
            yield str(span), [span.text]


def _in_comments(path):
    name = path.relative_to(ROOT)
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        comment, place = line.partition("#")[2], f"{name}:{number}"
        quoted = re.findall(rf"`((?:{_PROGRAMS}) [^`]+)`", comment)
        if last := re.search(rf"(?:^\s\s+|:\s+)((?:{_PROGRAMS}) .*)", comment):
            yield place, [last[1]]
        elif quoted:
            yield place, quoted
        elif options := re.findall(rf"--set {_WORD}", comment):
            yield place, [f"fedsim run {name} {' '.join(o.rstrip('.,;') for o in options)}"]
        elif re.search(r"fedsim (init|run|compare|privacy|audit|report|predict|deploy)", comment):
            raise ValueError(f"{place}: put the command on a line of its own, indented.")


def _scripts():
    files = sorted(ROOT.glob("experiments/**/*.toml"))
    places = {}
    for place, lines in [*_in_manual(), *(each for f in files for each in _in_comments(f))]:
        places.setdefault(tuple(filter(None, map(words_of, lines))), place)
    return [Script(place, commands) for commands, place in places.items()]


SCRIPTS = _scripts()
