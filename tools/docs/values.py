"""Values as TOML writes them, and JSON Schema's types in words."""

from typing import Any

import tomli_w

_TYPES = {
    "array": "list",
    "boolean": "boolean",
    "integer": "integer",
    "number": "number",
    "object": "table",
    "string": "text",
}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_OVERFLOW = 2**31  # bounds from here up guard against overflow, and tell a reader nothing


def literal(value: Any) -> str:
    """As code, or nothing for None."""
    if value is None:
        return ""
    if isinstance(value, list | tuple):
        return f"`[{', '.join(literal(item).strip('`') for item in value)}]`"
    return f"`{tomli_w.dumps({'x': value}).removeprefix('x = ').strip()}`"


def describe(schema: dict[str, Any]) -> list[str]:
    """Each way to give a value."""
    if "anyOf" in schema:
        return [way for each in schema["anyOf"] for way in describe(each)]
    if "const" in schema:
        return [literal(schema["const"])]
    if "enum" in schema:
        return [literal(choice) for choice in schema["enum"]]
    if isinstance(kind := schema["type"], list):
        return [_TYPES[each] for each in kind]
    if kind == "null":
        return []
    if isinstance(inner := schema.get("items", schema.get("additionalProperties")), dict):
        return [f"{_TYPES[kind]} of {' or '.join(describe(inner))}"]
    bounds = [
        f"{sign} {schema[name]:,.10g}"
        for name, sign in _BOUNDS.items()
        if name in schema and schema[name] < _OVERFLOW
    ]
    return [f"{_TYPES[kind]} {' and '.join(bounds)}".strip()]
