"""Which library does a line of documentation come from?

The text is the first lines of docstrings in four libraries that fedsim installs, so nothing is
downloaded, and it differs a little with their versions. Put your own in `labelled_lines`.
"""

import ast
import random
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

from encoder import PRETRAINED
from torch import Tensor
from transformers import AutoTokenizer

LIBRARIES = ("matplotlib", "pandas", "scipy", "sklearn")
LINES_EACH = 500
TOKENS = 20


def load() -> list[tuple[dict[str, Tensor], int]]:
    """One data set of `(inputs, label)`, which fedsim deals out to the clients."""
    lines = labelled_lines()
    tokenize = AutoTokenizer.from_pretrained(PRETRAINED)
    batch = tokenize(
        list(lines), max_length=TOKENS, padding="max_length", truncation=True, return_tensors="pt"
    )
    return [
        ({key: batch[key][row] for key in ("input_ids", "attention_mask")}, label)
        for row, label in enumerate(lines.values())
    ]


def labelled_lines() -> dict[str, int]:
    lines: dict[str, int] = {}
    for label, library in enumerate(LIBRARIES):
        for line in chain.from_iterable(map(first_lines, source_files(library))):
            lines.setdefault(line, label)
            if len(lines) == (label + 1) * LINES_EACH:
                break
    return lines


def source_files(*libraries: str) -> list[Path]:
    """In a fixed, shuffled order."""
    files = []
    for folder in (Path(find_spec(library).origin).parent for library in libraries):
        found = folder.rglob("*.py")
        files += sorted(file for file in found if "tests" not in file.relative_to(folder).parts)
    random.Random(0).shuffle(files)
    return files


def first_lines(file: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            line = (ast.get_docstring(node) or "").partition("\n")[0]
            if len(line.split()) >= 5:
                yield line
