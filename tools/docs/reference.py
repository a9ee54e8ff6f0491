"""docs/reference.md: every key of the experiment file, from the schema and the registries."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo

from fedsim import Experiment, callbacks, models
from fedsim.clients import methods
from fedsim.data.builtin import sources
from fedsim.experiment.loader import CODE_KEYS, PATH_KEYS
from fedsim.experiment.sections import OR_NONE, Named, table_of
from fedsim.experiment.settings import PARTITIONS
from fedsim.optim import AdamConfig, LambConfig, SGDConfig
from fedsim.rounds import adaptive_samplers, compressors, strategies
from tools.docs.values import describe, literal

_HEAD = """\
# Reference: the experiment file

<!-- `make docs` writes this page. To change it, edit the fields in fedsim/experiment/. -->

This page lists every key with its default. [The experiment file](experiment.md) shows how to write
one, and explains the words that are used here.

- A key that shows no default is unset. A required key is needed only if its table is present.
- A table with a `name` may be written as that name alone: `optimizer = "adam"`.
- `file.py:name` is [your own](extending.md) function or class. Paths are relative to the file.
- TOML has no null, so some keys accept `"none"`, which unsets them.
"""
_GUIDES = {
    "data": "[data](data.md) and [tables](tables.md)",
    "model": "[models](models.md)",
    "client": "[training](training.md) and [client methods](methods.md)",
    "server": "[training](training.md)",
    "faults": "[client methods](methods.md#dropouts-and-hostile-clients)",
    "faults.slowness": "[simulated time](systems.md#simulated-time)",
    "server.buffer": "[FedBuff](systems.md#fedbuff)",
    "privacy": "[privacy](privacy.md)",
    "deploy": "[deployment](deployment.md)",
    "arms": "[comparing](comparing.md)",
    "compare": "[comparing](comparing.md)",
    "engine": "[engines](engines.md)",
    "kernels": "[GPUs](engines.md#repeatable-or-fastest)",
}
# Keys whose choices the schema cannot list, since they may also name a file.
_CHOICES: dict[str, Iterable[str]] = {"data.source": sources.BUILT_IN, "data.partition": PARTITIONS}
# The heading of each key's list of names, with their options.
_LISTS = {
    "model.name": "Models",
    "client.method.name": "Client methods",
    "client.compression.name": "Compressors",
    "server.strategy.name": "Strategies",
    "server.sampler.name": "Samplers",
    "client.callbacks": "Callbacks",
    "server.callbacks": "Callbacks",
}
_COLUMNS = ("key", "takes", "default", "meaning")

Options = Mapping[str, str]  # each one's default, in words


def page() -> str:
    parts = [_HEAD, "## Top level\n", _table(_COLUMNS, _rows(Experiment, "", deep=False))]
    for name, field in Experiment.model_fields.items():
        if table := table_of(field.annotation):
            parts += [f"## [{name}]\n", _table(_COLUMNS, _rows(table, f"{name}."))]
    for heading, (intro, options) in _named_things().items():
        rows = ((f"`{name}`", _listed(own)) for name, own in options.items())
        parts += [f"## {heading}\n", f"{intro}\n", _table(("`name`", "options and defaults"), rows)]
    return "\n".join(parts)


def _rows(schema: type[BaseModel], prefix: str, deep: bool = True) -> Iterator[tuple[str, ...]]:
    own = inspect.get_annotations(schema)  # before what it inherits, so `data.source` is first
    for name, field in sorted(schema.model_fields.items(), key=lambda item: item[0] not in own):
        key, table = prefix + name, table_of(field.annotation)
        default = "required" if field.is_required() else "" if table else literal(field.default)
        yield f"`{key}`", _takes(key, field, table), default, _meaning(key, field)
        if table and deep:
            yield from _rows(table, f"{key}.")


def _meaning(key: str, field: FieldInfo) -> str:
    if not field.description:
        raise ValueError(f"{key} has no meaning. Write one in a string under its field.")
    return " ".join(field.description.split()) + (f" See {_GUIDES[key]}." if key in _GUIDES else "")


def _takes(key: str, field: FieldInfo, table: type[BaseModel] | None) -> str:
    if table:
        ways = ["table", "name"] if issubclass(table, Named) else ["table"]
    elif heading := _LISTS.get(key):
        some = "one" if key.endswith(".name") else "a list"
        ways = [f"{some} of the [{heading.lower()}](#{heading.lower().replace(' ', '-')})"]
    elif key in _CHOICES:
        ways = [*map(literal, _CHOICES[key]), *["path"] * (key == "data.source")]
    else:
        schema = TypeAdapter(Annotated[field.annotation, None, *field.metadata]).json_schema()
        ways = describe(schema)
        if ways == ["text"] and key in (*PATH_KEYS, *CODE_KEYS):
            ways = ["path"] * (key in PATH_KEYS)
    if not table and key.removesuffix(".name") in CODE_KEYS:
        ways.append("`file.py:name`")
    if OR_NONE in field.metadata:
        ways.append(literal("none"))
    return ", ".join(ways)


def _named_things() -> dict[str, tuple[str, Mapping[str, Options]]]:
    return {
        "Models": (
            "For `model`. [Models](models.md) describes them.",
            {n: _options(f, "input_shape", "num_outputs") for n, f in models.BUILT_IN.items()},
        ),
        "Optimisers": (
            "For `client.optimizer` and `server.optimizer`, beside `lr`. "
            "[Training](training.md#optimisers) explains the options.",
            {kind.name: _options(kind, "lr") for kind in (SGDConfig, AdamConfig, LambConfig)},
        ),
        "Client methods": (
            "For `client.method`. [Client methods](methods.md) explains them.",
            {name: _options(kind) for name, kind in methods.BUILT_IN.items()},
        ),
        "Compressors": (
            "For `client.compression`. [Communication](systems.md) explains them.",
            {name: _options(kind) for name, kind in compressors.BUILT_IN.items()},
        ),
        "Samplers": (
            "For `server.sampler`. [Samplers](training.md#samplers) explains them.",
            {name: _options(kind) for name, kind in adaptive_samplers.BUILT_IN.items()},
        ),
        "Strategies": (
            "For `server.strategy`, with Flower's defaults. "
            "See [strategies](training.md#strategies).",
            {name: _strategy_options(kind) for name, kind in strategies.BUILT_IN.items()},
        ),
        "Callbacks": (
            "For `client.callbacks` and `server.callbacks`. Each entry is a name, or a table with "
            "`name` and options. [Callbacks](learner.md#callbacks) explains them.",
            {name: _options(kind) for name, kind in callbacks.BUILT_IN.items()},
        ),
    }


def _options(function: Callable[..., Any], *supplied: str) -> Options:
    options = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            options["..."] = "(passed on)"
        elif name not in supplied:
            is_required = parameter.default is parameter.empty
            options[name] = "(required)" if is_required else literal(parameter.default)
    return options


def _strategy_options(kind: Callable[..., Any]) -> Options:
    """fedsim takes only some of Flower's arguments, so ask it which."""
    client_lr = 0.123
    _, options = strategies.build_strategy(kind, {}, 100, client_lr)
    return {n: "(the clients' `lr`)" if v == client_lr else literal(v) for n, v in options.items()}


def _listed(options: Options) -> str:
    def one(name: str, default: str) -> str:
        is_value = default.startswith("`")
        return f"`{name} = {default[1:]}" if is_value else f"`{name}` {default}".strip()

    return ", ".join(one(*option) for option in options.items())


def _table(columns: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [columns, ["---" for _ in columns], *rows]
    return "".join(f"| {' | '.join(cells)} |\n".replace("|  |", "| |") for cells in lines)
