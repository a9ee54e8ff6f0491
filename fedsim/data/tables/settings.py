"""The keys of `[data]` that say how to read a table."""

import warnings
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainValidator, WithJsonSchema


def _check_column(column: Any) -> Any:
    if type(column) not in (str, int):
        raise ValueError(f"should be a column's name or its position from 0, not {column!r}")
    return column


def _check_label(label: Any) -> Any:
    if not isinstance(label, list):
        return _check_column(label)
    if not label:
        raise ValueError("should list at least one column")
    return list(map(_check_column, label))


def _check_cell(cell: Any) -> Any:
    if type(cell) not in (str, int, float, bool):
        raise ValueError(f"should be a word or a number, not {cell!r}")
    return cell


_one_or_more = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
# Not typed as numbers, so that a column or a label called "3" stays text.
Column = Annotated[
    Any, PlainValidator(_check_column), WithJsonSchema({"type": ["string", "integer"]})
]
_Label = Annotated[
    Any, PlainValidator(_check_label), WithJsonSchema({"type": ["string", "integer", "array"]})
]
_Cell = Annotated[
    Any, PlainValidator(_check_cell), WithJsonSchema({"type": ["string", "number", "boolean"]})
]
_Cells = Annotated[list[_Cell], _one_or_more]

# pydantic's models have a deprecated method of that name.
warnings.filterwarnings("ignore", 'Field name "schema" in "TableSettings"')


class TableSettings(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, use_attribute_docstrings=True)

    test: str | None = None
    """A separate test set, of the same kind as the source."""
    validation: str | None = None
    """A separate validation set. Under privacy, rows held out from clients may not be used to
    choose the model, but this set may."""
    label: _Label | None = None
    """A table's column to predict, or a list of yes-or-no columns for multi-label classification.
    A column goes by its name, or by its position from 0."""
    positive: _Cells | None = None
    """The labels that count as positive. All others are negative."""
    client_column: Column | None = None
    """The column that says who owns each row."""
    person_column: Column | None = None
    """The column that says whom each row is about. A person's rows stay together, and the sample
    level protects them as one."""
    weight_column: Column | None = None
    """The column with each row's weight in training."""
    drop: Annotated[list[Column], _one_or_more] | None = None
    """The columns that the model must not see."""
    drop_incomplete: bool | None = None
    """Leave out the rows that lack a value, instead of filling it in."""
    types: dict[str, Literal["number", "category", "date"]] | None = None
    """The type of each column whose type would otherwise be guessed wrongly."""
    missing: _Cells | None = None
    """More ways to write that a value is missing, such as -999."""
    columns: list[str] | None = None
    """Names for the columns of files that have no header."""
    header: bool | None = None
    """Whether the files have a header, if fedsim cannot tell."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, if fedsim cannot tell."""
    day_first: bool | None = None
    """Whether 01/02/2024 is in February, if fedsim cannot tell."""
    sheet: str | None = None
    """Which sheet of an Excel file to read, if several have data."""
    schema: str | None = None  # type: ignore[assignment]
    """A file that fixes the columns, categories and scaling, so that they are not learnt from the
    data."""
    learn_scales: bool | None = None
    """Learn the scales that the schema leaves out, with no noise. Else they are 0 and 1."""

    @property
    def label_columns(self) -> list[Any]:
        if self.label is None:
            return []
        return self.label if isinstance(self.label, list) else [self.label]
