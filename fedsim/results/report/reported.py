"""Curves of the numbers that a method, a strategy or a callback has reported."""

import pandas as pd

from fedsim.results.report.charts import BLUE
from fedsim.results.report.curves import Line, line_chart
from fedsim.results.report.page import Section

MOST_CHARTS = 12
_CAPTIONS = {
    "client": "The mean over the clients that reported it, by their examples.",
    "server": "Reported at the server.",
}


def reported_section(rounds: pd.DataFrame) -> Section | None:
    columns = [name for name in rounds if name.partition("_")[0] in _CAPTIONS]
    found = (
        line_chart(name, rounds, [Line(name, side, BLUE)], _CAPTIONS[side])
        for name in columns[:MOST_CHARTS]
        for side in [name.partition("_")[0]]
    )
    more = len(columns) - MOST_CHARTS
    notes = [f"rounds.csv has {more} more."] if more > 0 else []
    charts = [chart for chart in found if chart]
    return Section("Reported numbers", notes, charts=charts) if charts else None
