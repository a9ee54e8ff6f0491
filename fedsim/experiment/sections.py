"""What an experiment's tables are made of, how to walk them, and how to word their errors."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from fedsim.errors import suggestion

Count = Annotated[int, Field(ge=1, lt=2**31)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]

# TOML has no null, and a comparison needs an arm without. So these keys take the word for it.
OR_NONE = BeforeValidator(
    lambda value: None if isinstance(value, str) and value == "none" else value
)

# Stands in a saved experiment for a model, data or strategy that was passed as an object.
FROM_PYTHON = "<python>"


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )


class Named(Section):
    """A table that picks something by `name`, and may be written as that name alone."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def kinds_of(annotation: Any) -> Iterator[Any]:
    """The types and the literal choices that a field takes, apart from lists and dicts."""
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif isinstance(annotation, type):
        yield annotation
    elif get_origin(annotation) not in (list, dict):
        for argument in get_args(annotation):
            yield from kinds_of(argument)


def table_of(annotation: Any) -> type[BaseModel] | None:
    tables = (k for k in kinds_of(annotation) if isinstance(k, type) and issubclass(k, BaseModel))
    return next(tables, None)


def dotted_keys(schema: type[BaseModel], prefix: str = "") -> dict[str, type[BaseModel] | None]:
    """Every key, and its own schema if it is a table."""
    keys = {}
    for name, field in schema.model_fields.items():
        keys[prefix + name] = table = table_of(field.annotation)
        if table:
            keys |= dotted_keys(table, f"{prefix}{name}.")
    return keys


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
