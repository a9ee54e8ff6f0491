"""One file's cells, column by column, and notes on what reading them left out or changed."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsim.data.federation import Indices
from fedsim.errors import quoted

logger = logging.getLogger(__name__)

Numbers = NDArray[np.float64]  # NaN where missing


@dataclass(frozen=True)
class Text:
    """Each cell is a code into `values`, so work on text is done once for each distinct value."""

    codes: NDArray[np.integer]  # -1 where missing
    values: list[str]

    @classmethod
    def of(cls, cells: Any, decimal: str = ".") -> "Text":
        """Any numbers among `cells` are spelt with that decimal mark."""
        if isinstance(cells, Text):
            return cells
        codes, values = pd.factorize(cells)
        spelt = [
            str(v).removesuffix(".0").replace(".", decimal) if type(v) is float else str(v)
            for v in values.tolist()
        ]
        return cls(codes.astype(np.int32), spelt)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "Text":
        return Text(self.codes[rows], self.values)

    def counts(self) -> Indices:
        return np.bincount(self.codes + 1, minlength=len(self.values) + 1)[1:]

    def spread(self, results: Any, missing: Any) -> np.ndarray:
        """From a result for each value to one for each cell."""
        kind = np.int32 if type(missing) is int else type(missing)
        return np.append(np.asarray(results, kind), kind(missing)).take(self.codes)

    def cell(self, row: int) -> str:
        return self.values[self.codes[row]]


Cells = Numbers | Text


def is_missing(cells: Cells) -> NDArray[np.bool_]:
    return cells.codes < 0 if isinstance(cells, Text) else np.isnan(cells)


def joined(parts: Sequence[Any]) -> Any:
    """Cells of one kind, end to end."""
    if len(parts) == 1:
        return parts[0]
    if not isinstance(parts[0], Text):
        return np.concatenate(parts)
    known: dict[str, int] = {}
    codes = [p.spread([known.setdefault(v, len(known)) for v in p.values], -1) for p in parts]
    return Text(np.concatenate(codes), list(known))


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, Cells]
    lines: Indices  # where each row is in the file, from 1
    has_header: bool = True
    decimal: str | None = None  # the mark that its numbers were seen to use
    unit: str = "line"
    sheet: str | None = None  # its title, if the file is a workbook
    is_parquet: bool = False
    by_cell: bool = False  # whether a setting for how cells are written beats what the cells show

    def __len__(self) -> int:
        return len(self.lines)

    def place(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.lines[row]}"

    def keeping(self, rows: NDArray[np.bool_]) -> "Table":
        if rows.all():
            return self
        columns = {name: cells[rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[rows])


@dataclass
class Notes:
    counts: Counter[str] = field(default_factory=Counter)  # holds no cell, so it can be stored
    inferred: dict[str, str] = field(default_factory=dict)  # by key: as a source has them
    _unlogged: dict[str, tuple[str, str]] = field(default_factory=dict)

    def add(self, what: str, place: str, count: int = 1, cure: str = "") -> None:
        self.counts[what] += count
        self._unlogged.setdefault(what, (place, cure))

    def add_rows(
        self,
        what: str,
        table: Table,
        rows: NDArray[np.bool_],
        cells: Text | None = None,
        cure: str = "",
    ) -> None:
        if rows.any():
            first = int(rows.argmax())
            shown = "" if cells is None else f" ({quoted(cells.cell(first))})"
            self.add(what, table.place(first) + shown, int(rows.sum()), cure)

    def infer(self, key: str, what: str, cure: str) -> None:
        """Some cells have decided how others are read."""
        self.inferred.setdefault(key, f"{key}: {what}, which epsilon does not cover. {cure}")

    def infer_decimal(self, path: Path) -> None:
        self.infer(
            "data.decimal", f"the decimal mark of {path} is learnt from its cells", "Give it."
        )

    def log(self) -> None:
        for what, (place, cure) in self._unlogged.items():
            count = self.counts[what]
            where = f"{count:,}, the first at {place}" if count > 1 else place
            logger.warning("%s", f"{what}: {where}. {cure}".strip())
        self._unlogged.clear()
