"""Each of a deployment's stored files states its format, which is checked before all else."""

from pathlib import Path

from fedsim.errors import InputError, refuse_newer


def check_format(path: Path, content: object, newest: int) -> None:
    """`content` is the file's table, or its header."""
    found = content.get("format") if isinstance(content, dict) else None
    if type(found) is not int or found < 1:
        raise InputError(f"{path} is damaged: it does not state its format.")
    refuse_newer(path, found, newest)
