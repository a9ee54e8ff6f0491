"""The one console for progress and notices, so that they do not write over each other."""

import re

from rich.console import Console

# Markup is off because messages quote users' text.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that it cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
