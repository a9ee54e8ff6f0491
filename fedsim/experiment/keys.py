"""Walking a schema: its tables, its dotted keys, and what each key takes."""

from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel


def kinds(annotation: Any) -> Iterator[Any]:
    """The types and the literal choices that a field takes, apart from lists and dicts."""
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif isinstance(annotation, type):
        yield annotation
    elif get_origin(annotation) not in (list, dict):
        for argument in get_args(annotation):
            yield from kinds(argument)


def table_of(annotation: Any) -> type[BaseModel] | None:
    tables = (k for k in kinds(annotation) if isinstance(k, type) and issubclass(k, BaseModel))
    return next(tables, None)


def dotted_keys(schema: type[BaseModel], prefix: str = "") -> dict[str, type[BaseModel] | None]:
    """Every key, and its own schema if it is a table."""
    keys = {}
    for name, field in schema.model_fields.items():
        keys[prefix + name] = table = table_of(field.annotation)
        if table:
            keys |= dotted_keys(table, f"{prefix}{name}.")
    return keys
