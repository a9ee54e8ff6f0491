"""The parts that a page is made of, and how they become one HTML file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedsim.files import write_atomically
from fedsim.results.report.bands import Panel
from fedsim.results.report.charts import Chart

_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class Status:
    state: str
    explanation: str


@dataclass(frozen=True)
class Fact:
    """One number, in large type at the top of the page."""

    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Grid:
    """Small charts that are read alike and share a caption. None marks a cell with no data."""

    columns: Sequence[str]
    rows: Sequence[tuple[str, Sequence[Panel | None]]]
    caption: str


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    folded: bool = False
    is_prose: bool = False  # sentences, which are set flush left across the page

    @classmethod
    def of_columns(
        cls, title: str, columns: Mapping[str, Sequence[str]], folded: bool = False
    ) -> "Table":
        return cls(title, list(columns), list(zip(*columns.values(), strict=True)), folded)

    def aligned(self) -> str:
        """For a terminal: the first column flush left, and the others flush right."""
        rows = [self.columns, *self.rows]
        first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "   ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in rows
        )


@dataclass(frozen=True)
class Section:
    """`notes` say what is missing, thinned or uncertain, and so come before the charts."""

    title: str
    notes: Sequence[str] = ()
    grid: Grid | None = None
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    lead: Table | None = None  # a table to be read before the charts


def write_page(
    path: Path, title: str, status: Status, facts: Sequence[Fact], sections: Sequence[Section]
) -> None:
    write_template(path, "page.html", title=title, status=status, facts=facts, sections=sections)


def write_template(path: Path, name: str, /, **parts: object) -> None:
    page = _TEMPLATES.get_template(name).render(**parts)
    write_atomically(path, page.encode(errors="replace"))  # a folder's name need not be UTF-8
