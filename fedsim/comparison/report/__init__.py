"""What is written about a comparison: comparison.csv, report.html, and each chart as SVG."""

from pathlib import Path
from typing import Any

import pandas as pd

from fedsim.comparison.report import sections
from fedsim.comparison.results import FullComparison
from fedsim.files import write_atomically
from fedsim.learning.csv_text import as_text, csv_bytes
from fedsim.results.report.page import write_page

__all__ = ["write_outputs"]


def write_outputs(comparison: FullComparison) -> Path:
    """Replace any earlier ones, and return the report's path."""
    folder, table = comparison.path, comparison.table
    rows = (map(_cell, row) for row in table.itertuples(index=False))
    write_atomically(folder / "comparison.csv", csv_bytes([table.columns, *rows]))

    body = sections.body(comparison)
    (folder / "figures").mkdir(exist_ok=True)
    for chart in (chart for section in body for chart in section.charts):
        name = chart.title.lower().replace(" ", "-")
        write_atomically(folder / "figures" / f"{name}.svg", chart.svg)
    path, title = folder / "report.html", folder.resolve().name
    write_page(path, title, sections.status(comparison), sections.headline(comparison), body)
    return path


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return as_text(value)
    return None if pd.isna(value) else value
