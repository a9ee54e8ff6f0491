"""What was left out or changed in reading. Each kind is told once, however many files have it."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsim.data.tables.table import Table, Text
from fedsim.data.wording import quoted

logger = logging.getLogger(__name__)


@dataclass
class Record:
    counts: Counter[str] = field(default_factory=Counter)  # holds no cell, so it can be stored
    inferred: dict[str, str] = field(default_factory=dict)  # by key: as a source has them
    _untold: dict[str, tuple[str, str]] = field(default_factory=dict)

    def add(self, what: str, place: str, count: int = 1, cure: str = "") -> None:
        self.counts[what] += count
        self._untold.setdefault(what, (place, cure))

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

    def tell(self) -> None:
        for what, (place, cure) in self._untold.items():
            count = self.counts[what]
            where = f"{count:,}, the first at {place}" if count > 1 else place
            logger.warning("%s", f"{what}: {where}. {cure}".strip())
        self._untold.clear()

    def extend(self, other: "Record") -> None:
        self.inferred = other.inferred | self.inferred
        for what, (place, cure) in other._untold.items():
            self.add(what, place, other.counts[what], cure)
