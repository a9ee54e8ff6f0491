"""The callbacks that write metrics and the model's statistics, as CSV or for TensorBoard."""

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor

from fedsim.csv_text import as_text, csv_bytes
from fedsim.errors import InputError, suggestion
from fedsim.files import AppendLog
from fedsim.learning.callbacks.hooks import Context, file_path
from fedsim.learning.statistics import ALL_LAYERS, round_statistics

_SETS = ("train", "validation", "test")

_OF_THE_RUN = (
    *("rounds.csv", "statistics.csv", "clients.csv", "classes.csv", "summary.json", "schema.json"),
    *("experiment.toml", "ledger.jsonl", "report.html", "model.safetensors", "clients.safetensors"),
    *("trained.safetensors", "adapter"),
)


class CSVLog:
    """Writes a row for each set of each epoch or round: `epoch` or `round`, `set`, the metrics."""

    def __init__(self, path: Path | str = "log.csv") -> None:
        self._path = file_path("path", path)

    def on_fit_begin(self, context: Context) -> None:
        self._table = _Table(self._path, context)

    def on_epoch_end(self, context: Context) -> None:
        self._write(context)

    def on_round_end(self, context: Context) -> None:
        self._write(context)

    def _write(self, context: Context) -> None:
        place = _place_of(context)
        sets: dict[str, dict[str, Any]] = {name: {} for name in _SETS}
        shared = {}  # such as epsilon
        for key, value in context.metrics.items():
            name, _, metric = key.partition("_")
            if name in sets and metric:
                sets[name][metric] = value
            elif key not in place:
                shared[key] = value
        blanks = {metric: None for own in sets.values() for metric in own}
        rows = [
            {"set": name} | blanks | shared | own
            for name, own in sets.items()
            if any(value is not None for value in own.values())
        ]
        self._table.append(place, rows)


class StatisticsMonitor:
    """Writes a row of `fedsim.monitor`'s statistics for each epoch or round.

    `layers` picks among `*` and the modules that own parameters. By epoch, the gradient is the
    last batch's, and the row is also left in `context.statistics`.
    """

    def __init__(
        self, path: Path | str = "monitor.csv", layers: Sequence[str] | None = None
    ) -> None:
        is_list = isinstance(layers, list | tuple) and all(isinstance(n, str) for n in layers)
        if layers is not None and not (is_list and layers):
            raise InputError(f"layers: {layers!r} is not a list of names. Give one like ['fc1'].")
        self._path = file_path("path", path)
        self._layers = layers

    def on_fit_begin(self, context: Context) -> None:
        self._table = _Table(self._path, context)
        modules = context.model.named_modules()
        known = [ALL_LAYERS, *(n for n, m in modules if n and list(m.parameters(recurse=False)))]
        for layer in self._layers or ():
            if layer not in known:
                raise InputError(f"no layer {layer!r} owns parameters. {suggestion(layer, known)}")

    def on_train_end(self, context: Context) -> None:
        context.statistics = self._write(context, None)

    def on_round_end(self, context: Context) -> None:
        self._write(context, context.statistics)

    def _write(self, context: Context, measured: dict[str, float] | None) -> dict[str, float]:
        name = context.model_name
        statistics = measured or round_statistics(context.model, model_name=name)
        starts = tuple(f"{name}/{layer}/" for layer in self._layers) if self._layers else ""
        row = {key: value for key, value in statistics.items() if key.startswith(starts)}
        self._table.append(_place_of(context), [row])
        return row


class TensorBoard:
    """Writes the metrics, and the statistics if there are any, for each epoch or round."""

    def __init__(self, path: Path | str = "tensorboard") -> None:
        if find_spec("tensorboard") is None:
            raise InputError(
                "TensorBoard: the package is not installed. Run: pip install tensorboard"
            )
        self._path = file_path("path", path)
        self._writer: Any = None
        self._client_epochs = 0  # over all its rounds

    def on_fit_begin(self, context: Context) -> None:
        self._close()  # a fit that failed leaves it open

    def on_epoch_end(self, context: Context) -> None:
        if context.client is None:
            self._write(context, context.epoch)
        else:
            self._client_epochs += 1
            self._write(context, self._client_epochs)

    def on_round_end(self, context: Context) -> None:
        self._write(context, context.round)

    def on_fit_end(self, context: Context) -> None:
        self._close()

    def state_dict(self) -> dict[str, Any]:
        return {"client_epochs": self._client_epochs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._client_epochs = state["client_epochs"]

    def _write(self, context: Context, step: int | None) -> None:
        self._writer = self._writer or self._open(context, step)
        for key, value in (context.metrics | (context.statistics or {})).items():
            if key != "round" and isinstance(value, Real | Tensor) and not math.isnan(value):
                name, _, metric = key.partition("_")
                self._writer.add_scalar(f"{metric}/{name}" if name in _SETS else key, value, step)
        self._writer.flush()

    def _open(self, context: Context, step: int | None) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        folder = _under_folder(self._path, context)
        if context.client is None:  # hides what an earlier try wrote from this step on
            return SummaryWriter(str(folder), purge_step=step)
        # Files of one second are read in no sure order, so a purge could hide a later round.
        return SummaryWriter(str(folder / f"client-{context.client}"))

    def _close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None


def _place_of(context: Context) -> dict[str, int]:
    """The round on the server, the epoch on a lone Learner, and both on a client."""
    place = {"round": context.round, "epoch": context.epoch}
    return {key: value for key, value in place.items() if value is not None}


def _under_folder(path: Path, context: Context) -> Path:
    return context.folder / path if context.folder else path


class _Table:
    """A CSV file that holds each epoch or round once, however often that is run.

    It serves one fit. Its first write drops the rows that an earlier try left from there on.
    """

    def __init__(self, path: Path, context: Context) -> None:
        if context.folder and str(path) in _OF_THE_RUN:
            raise InputError(f"the run writes {path} itself. Give another path.")
        path = _under_folder(path, context)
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
