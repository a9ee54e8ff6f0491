"""The two ways in which a run ends badly, and help with wording messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The user's settings, data or code cannot be used. The message names the cause and cure."""


class RunError(RuntimeError):
    """A run started and could not finish."""


def refuse_newer(file: object, found: int, newest: int) -> None:
    """For a stored file that states the format `found`."""
    if found > newest:
        raise InputError(
            f"{file} has format {found}, and this fedsim reads up to format {newest}. "
            "Upgrade fedsim."
        )


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or all of them if none is near."""
    names = {name.lower(): name for name in known}
    if nearest := get_close_matches(word.lower(), names, n=1):
        return f"Did you mean {names[nearest[0]]!r}?"
    return f"Choose from: {', '.join(names.values())}." if names else "It takes none."


def describe(error: BaseException) -> str:
    """Another library's exception, on one line."""
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def cannot_write(error: OSError, place: object) -> str:
    """`place` stands in for the file, if the error names none."""
    return f"Cannot write {error.filename or place}: {error.strerror}."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def listed(texts: Iterable[str], most: int = 8) -> str:
    shown = list(texts)
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(map(quoted, shown[:most])) + more
