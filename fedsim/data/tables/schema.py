"""How a table's columns become a model's inputs and target, as schema.json holds it.

Format 1 is read for ever. Files leave out what is at its default, so the defaults here belong to
it, as does what `features.encode` makes of each field. Any new field or type needs a new format.
Format 2 lets `label` be a list, and is written only then.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    StrictBool,
    StrictFloat,
    Tag,
    ValidationError,
    model_validator,
)

from fedsim.data.federation import Target
from fedsim.data.tables.categories import MISSING, fold
from fedsim.errors import InputError, refuse_newer
from fedsim.files import parse_json
from fedsim.text import read_text

FORMAT: Final = 2

Kind = Literal["number", "category", "date"]
_MISSING = set(map(fold, MISSING))


class _Part(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Column(_Part):
    name: str
    type: Kind
    categories: list[str] = []
    # A number becomes `(value - shift) / scale`. A date is first counted in days from 1970.
    shift: StrictFloat = 0.0
    scale: Annotated[StrictFloat, Field(gt=0)] = 1.0

    @property
    def has_scale(self) -> bool:
        return bool({"shift", "scale"} & self.model_fields_set)

    @model_validator(mode="after")
    def _check_categories(self) -> Self:
        if (self.type == "category") != bool(self.categories):
            raise ValueError('a column needs categories if its type is "category", and only then')
        if len(set(self.categories)) < len(self.categories):
            raise ValueError("a category is listed twice")
        if self.categories and (self.shift, self.scale) != (0, 1):
            raise ValueError("a category has no shift or scale")
        if blanks := [name for name in self.categories if fold(name) in _MISSING]:
            raise ValueError(f"{blanks[0]!r} marks a missing value, so it cannot be a category")
        return self


class Feature(Column):
    flag_missing: StrictBool = False  # adds an input that is 1 where the value is missing

    @property
    def width(self) -> int:
        return (len(self.categories) or 1) + self.flag_missing


class Label(Column):
    type: Literal["number", "category"]
    positive: list[str] = []

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        if len(self.categories) == 1:
            raise ValueError("a label needs at least two categories")
        if self.positive and not set(self.positive) < set(self.categories):
            raise ValueError("positive should be some of the categories, but not all")
        return self

    @property
    def target(self) -> Target:
        if self.type == "number":
            return Target("number", 1, shift=self.shift, scale=self.scale)
        if not self.positive:
            return Target.of_classes(tuple(self.categories))
        negative = [name for name in self.categories if name not in self.positive]
        return Target.of_classes((" or ".join(negative), " or ".join(self.positive)))


def target_of(labels: Sequence[Label]) -> Target:
    if len(labels) == 1:
        return labels[0].target
    return Target("labels", len(labels), tuple(label.name for label in labels))


_ONE, _SEVERAL = "<one>", "<several>"  # with these, an error is about the form that was meant
_Labels = Annotated[
    Annotated[Label, Tag(_ONE)] | Annotated[list[Label], Field(min_length=2), Tag(_SEVERAL)],
    Discriminator(lambda value: _SEVERAL if isinstance(value, list) else _ONE),
]


class Schema(_Part):
    format: Literal[1, 2]
    label: _Labels
    features: Annotated[list[Feature], Field(min_length=1)]
    columns: list[str] = []  # all of them in order, for a file that has no header
    read: Any = None  # the record of the run that wrote it: for people, and no part of the format

    @classmethod
    def of(cls, labels: Sequence[Label], features: list[Feature], columns: list[str]) -> Self:
        if len(labels) == 1:
            return cls(format=1, label=labels[0], features=features, columns=columns)
        return cls(format=2, label=list(labels), features=features, columns=columns)

    @property
    def labels(self) -> list[Label]:
        return self.label if isinstance(self.label, list) else [self.label]

    @property
    def target(self) -> Target:
        return target_of(self.labels)

    @model_validator(mode="after")
    def _check_several_labels(self) -> Self:
        if isinstance(self.label, list):
            if self.format == 1:
                raise ValueError('a list of labels needs "format": 2')
            if odd := [label.name for label in self.label if label.target.outputs != 2]:
                raise ValueError(
                    f"{odd[0]!r} is one of several labels, so it needs two categories, or positive"
                )
        return self

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [column.name for column in (*self.labels, *self.features)]
        if len(set(names)) < len(names) or len(set(self.columns)) < len(self.columns):
            raise ValueError("a column is listed twice")
        if self.columns and (absent := set(names) - set(self.columns)):
            raise ValueError(f"columns lacks {min(absent)!r}")
        return self

    def to_dict(self, is_supplied: bool = True) -> dict[str, Any]:
        """A scale of 1 is written out only if someone chose it."""
        content = self.model_dump(exclude_defaults=True)
        if not is_supplied:
            return content
        labels = content["label"] if isinstance(content["label"], list) else [content["label"]]
        parts = zip((*self.features, *self.labels), (*content["features"], *labels), strict=True)
        for column, part in parts:  # one with no scale at all would be given one by a private run
            if column.has_scale and not column.categories and "shift" not in part:
                part["scale"] = column.scale
        return content


def read_schema(path: Path) -> Schema:
    try:
        content = parse_json(read_text(path))
    except OSError as error:
        raise InputError(f"{path}: cannot read the schema: {error.strerror}.") from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{path}: the schema is not valid JSON: {error}.") from None
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is not int:
        raise InputError(f'{path}: a schema starts with {{"format": 1, and this does not.')
    refuse_newer(path, version, FORMAT)
    try:
        return Schema.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(p) for p in problem["loc"] if p not in (_ONE, _SEVERAL)) or "the schema"
        cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        cause = "unknown key" if problem["type"] == "extra_forbidden" else cause
        raise InputError(f"{path}: {key}: {cause}.") from None
