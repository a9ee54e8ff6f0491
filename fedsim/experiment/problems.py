"""pydantic's findings, reworded as the key, the cause and the cure."""

from typing import Any

from pydantic import BaseModel, ValidationError

from fedsim.errors import suggestion
from fedsim.experiment.keys import dotted_keys


def explain(error: ValidationError, schema: type[BaseModel]) -> str:
    problems = [_problem(details, schema) for details in error.errors()]
    if len(problems) == 1:
        return problems[0]
    return f"{len(problems)} problems:" + "".join(f"\n  {problem}" for problem in problems)


def cause(details: Any) -> str:
    """What is wrong with one value."""
    if details["type"] == "value_error":
        text = str(details["ctx"]["error"])
        return text if text.endswith((".", "?")) else f"{text}."
    if details["type"] == "missing":
        return "this key is required."
    if details["type"] == "model_type":
        return f"should be a table, not {details['input']!r}."
    return f"{details['msg'].removeprefix('Input ')}, not {details['input']!r}."


def _problem(details: Any, schema: type[BaseModel]) -> str:
    key = ".".join(map(str, details["loc"]))
    if details["type"] != "extra_forbidden":
        return f"{key}: {cause(details)}"
    table, _, name = key.rpartition(".")
    known = [dotted.rpartition(".") for dotted in dotted_keys(schema)]
    if elsewhere := ["".join(parts) for parts in known if parts[2] == name]:
        return f"{key}: unknown key. Did you mean {' or '.join(map(repr, elsewhere))}?"
    siblings = [own for parent, _, own in known if parent == table]
    return f"{key}: unknown key. {suggestion(name, siblings)}"
