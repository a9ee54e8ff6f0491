"""What a cohort table is made from: a table's columns as numbers, and one site's exact figures."""

from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt

from fedsim.data.tables.schema import Column, Label, Schema
from fedsim.privacy.statistics.queries import Histograms

FEWEST = 5  # rows or persons behind an exact figure, unless there are none


@dataclass(frozen=True)
class Layout:
    """A row's values are a 0, then a code for each of `columns`, then each of `numbers`.

    A code is -1 where the cell is missing. Else it is the place of its category, or 0 for a number.
    """

    schema: Schema

    @property
    def columns(self) -> list[Column]:
        return [*self.schema.features, *self.schema.labels]

    @property
    def numbers(self) -> list[Column]:
        return [column for column in self.columns if column.type != "category"]

    @property
    def places_of_numbers(self) -> range:
        first = 1 + len(self.columns)
        return range(first, first + len(self.numbers))

    @property
    def counts(self) -> Histograms:
        """Of the rows, and then of each column's codes from -1 up."""
        widths = (len(categories(column)) or 1 for column in self.columns)
        edges = [[], *([code - 0.5 for code in range(width)] for width in widths)]
        return Histograms(columns=list(range(len(edges))), edges=edges)


def categories(column: Column) -> list[str]:
    """A label's are the classes that the model tells apart."""
    return list(column.target.classes) if isinstance(column, Label) else column.categories


class ExactFigures(BaseModel):
    """None stands where too few rows would be behind a figure."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    counts: list[list[NonNegativeInt | None]]  # as `Layout.counts` has them
    moments: list[tuple[float, NonNegativeFloat] | None]  # each number's mean and deviation
