"""Reading a run folder, whether its run finished, stopped or is still going."""

import csv
import io
import json
import logging
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.csv_text import from_text
from fedsim.errors import InputError, refuse_newer, suggestion
from fedsim.files import reading
from fedsim.results.display import html_table
from fedsim.results.metrics import METRICS, main_metric, measured

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from torch import Tensor, nn

logger = logging.getLogger(__name__)

FORMAT = 1
COMPLETE = ("finished", "budget spent")  # the statuses of a run that has no more to do
SITE_COPY = "site's copy"  # the status of the folder in which a deployed site keeps the model

# The columns that readers rely on. A file may hold more.
_COLUMNS = {
    "rounds.csv": ["round", "train_loss", "test_loss", "test_accuracy"],
    "statistics.csv": ["round"],
    "clients.csv": ["client", "examples", "rounds", "test_examples", "test_accuracy"],
    "classes.csv": ["client"],
}
_SUMMARY_NUMBERS = [
    *("rounds", "clients", "train_examples", "test_examples", "parameters", "seconds"),
    *(f"{split}_{metric.name}" for split in ("test", "validation") for metric in METRICS),
    *("trainable_parameters", "train_loss", "epsilon", "delta"),
]


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A run folder. Each table is read on first use, and is empty if the run did not reach it."""

    path: Path
    summary: dict[str, Any]
    settings: dict[str, Any]

    @property
    def is_complete(self) -> bool:
        """Whether it ran all its rounds, or all that its privacy budget allowed."""
        return self.summary["status"] in COMPLETE

    @cached_property
    def rounds(self) -> "pd.DataFrame":
        """A row per round, with NaN where nothing was measured."""
        return self._table("rounds.csv", appended=True)

    @cached_property
    def statistics(self) -> "pd.DataFrame":
        """A row per round, and a column per key of `fedsim.monitor`."""
        return self._table("statistics.csv", appended=True)

    @cached_property
    def clients(self) -> "pd.DataFrame":
        """A row per client that trained or was scored."""
        return self._table("clients.csv")

    @cached_property
    def classes(self) -> "pd.DataFrame":
        """A row per client, with its count of training rows under each `class/{name}`."""
        return self._table("classes.csv")

    def model(
        self,
        factory: "Callable[..., nn.Module] | None" = None,
        *,
        client: str | int | None = None,
        run_code: bool = False,
    ) -> "nn.Module":
        """The trained model, on the CPU and in evaluation mode.

        Args:
            factory: What made the model, unless it is built in.
            client: The name or number of a client, for its personal model.
            run_code: Take the factory from the `file.py:function` that the run's settings name.
        """
        from fedsim.results.saved_model import rebuild

        if client is None and self.summary["has_local_layers"]:
            logger.warning("The shared model's local layers were never trained. Pass client=.")
        return rebuild(self.settings, self.summary, self.state_dict(client), factory, run_code)

    def state_dict(self, client: str | int | None = None) -> dict[str, "Tensor"]:
        """The final state, on the CPU: the shared model's, or a client's by name or number.

        It lacks the frozen parameters if the run did not save them.
        """
        from fedsim.storage import load_tensors  # imports torch, which the tables do not need

        file = self.path / "model.safetensors"
        if (trained := file.with_name("trained.safetensors")).exists():
            file = trained
        if not file.exists() and not self.is_complete:
            raise InputError(f"{file} is missing: the run has not ended. Finish it with --resume.")
        state = load_tensors(file)
        if client is None:
            return state
        number, file = client_number(self, client), self.path / "clients.safetensors"
        if not file.exists():
            raise InputError(f"client: {self.path} holds no personal models. Leave client out.")
        own, tied = load_tensors(file, f"{number}/"), self.summary.get("tied") or {}
        return state | own | {name: own[first] for name, first in tied.items() if first in own}

    def plot(self, y: str | None = None, x: str = "round", ax: "Axes | None" = None) -> "Axes":
        """One column of `rounds` against another. By default, the test accuracy or RMSE."""
        y = y or main_metric(self.summary).column
        for column in x, y:
            if column not in self.rounds:
                hint = suggestion(column, self.rounds)
                raise InputError(f"plot: there is no column {column!r}. {hint}")
        if (points := self.rounds.dropna(subset=[x, y])).empty:
            raise InputError(f"plot: the run has not measured {y} along {x}.")
        labels = {"xlabel": x.replace("_", " "), "ylabel": y.replace("_", " ")}
        return points.plot(x=x, y=y, ax=ax, marker=".", legend=False, **labels)

    def __repr__(self) -> str:
        keys = ("status", "rounds", main_metric(self.summary).column)
        facts = [
            f"{key}={self.summary[key]!r}" for key in keys if self.summary.get(key) is not None
        ]
        return f"Run({str(self.path)!r}, {', '.join(facts)})"

    def _repr_html_(self) -> str:
        summary = self.summary
        rows = [
            (key.capitalize(), str(summary.get(key))) for key in ("status", "rounds", "clients")
        ]
        for split in "test", "validation":
            scores = measured(summary, split).items()
            rows += [(f"{split.capitalize()} {m.label}", m.show(value)) for m, value in scores]
        guarantee = (summary.get("privacy") or {}).get("guarantee", {})
        rows += [(key, guarantee[key]) for key in ("Guarantee", "Warning") if key in guarantee]
        if "failed" in self.rounds and (failed := self.rounds["failed"].sum()):
            rows.append(("Client failures", f"{failed:,.0f}"))
        return html_table(str(self.path), [], rows, filter(None, [summary.get("message")]))

    def _table(self, name: str, *, appended: bool = False) -> "pd.DataFrame":
        file, columns = self.path / name, _COLUMNS[name]
        with reading(file, csv.Error):
            content = file.read_bytes() if self.is_complete or file.exists() else b""
            if appended:  # a line without its newline is still being written, or never will be
                content = content[: content.rfind(b"\n") + 1]
            if not content and not self.is_complete:
                content = ",".join(columns).encode()
            return _parse_table(content, columns)


def client_number(run: Run, client: str | int) -> int:
    names = run.classes["client"].tolist()
    count = len(names) or run.summary["clients"]
    if isinstance(client, str) and client in names:
        return names.index(client)
    if str(client).isdecimal() and int(client) < count:
        return int(client)
    hint = suggestion(client, names) if isinstance(client, str) and 0 < len(names) <= 50 else ""
    raise InputError(
        f"client: {client!r} is neither a client's name nor a number from 0 to "
        f"{count - 1}. {hint}".strip()
    )


def load_run(path: str | Path) -> Run:
    """Open the folder that `fedsim run` or `fedsim.simulate` wrote."""
    path = Path(path).expanduser().absolute()
    summary_file, settings_file = path / "summary.json", path / "experiment.toml"
    if not summary_file.exists():
        cause = "it has no summary.json" if path.is_dir() else "there is no such folder"
        raise InputError(f"{path} is not a run folder: {cause}.")
    with reading(summary_file):
        summary = json.loads(summary_file.read_bytes())
    _check_summary(summary, summary_file)
    with reading(settings_file):
        settings = tomllib.loads(settings_file.read_text(encoding="utf-8"))
    if summary["status"] == SITE_COPY:  # it holds its own code and schema, and may be moved
        from fedsim.experiment.loader import anchored

        settings = anchored("", settings, path)
    return Run(path, summary, settings)


def _check_summary(summary: Any, file: Path) -> None:
    if not isinstance(summary, dict) or not isinstance(summary.get("format"), int):
        raise InputError(f"{file} is not the summary of a run: it has no format number.")
    refuse_newer(file, summary["format"], FORMAT)
    kinds: dict[str, Any] = dict.fromkeys(_SUMMARY_NUMBERS, int | float | None)
    kinds |= dict.fromkeys(["versions", "class_accuracy", "privacy", "tied"], dict | None)
    kinds |= {"status": str, "target": dict, "input_shape": list | dict, "has_local_layers": bool}
    for key, kind in kinds.items():
        if not isinstance(summary.get(key), kind):
            raise InputError(f"{file} is damaged: {key} cannot be {summary.get(key)!r}.")


def _parse_table(content: bytes, required: list[str]) -> "pd.DataFrame":
    import pandas as pd  # a run need not wait for it to start

    # pandas reads floats exactly from 3.1 on, and warns if asked to.
    is_exact = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)
    header = _checked_header(content, required)
    numeric = [column for column in header if column != "client"]
    table = pd.read_csv(
        io.BytesIO(content),
        dtype={"client": str},
        keep_default_na=False,  # a client may be called "NA"
        na_values={column: ["", "nan"] for column in numeric},
        low_memory=False,
        **({} if is_exact else {"float_precision": "round_trip"}),
    )
    # Without rows pandas guesses text. With rows, this fails on the cell that is not a number.
    unread = [c for c, dtype in table.dtypes.items() if c != "client" and dtype.kind not in "iuf"]
    if "client" in table:
        table["client"] = table["client"].map(from_text)
    return table.astype(dict.fromkeys(unread, float)) if unread else table


def _checked_header(content: bytes, required: list[str]) -> list[str]:
    """pandas pads a short line and shifts a long one in silence, so count the cells first."""
    lines = csv.reader(io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", newline=""))
    header = next(lines, [])
    if missing := [column for column in required if column not in header]:
        raise ValueError(f"it has no column {missing[0]!r}")
    for cells in lines:
        if cells and len(cells) != len(header):
            raise ValueError(f"line {lines.line_num} has {len(cells)} cells, not {len(header)}")
    return header
