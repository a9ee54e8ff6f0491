"""The callbacks that write CSV files: the metrics, and the model's statistics."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedsim.errors import InputError, suggestion
from fedsim.learning.callbacks.hooks import Context, file_path
from fedsim.learning.callbacks.table import Table, place_of
from fedsim.learning.statistics import ALL_LAYERS, round_statistics

SETS = ("train", "validation", "test")


class CSVLog:
    """Writes a row for each set of each epoch or round: `epoch` or `round`, `set`, the metrics."""

    def __init__(self, path: Path | str = "log.csv") -> None:
        self._path = file_path("path", path)

    def on_fit_begin(self, context: Context) -> None:
        self._table = Table(self._path, context)

    def on_epoch_end(self, context: Context) -> None:
        self._write(context)

    def on_round_end(self, context: Context) -> None:
        self._write(context)

    def _write(self, context: Context) -> None:
        place = place_of(context)
        sets: dict[str, dict[str, Any]] = {name: {} for name in SETS}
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
        self._table = Table(self._path, context)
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
        self._table.append(place_of(context), [row])
        return row
