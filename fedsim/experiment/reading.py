"""From a TOML file and `--set` overrides to plain settings, with absolute paths."""

import codecs
import copy
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedsim.errors import InputError
from fedsim.experiment import slips
from fedsim.experiment.keys import dotted_keys
from fedsim.experiment.paths import anchored
from fedsim.experiment.sections import Named
from fedsim.experiment.top_level import TopLevelSettings

Settings = dict[str, Any]

_NAMED_TABLES = [
    key
    for key, table in dotted_keys(TopLevelSettings).items()
    if table and issubclass(table, Named)
]
# Overriding one of a pair unsets the other, unless both were set: TOML cannot say "none".
_ALTERNATIVES = ({"client.epochs", "client.steps"}, {"privacy.epsilon", "privacy.noise_multiplier"})


def read(path: Path) -> Settings:
    file = path.expanduser().absolute()
    try:
        settings = slips.respelt(slips.parse(_decoded(file.read_bytes())), TopLevelSettings)
    except OSError as error:
        raise InputError(f"{path}: cannot read the experiment file: {error.strerror}.") from None
    except UnicodeDecodeError:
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
                table[key] = slips.folded(name)


def _decoded(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252")  # what older Windows editors save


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
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if text[0] in "[{\"'":
            raise InputError(f"{text} is not a valid TOML value. Are its quotes there?") from None
        return text


def overridden(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    settings = copy.deepcopy(settings)
    for key, value in overrides.items():
        *parents, name = key.split(".")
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
