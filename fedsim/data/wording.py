"""Counts and names in messages."""

from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def listed(texts: Iterable[str], most: int = 8) -> str:
    shown = list(texts)
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(map(quoted, shown[:most])) + more
