"""The settings that name files, which are relative to wherever they were written."""

from pathlib import Path
from typing import Any

from fedsim.user_code import split_reference

PATH_KEYS = (
    *("data.folder", "data.test", "data.validation", "data.schema"),
    "client.sample_weights",
)
# These may be `file.py:function`, and so may their `name`.
CODE_KEYS = (
    *("data.source", "data.test", "data.validation", "data.partition"),
    *("model", "model.loss", "model.metric"),
    *("client.method", "client.callbacks", "server.strategy", "server.callbacks"),
)


def anchored(key: str, value: Any, base: Path) -> Any:
    """`value`, with each path in it taken as relative to `base`."""
    if key == "compare" and isinstance(value, dict):
        return {arm: anchored("", overrides, base) for arm, overrides in value.items()}
    if isinstance(value, dict):
        return {k: anchored(f"{key}.{k}" if key else k, v, base) for k, v in value.items()}
    if isinstance(value, list):
        return [anchored(key, item, base) for item in value]
    if not isinstance(value, str):
        return value
    if key.removesuffix(".name") in CODE_KEYS and (reference := split_reference(value)):
        return f"{_absolute(reference[0], base)}:{reference[1]}"
    if key == "client.sample_weights" and value in ("balanced", "none"):
        return value
    if key in PATH_KEYS or (key == "data.source" and _is_path(value, base)):
        return str(_absolute(Path(value), base))
    return value


def _is_path(source: str, base: Path) -> bool:
    from fedsim.data.builtin.sources import BUILT_IN  # imports torch

    looks_so = any(mark in source for mark in "/.*?")
    return source not in BUILT_IN and (looks_so or (base / source).exists())


def _absolute(path: Path, base: Path) -> Path:
    return (base / path.expanduser()).resolve()
