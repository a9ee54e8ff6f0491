"""What each column is for, by the settings and the clients' files, or by a schema."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedsim.data.tables.columns import resolve
from fedsim.data.tables.kinds import guess_kind, is_identifier
from fedsim.data.tables.labels import find_positive
from fedsim.data.tables.schema import Kind, Schema
from fedsim.data.tables.spelling import find_name
from fedsim.data.tables.table import Table, is_missing
from fedsim.data.wording import listed, quoted
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.experiment.tables import TableSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Roles:
    label: str
    client: str | None
    weight: str | None
    features: dict[str, Kind]
    left_out: dict[str, str]  # and why
    label_kind: Kind | None  # if it was given


def find_roles(tables: Sequence[Table], names: list[str], settings: "TableSettings") -> Roles:
    if settings.label is None:
        raise InputError(
            "data.label: a table needs this key, the column to predict. "
            f"Choose from: {listed(names, 30)}."
        )
    first = tables[0]
    label = resolve(settings.label, names, "data.label", first)
    client, weight = _client_and_weight(first, names, label, settings)
    everywhere = list(dict.fromkeys([*names, *(name for t in tables for name in t.columns)]))
    dropped = [resolve(column, everywhere, "data.drop", first) for column in settings.drop or ()]
    if label in dropped:
        raise InputError(f"data.drop: {quoted(label)} is the label. Remove it from the list.")
    types = {resolve(c, names, "data.types", first): t for c, t in (settings.types or {}).items()}
    if types.get(label) == "date" or (types.get(label) == "number" and settings.positive):
        raise InputError(f'data.types: the label {quoted(label)} should be a "category" here.')

    features: dict[str, Kind] = {}
    left_out = dict.fromkeys(dropped, "in data.drop")
    for name in names:
        if name in (label, client, weight) or name in left_out:
            continue
        parts = [table.columns[name] for table in tables if name in table.columns]
        kind = types.get(name) or guess_kind(parts, settings)
        if all(is_missing(part).all() for part in parts):
            left_out[name] = "empty"
        elif name not in types and is_identifier(name, kind, parts):
            left_out[name] = "an identifier or free text"
        else:
            features[name] = kind
    return Roles(label, client, weight, features, left_out, types.get(label))


def roles_in_schema(
    schema: Schema, tables: Sequence[Table], names: list[str], settings: "TableSettings"
) -> Roles:
    """The settings may repeat what the schema says, but not contradict it."""
    first, label = tables[0], schema.label
    features = {feature.name: feature.type for feature in schema.features}
    site = settings.client_column
    if len(tables) == 1 and isinstance(site, str) and not find_name(site, list(first.columns)):
        logger.warning("%s has no column %r, so it is taken as one client's.", first.path, site)
        settings = settings.model_copy(update={"client_column": None})
    client, weight = _client_and_weight(first, names, label.name, settings)
    kinds = features | {label.name: label.type}
    positive = find_positive(label.categories, settings.positive or (), label.name)
    conflicts = {
        "label": settings.label is not None
        and resolve(settings.label, names, "data.label", first) != label.name,
        "positive": positive and set(positive) != set(label.positive or label.categories[1:2]),
        "client_column": client and features.get(client, "category") != "category",
        "weight_column": weight and features.get(weight, "number") != "number",
        "drop": any(_known(column, names) in kinds for column in settings.drop or ()),
        "types": any(
            kinds.get(_known(c, names), t) != t for c, t in (settings.types or {}).items()
        ),
    }
    for key, is_in_conflict in conflicts.items():
        if is_in_conflict:
            raise InputError(
                f"data.{key}: {settings.schema} says otherwise. Remove the key, or edit the schema."
            )
    unused = (n for t in tables for n in t.columns if n not in kinds and n not in (client, weight))
    left_out = dict.fromkeys(unused, "not in the schema")
    return Roles(label.name, client, weight, features, left_out, label.type)


def _client_and_weight(
    table: Table, names: list[str], label: str, settings: "TableSettings"
) -> tuple[str | None, str | None]:
    found = []
    for key in ("client_column", "weight_column"):
        column = getattr(settings, key)
        found.append(None if column is None else resolve(column, names, f"data.{key}", table))
        if found[-1] == label:
            raise InputError(f"data.{key}: {quoted(label)} is the label. Name another column.")
    if found[0] and found[0] == found[1]:
        raise InputError(f"data.weight_column: {quoted(found[0])} names the clients. Name another.")
    return found[0], found[1]


def _known(column: str | int, names: list[str]) -> str:
    if isinstance(column, str):
        return find_name(column, names) or ""
    return names[column] if -len(names) <= column < len(names) else ""
