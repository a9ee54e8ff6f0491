"""The CSV file of `deploy describe` or `deploy evaluate`, laid out for a terminal."""

import csv
import math
from pathlib import Path

from fedsim.csv_text import from_text
from fedsim.results.report.charts import shorten
from fedsim.results.report.page import Table

_SHARES = ("share missing", "accuracy", "top5_accuracy", "calibration_error")
_MARKS = {"at least": "≥{}", "of some sites": "{} (some)"}
_MOST_SHOWN = 8  # sites, side by side


def as_table(path: Path) -> str:
    """A column for each site, and a line for each figure."""
    with path.open(encoding="utf-8", newline="") as file:
        entries = [{k: from_text(v) for k, v in row.items()} for row in csv.DictReader(file)]
    lines: dict[tuple[str, ...], dict[str, str]] = {}
    for entry in entries:
        if "metric" in entry:
            lines.setdefault(("rows scored",), {})[entry["site"]] = entry["rows"]
        key = tuple(entry.get(name, "") for name in ("column", "figure", "metric", "category"))
        lines.setdefault(key, {})[entry["site"]] = _cell(entry)
    sites = list(dict.fromkeys(entry["site"] for entry in entries))
    rows = [(_label(key), cells) for key, cells in lines.items()]
    blocks = (sites[first : first + _MOST_SHOWN] for first in range(0, len(sites), _MOST_SHOWN))
    return "\n\n".join(
        Table(
            "", ["", *block], [[name, *(cells.get(s, "") for s in block)] for name, cells in rows]
        ).aligned()
        for block in blocks
    )


def _label(key: tuple[str, ...]) -> str:
    name, *rest = (shorten(part, 30) for part in key if part)
    if rest[:1] == ["count"]:
        return f"{name} = {''.join(rest[1:])}"
    return ", ".join([name, *rest]).replace("standard deviation", "SD")


def _cell(entry: dict[str, str]) -> str:
    if not entry["value"]:
        return entry["note"].replace(" by noise", "")
    figure, value = entry.get("figure") or entry["metric"], float(entry["value"])
    numbers = [value, *([float(entry["noise"])] if entry["noise"] else [])]
    if figure in _SHARES:
        shown = [f"{number:.{2 - len(numbers)}%}" for number in numbers]
    elif figure in ("count", "rows", "persons"):
        shown = [f"{number:,.0f}" for number in numbers]
    elif len(numbers) == 1:
        shown = [f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"]
    else:  # to two digits of its noise
        digits = 1 - math.floor(math.log10(numbers[1])) if numbers[1] else 2
        shown = [f"{number:,.{max(digits, 0)}f}" for number in numbers]
    return _MARKS.get(entry["note"], "{}").format(" ± ".join(shown))
