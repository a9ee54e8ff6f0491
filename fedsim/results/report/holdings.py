"""Who holds what before any training: a table, a picture, and the page of `fedsim data`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedsim.csv_text import as_text, csv_bytes
from fedsim.data.federation import Federation
from fedsim.files import write_atomically
from fedsim.results.report import charts
from fedsim.results.report.charts import BLUE, COLUMN, GREY, Chart
from fedsim.results.report.classes import classes_section
from fedsim.results.report.clients import MOST_LISTED
from fedsim.results.report.numbers import count
from fedsim.results.report.page import Fact, Section, Status, Table, write_page

_SIZES = {"examples": "Training", "validation_examples": "Validation", "test_examples": "Test"}
_MOST_CLASS_COLUMNS = 12
_MOST_DRAWN = 2000  # steps in the chart of sizes


def holdings(federation: Federation) -> pd.DataFrame:
    """A row per client: its rows in each split and, where labels are known, in each class."""
    train = federation.train
    table = pd.DataFrame({"client": federation.client_names or range(train.num_clients)})
    splits = (train, federation.validation, federation.test)
    table = table.assign(**{c: s.sizes if s else 0 for c, s in zip(_SIZES, splits, strict=True)})
    if (counts := federation.class_counts()) is None:
        return table
    return table.join(
        pd.DataFrame(counts, columns=[f"class/{c}" for c in federation.target.classes])
    )


def holdings_table(table: pd.DataFrame) -> Table:
    """Each client if there are few, and otherwise the spread over them."""
    counts = table.filter(regex="^class/")
    shown = table[[c for c in _SIZES if table[c].any()]].rename(columns=_SIZES)
    if counts.shape[1]:
        shown["Classes"] = (counts > 0).sum(axis=1)
    if len(table) > MOST_LISTED:
        spread = {
            "Least": 0,
            "10th percentile": 0.1,
            "Median": 0.5,
            "90th percentile": 0.9,
            "Most": 1,
        }
        names, shown = list(spread), shown.quantile(list(spread.values()), interpolation="nearest")
        first = f"Of {count(len(table), 'client')}"
    else:
        first, names = "Client", [charts.shorten(str(name), 40) for name in table["client"]]
        if counts.shape[1] <= _MOST_CLASS_COLUMNS:
            shown = pd.concat([shown, counts], axis=1)
    columns = [charts.shorten(c.replace("class/", "#", 1)) for c in shown.columns]
    rows = [(name, *map(count, row)) for name, row in zip(names, shown.to_numpy(), strict=True)]
    return Table("Rows by client", [first, *columns], rows)


def holdings_chart(table: pd.DataFrame) -> Chart:
    """Of the classes if they are known, and otherwise of the sizes."""
    return next(iter(_classes(table).charts), None) or _sizes_chart(table)


def write_holdings(folder: Path, table: pd.DataFrame, notes: list[str]) -> None:
    names = (as_text(name) if isinstance(name, str) else name for name in table["client"])
    cells = zip(names, *(table[column].tolist() for column in table.columns[1:]), strict=True)
    write_atomically(folder / "clients.csv", csv_bytes([table.columns, *cells]))
    classes = _classes(table)
    sections = [
        *[classes] * bool(classes.charts),
        Section("Sizes", charts=[_sizes_chart(table)], lead=holdings_table(table)),
    ]
    for chart in (chart for section in sections for chart in section.charts):
        chart.save(folder / "figures")
    facts = [Fact("Clients", count(len(table)))]
    facts += [Fact(f"Clients' {n.lower()} rows", count(table[c].sum())) for c, n in _SIZES.items()]
    status = Status("not trained", " ".join(notes))
    write_page(folder / "report.html", folder.resolve().name, status, facts, sections)


def _classes(table: pd.DataFrame) -> Section:
    has_classes = any(column.startswith("class/") for column in table)
    return classes_section(table.astype({"client": str})) if has_classes else Section("")


def _sizes_chart(table: pd.DataFrame) -> Chart:
    draw = partial(_draw_sizes, sizes=np.sort(table["examples"].to_numpy())[::-1])
    frame = replace(COLUMN, left=50, top=8, right=16)
    return Chart("Training rows by client", draw, "The dashed line is the mean.", frame)


def _draw_sizes(axes: Axes, sizes: np.ndarray) -> None:
    shown = charts.spread_evenly(len(sizes), _MOST_DRAWN)
    axes.stairs(sizes[shown], [*shown, len(sizes)], fill=True, color=BLUE, linewidth=0)
    axes.axhline(sizes.mean(), color=GREY, linestyle="--", linewidth=1)
    charts.round_axis(axes, len(sizes), ticks=4)
    charts.count_axis(axes)
    axes.set(xlabel="clients, largest first", ylabel="training rows")
