"""`fedsim.Experiment`: from a TOML file and `--set` overrides to settings with absolute paths."""

import copy
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import tomli_w
from pydantic import ValidationError

from fedsim import limits
from fedsim.errors import InputError, quoted
from fedsim.experiment import corrections
from fedsim.experiment.bounds import check_bounds, parse_toml
from fedsim.experiment.sections import Named, dotted_keys, explain
from fedsim.experiment.settings import TopLevelSettings
from fedsim.text import read_text
from fedsim.user_code import split_reference

Settings = dict[str, Any]

_NAMED_TABLES = [
    key
    for key, table in dotted_keys(TopLevelSettings).items()
    if table and issubclass(table, Named)
]
# Overriding one of a pair unsets the other, unless both were set: TOML cannot say "none".
_ALTERNATIVES = ({"client.epochs", "client.steps"}, {"privacy.epsilon", "privacy.noise_multiplier"})
PATH_KEYS = (
    *("data.folder", "data.test", "data.validation", "data.schema"),
    "client.sample_weights",
)
# These may be `file.py:function`, and so may their `name`.
CODE_KEYS = (
    *("data.source", "data.test", "data.validation", "data.partition"),
    *("model", "model.loss", "model.metric", "client.optimizer", "server.optimizer"),
    *("client.method", "client.callbacks", "server.strategy", "server.callbacks"),
    *("client.compression", "server.sampler"),
)


class Experiment(TopLevelSettings):
    """An experiment's settings. Pass them as keywords, with dicts for tables, or `load` a file."""

    def __init__(self, /, **settings: Any) -> None:
        check_bounds(settings)
        try:
            super().__init__(**without_numpy(settings))
        except ValidationError as error:
            raise InputError(explain(error, type(self))) from None

    @classmethod
    def load(cls, path: Path | str, overrides: Mapping[str, Any] | None = None) -> Self:
        """Read an experiment file. `overrides` maps dotted keys to values, as `--set` does."""
        settings = read(Path(path))
        try:
            return cls(**overridden(settings, overrides or {}))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def updated(self, overrides: Mapping[str, Any]) -> Self:
        """A copy with other values for some dotted keys."""
        return type(self)(**overridden(self.model_dump(exclude_unset=True), overrides))

    def to_toml(self) -> str:
        """The text of an experiment file with these settings."""
        return tomli_w.dumps(self.model_dump(exclude_none=True))


def without_numpy(value: Any) -> Any:
    """numpy's numbers and arrays as Python's, at any depth. A float32 of 0.1 becomes 0.1."""
    if isinstance(value, np.generic):
        return float(str(value)) if isinstance(value, np.floating) else value.item()
    if isinstance(value, np.ndarray) and not value.ndim:
        return without_numpy(value[()])
    if type(value) in (list, np.ndarray):
        return [without_numpy(item) for item in value]
    if type(value) is dict:
        return {key: without_numpy(item) for key, item in value.items()}
    return value


def read(path: Path) -> Settings:
    file = path.expanduser().absolute()
    try:
        cure = "Is it an experiment file?"
        limits.check("its size", file.stat().st_size, limits.SETTINGS_BYTES, "bytes", cure)
        settings = corrections.normalized(corrections.parse(read_text(file)), TopLevelSettings)
    except OSError as error:
        raise InputError(f"{path}: cannot read the experiment file: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path}: this is not a text file. Save it as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    _lower_built_in_names(settings, file.parent)
    return anchored("", settings, file.parent)


def _lower_built_in_names(settings: Settings, folder: Path) -> None:
    """These keys may also name a file, so the schema cannot list their choices."""
    data, model = settings.get("data"), settings.get("model")
    for table, key in (data, "source"), (data, "partition"), (model, "name"), (settings, "model"):
        if isinstance(table, dict) and isinstance(name := table.get(key), str):
            is_word = re.fullmatch(r" *[\w-]{1,40} *", name)
            if is_word and not (folder / name).exists():
                table[key] = corrections.folded(name)


def parse_assignments(assignments: Iterable[str]) -> Settings:
    """Each is `KEY=VALUE`, with a TOML value or a bare word. Paths may be relative to here."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in --set rounds=20.")
        overrides[key] = anchored(key, parse_value(text), Path.cwd())
    return overrides


def parse_value(text: str) -> Any:
    try:
        return parse_toml(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if text[0] in "[{\"'":
            raise InputError(f"{text} is not a valid TOML value. Are its quotes there?") from None
        return text
    except InputError as error:
        raise InputError(f"{quoted(text)}: {str(error).removeprefix('value: ')}") from None


def overridden(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    check_bounds(dict(overrides))
    settings = copy.deepcopy(settings)
    for key, value in overrides.items():
        *parents, name = key.split(".")
        if len(parents) >= limits.NESTING:
            raise InputError(f"{quoted(key)}: {limits.TOO_DEEP}.")
        table = settings
        for depth, parent in enumerate(parents, 1):
            here = ".".join(parents[:depth])
            if table.get(parent) is None:
                table[parent] = {}
            elif isinstance(table[parent], str) and here in _NAMED_TABLES:
                table[parent] = {"name": table[parent]}
            elif not isinstance(table[parent], dict):
                raise InputError(f"{key}: cannot be set, because {here} is not a table.")
            table = table[parent]
        for pair in _ALTERNATIVES:
            is_new = value is not None and table.get(name) is None
            if key in pair and is_new and not pair <= overrides.keys():
                table.pop(next(iter(pair - {key})).rpartition(".")[2], None)
        table[name] = copy.deepcopy(value)
    return settings


def anchored(key: str, value: Any, base: Path) -> Any:
    """`value`, with each path in it taken as relative to `base`."""
    if key in ("arms", "compare") and isinstance(value, dict):
        return {arm: anchored("", overrides, base) for arm, overrides in value.items()}
    if key.startswith(("arms.", "compare.")):  # as `--set` may name them
        return anchored("".join(key.split(".", 2)[2:]), value, base)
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
