"""Telling arms apart in a chart, and making room for their names."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fedsim.results.report import charts
from fedsim.results.report.charts import BLUE, GREEN, GREY, HALF, ORANGE, WIDE, Frame

INK = "#323f4b"
LINE_HEIGHT = 14  # points

_COLOURS = [INK, GREY, ORANGE, GREEN, BLUE, "#9d4e9c", "#c23b3b", "#3aa6c9", "#a08a1f", "#e07fae"]
_DASHES = ["-", "--", ":", "-."]
_LONGEST_NAME = 60
_HANDLE_WIDTH = 40  # of a legend's entry, beside its text


def colour(position: int) -> str:
    return _COLOURS[position % len(_COLOURS)]


def dashes(position: int) -> str:
    """They change when the colours run out."""
    return _DASHES[position // len(_COLOURS) % len(_DASHES)]


def label(name: str) -> str:
    return charts.shorten(name, _LONGEST_NAME)


def frame_for(names: Iterable[str]) -> Frame:
    """Long names get the page's whole width."""
    return HALF if charts.label_width(map(label, names)) < 0.45 * HALF.width else WIDE


def under_legend(frame: Frame, labels: Sequence[str]) -> tuple[Frame, int]:
    """`frame` with room for a legend above and an axis label beside; and the legend's columns."""
    entry = charts.label_width(labels) + _HANDLE_WIDTH
    columns = max(1, int((frame.width - frame.left) // entry))
    extra = LINE_HEIGHT * ((len(labels) - 1) // columns)
    return replace(frame, height=frame.height + extra, top=frame.top + extra, left=56), columns
