"""`fedsim init`: a commented experiment file that suits some data."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
import torch

from fedsim.cli.starter_model import choose_model
from fedsim.data.federation import Federation
from fedsim.data.files.masks import UnnumberedMasks
from fedsim.data.tables.files import is_table
from fedsim.data.tables.suggestions import Suggestions, suggest_settings
from fedsim.errors import InputError, counted
from fedsim.experiment import Experiment
from fedsim.experiment.loader import PATH_KEYS
from fedsim.preparation.data import load_federation
from fedsim.preparation.objects import Objects
from fedsim.privacy.statistics.scores import can_score

_MOST_SHADES = 20  # a mask with more has been blurred
_COMMENTS = {
    "label": "the column to predict",
    "client_column": "who owns each row",
    "person_column": "whom each row is about",
    "mask_values": "the pixel value of each class",
    "types": "codes, not quantities",
    "drop": "columns that the model must not see",
    "schema": "its columns and categories count as public",
    "test": "scored, and never trained on",
    "validation": "held out for tuning",
    "partition": 'or "dirichlet", to give each client its own mix of labels',
}
_TABLE_HINTS = {
    "client_column": ('"site"', "who owns each row, instead of a partition"),
    "positive": ('["yes"]', "the labels that count as positive"),
    "drop": ('["name"]', "columns that the model must not see"),
    "types": ('{ zip = "category" }', "for a column that was taken for something else"),
}
_TEMPLATE = """\
# {about}
# `fedsim run` trains it. `fedsim compare` with `--baselines pooled,alone` shows what federating
# gains, and with `--epsilon {epsilons} --set privacy.level=sample` what privacy costs.
seed = 0
rounds = 30

[data]
{data}

[model]
{model}

[client]
epochs = 1                   # passes over a client's rows in each round
batch_size = {batch_size}
optimizer = {{ name = "{choice.optimizer}", lr = {choice.lr}{clip} }}

[server]
strategy = "FedAvg"
{cohort}
evaluate_every = 5

{privacy}
"""
_PRIVACY = """\
[privacy]
level = "sample"             # protects each row or person; "client" protects all of a client's
epsilon = 3.0
delta = {delta}"""
_STATISTICS = "statistics_epsilon = 1.5     # the part of epsilon for scales and held-out scores"


def starter(
    overrides: Mapping[str, Any], file: Path, is_private: bool = False
) -> tuple[dict[Path, str], Suggestions]:
    """The text of `file` and of any schema, and what was guessed. It loads the data first."""
    folder, drafts = file.parent, {}
    if others := [key for key in overrides if not key.startswith("data.")]:
        raise InputError(
            f"--set {others[0]}: init takes only keys of data. Edit the file it writes."
        )
    given = Experiment().updated(overrides).data
    is_tabular = is_table(given.source or "")
    suggestions = suggest_settings(given.source or "", given) if is_tabular else Suggestions()
    guesses = suggestions.settings  # which may add to a given `types` or `drop`
    data = {"source": given.source} | guesses | given.model_dump(exclude_unset=True) | guesses
    federation, decided, of_masks = _loaded(data)
    guesses.update(of_masks)
    data |= of_masks
    choice = choose_model(federation)
    if decided["data.partition"] != "natural":
        data |= {"clients": decided["data.clients"], "partition": decided["data.partition"]}

    if is_private and federation.schema and not given.schema:
        schema = file.with_suffix(".schema.json")
        drafts[schema], data["schema"] = _without_scales(federation.schema), str(schema.resolve())

    lines = [_line(key, _relative(key, value, folder), guesses) for key, value in data.items()]
    if runners_up := suggestions.other_labels:
        lines.insert(2, f"# Runners-up for the label: {', '.join(map(_toml, runners_up))}")
    if flags := suggestions.flags:
        lines.insert(2, _commented(f"# label = {_toml(flags)}", "instead, if these are all labels"))
    hints = {} if "test" in federation.separate else {"test_fraction": ("0.2", "held out to test")}
    hints |= _TABLE_HINTS if is_tabular else {}
    if suggestions.person:
        hints["person_column"] = _toml(suggestions.person), "if it names persons with several rows"
    if federation.client_names:
        hints.pop("client_column", None)
    lines += [_commented(f"# {k} = {v}", why) for k, (v, why) in hints.items() if k not in data]
    rows, clients = len(federation.train.rows), federation.train.num_clients
    cohort = f"{'# ' * (clients <= 100)}clients_per_round = {min(clients, 100)}"
    text = _TEMPLATE.format(
        about=f"{rows:,} training rows at {counted(clients, 'client')}.",
        epsilons="2,4,8" if is_private else "1,3,8",  # each above statistics_epsilon
        data="\n".join(lines),
        batch_size=16 if rows < 1000 * clients else 128,
        model="\n".join(
            _commented(f"{k} = {_toml(v)}", why) for k, (v, why) in choice.keys.items()
        ),
        choice=choice,
        clip=", max_norm_clip = 1.0" * (choice.optimizer == "adam"),
        cohort=_commented(cohort, "all of them by default"),
        privacy=_privacy(federation, is_private),
    )
    return {file: text} | drafts, suggestions


def _privacy(federation: Federation, is_private: bool) -> str:
    table = _PRIVACY.format(delta=f"1e-{max(5, len(str(len(federation.train.rows))))}")
    if not is_private:
        hint = "# For a table, `fedsim init --private` also drafts the schema that it needs.\n"
        return (
            hint * bool(federation.schema)
            + "# Remove the marks below for differential privacy.\n"
            + "\n".join(f"# {line}".replace("    #", "  #") for line in table.split("\n"))
        )
    schema = federation.schema or {}
    has_numbers = any(each["type"] != "category" for each in schema.get("features", ()))
    has_numbers |= bool(schema) and federation.target.kind == "number"
    has_scores = can_score(federation.target) and "test" not in federation.separate
    return f"{table}\n{_STATISTICS}" if has_numbers or has_scores else table


def _without_scales(schema: Mapping[str, Any]) -> str:
    """Or the record of what was read. Both are exact figures of private rows."""

    def bare(part: Any) -> Any:
        if isinstance(part, dict):
            return {k: bare(v) for k, v in part.items() if k not in ("shift", "scale", "read")}
        return [*map(bare, part)] if isinstance(part, list) else part

    return json.dumps(bare(schema), indent=2) + "\n"


def _loaded(data: dict[str, Any]) -> tuple[Federation, dict[str, Any], dict[str, Any]]:
    """The federation, what its source decided, and the keys that had to be guessed to load it."""
    try:
        return *load_federation(Experiment(data=data).data, Objects(), 0, torch.device("cpu")), {}
    except UnnumberedMasks as error:
        values = [value for value in error.values if value not in data.get("ignore_values", ())]
        if not 2 <= len(values) <= _MOST_SHADES:
            raise
        return *_loaded(data | {"mask_values": values})[:2], {"mask_values": values}


def _relative(key: str, value: Any, folder: Path) -> Any:
    """A path near the file is written relative to it, so that the two can move together."""
    if f"data.{key}" not in (*PATH_KEYS, "data.source") or not Path(value).is_absolute():
        return value
    path, folder = Path(value), folder.resolve()
    if not path.is_relative_to(folder.parent):
        return value
    relative = Path(os.path.relpath(path, folder)).as_posix()
    return relative if re.search("[/.]", relative) and relative[0] != "~" else f"./{relative}"


def _line(key: str, value: Any, guesses: Mapping[str, Any]) -> str:
    comment = _COMMENTS.get(key, "") * (key != "types" or key in guesses)
    if key == "label" and isinstance(value, list):
        comment = "the columns to predict, each a yes or a no"
    comment += " (a guess: check it)" * (key in guesses)
    return _commented(f"{key} = {_toml(value)}", comment)


def _toml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_toml(k)} = {_toml(v)}' for k, v in value.items())} }}"
    return tomli_w.dumps({"key": value}).removeprefix("key = ").strip()


def _commented(line: str, comment: str) -> str:
    return f"{line:<27}  # {comment}" if comment else line
