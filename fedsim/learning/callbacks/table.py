"""A CSV file that grows by epoch or round, and holds each of them once however often it is run."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedsim.errors import InputError
from fedsim.files import AppendLog
from fedsim.learning.callbacks.hooks import Context
from fedsim.learning.csv_text import as_text, csv_bytes

_OF_THE_RUN = (
    *("rounds.csv", "statistics.csv", "clients.csv", "classes.csv", "summary.json", "schema.json"),
    *("experiment.toml", "ledger.jsonl", "report.html", "model.safetensors", "clients.safetensors"),
)


def place_of(context: Context) -> dict[str, int]:
    """The round on the server, the epoch on a lone Learner, and both on a client."""
    place = {"round": context.round, "epoch": context.epoch}
    return {key: value for key, value in place.items() if value is not None}


def under_folder(path: Path, context: Context) -> Path:
    return context.folder / path if context.folder else path


class Table:
    """Serves one fit. Its first write drops the rows that an earlier try left from there on."""

    def __init__(self, path: Path, context: Context) -> None:
        if context.folder and str(path) in _OF_THE_RUN:
            raise InputError(f"the run writes {path} itself. Give another path.")
        path = under_folder(path, context)
        if context.client is not None:
            path = path.with_suffix("") / f"client-{context.client}.csv"
        self._log = AppendLog(path)
        self._columns: list[str] = []

    def append(self, place: dict[str, int], rows: Iterable[Mapping[str, Any]]) -> None:
        cells = [{_cell(k): _cell(v) for k, v in {**place, **row}.items()} for row in rows]
        if not cells:
            return
        if any(key not in self._columns for row in cells for key in row):
            cells = [*self._rows_before(place, list(cells[0])[: len(place) + 1]), *cells]
            self._columns = list(dict.fromkeys(key for row in cells for key in row))
            self._log.path.parent.mkdir(parents=True, exist_ok=True)
            self._log.replace(csv_bytes([self._columns]) + self._lines(cells))
        else:
            self._log.append(self._lines(cells))

    def _rows_before(self, place: dict[str, int], first_columns: list[str]) -> list[dict[str, Any]]:
        whole, torn = self._log.read()
        if (content := whole + torn) and not content.startswith(csv_bytes([first_columns])[:-1]):
            path = self._log.path
            raise InputError(f"{path} holds something else. Move it, or give another path.")
        rows = csv.DictReader(io.StringIO(whole.decode()))
        return [row for row in rows if [int(row[key]) for key in place] < list(place.values())]

    def _lines(self, rows: Iterable[Mapping[str, Any]]) -> bytes:
        return csv_bytes([row.get(key) for key in self._columns] for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return as_text(value)
    return value.item() if hasattr(value, "item") else value
