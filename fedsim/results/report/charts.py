"""How a chart looks and becomes SVG or PDF, and the axes that several charts share."""

import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.patheffects import Normal
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from fedsim.files import write_atomically

BLUE, ORANGE, GREEN, GREY = "#2563a8", "#d9730d", "#1a8a6a", "#7b8794"
LARGEST_DRAWN = 1e100  # matplotlib's own arithmetic overflows well before a float does
LONGEST_LABEL = 18
LOG_RATIO = 200  # past this ratio of largest to smallest, a linear axis hides the small values

_STYLE = {
    "svg.fonttype": "none",  # text stays text, and the browser finds a font for any script
    "text.parse_math": False,  # "$" in a name is a dollar
    "font.sans-serif": ["DejaVu Sans"],
    "text.color": "#3e4c59",
    "axes.labelcolor": "#52606d",
    "axes.edgecolor": "#cbd2d9",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.titley": 1.0,  # finding its place would lay out the ticks once more
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#e9edf1",
    "xtick.color": "#52606d",
    "ytick.color": "#52606d",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 5,
    "lines.linewidth": 1.5,
    "legend.frameon": False,
    "legend.borderaxespad": 0,
}


@dataclass(frozen=True)
class Frame:
    """A chart's size and margins, in points. Fitting margins to labels would draw it twice."""

    width: float
    height: float
    left: float = 48
    right: float = 14
    top: float = 22
    bottom: float = 34
    font_size: float = 9

    @property
    def size(self) -> str:
        """How much of a report's row it takes."""
        return (
            "wide" if self.width > HALF.width else "half" if self.width > COLUMN.width else "narrow"
        )

    def axes(self) -> Axes:
        figure = Figure(figsize=(self.width / 72, self.height / 72))
        x, y = self.left / self.width, self.bottom / self.height
        right, top = 1 - self.right / self.width, 1 - self.top / self.height
        axes = figure.add_axes((x, y, right - x, top - y))
        # At the edges, since placing them by the ticks would lay those out once more.
        inset = 3 + self.font_size
        axes.xaxis.set_label_coords(0.5, (inset / self.height - y) / (top - y))
        axes.yaxis.set_label_coords((inset / self.width - x) / (right - x), 0.5)
        return axes


HALF = Frame(384, 220, left=52)
WIDE = Frame(790, 220)
# A paper's column and its whole page: 3.3 and 6.9 inches.
COLUMN = Frame(240, 156, left=42, right=8, top=18, bottom=28, font_size=8)
PAGE = replace(COLUMN, width=496)


@dataclass(frozen=True)
class Chart:
    """`draw` fills the axes it is given. `title` is unique on its page."""

    title: str
    draw: Callable[[Axes], None]
    caption: str = ""
    frame: Frame = HALF

    @cached_property
    def svg(self) -> Markup:
        """An <svg> element."""
        output = io.StringIO()
        with self._styled():
            no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            FigureCanvasSVG(self._figure).print_svg(output, metadata=no_metadata)
        document = output.getvalue()
        # Every chart numbers its groups from 1, and a page may not repeat an id.
        element = re.sub(r'<g id="\w[\w.]*_\d+"', "<g", document[document.index("<svg") :])
        return Markup(element)  # matplotlib has escaped the text

    def save(self, folder: Path) -> None:
        """As SVG and as PDF, named by its title."""
        from matplotlib.backends.backend_pdf import FigureCanvasPdf  # no run's report needs it

        name, pdf = self.title.lower().replace(" ", "-"), io.BytesIO()
        folder.mkdir(exist_ok=True)
        write_atomically(folder / f"{name}.svg", self.svg)
        # As outlines: publishers refuse Type 3 fonts, and embedding another kind is slow.
        for text in self._figure.findobj(Text):
            text.set_path_effects([Normal()])
        with self._styled():
            FigureCanvasPdf(self._figure).print_pdf(pdf, metadata={"CreationDate": None})
        write_atomically(folder / f"{name}.pdf", pdf.getvalue())

    def show(self, axes: Axes | None = None) -> Axes:
        """On the user's axes, or in a new figure of pyplot's, which a notebook displays."""
        if axes is None:
            from matplotlib import pyplot

            axes = pyplot.subplots(layout="constrained")[1]
        with matplotlib.rc_context({"text.parse_math": False}):
            self.draw(axes)
        return axes

    @cached_property
    def _figure(self) -> Figure:
        axes = self.frame.axes()
        self.draw(axes)
        return axes.figure.figure

    @contextmanager
    def _styled(self) -> Iterator[None]:
        """The same whatever matplotlib settings the user has."""
        # The salt makes the ids of clip paths repeatable, and different from chart to chart.
        style = _STYLE | {"svg.hashsalt": self.title, "font.size": self.frame.font_size}
        with matplotlib.style.context(["default", style]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
            yield


def drawable(values: ArrayLike) -> np.ndarray:
    """`values` with NaN, which leaves a gap, in place of what no axis can hold."""
    values = np.asarray(values, dtype=float)
    return np.where(np.abs(values) <= LARGEST_DRAWN, values, np.nan)


def undrawable_notes(values: ArrayLike) -> list[str]:
    has_any = (np.abs(np.asarray(values, dtype=float)) > LARGEST_DRAWN).any()
    return [f"Values that are infinite or beyond {LARGEST_DRAWN:g} are left out."] * bool(has_any)


def spread_evenly(total: int, at_most: int) -> np.ndarray:
    """Positions in `range(total)` at even steps, the first and the last among them."""
    return np.linspace(0, total - 1, min(total, at_most)).round().astype(int)


def shorten(name: str, longest: int = LONGEST_LABEL) -> str:
    """A user's name, on one line that fits a margin. Names often differ at the end."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    tail = longest // 3
    return name if len(name) <= longest else f"{name[: longest - tail - 1]}…{name[-tail:]}"


def label_width(labels: Iterable[str]) -> float:
    """Of the widest, roughly, in points."""
    return max(sum(6 if letter.isascii() else 9 for letter in label) for label in labels)


def name_columns(axes: Axes, names: Sequence[str], width: float) -> None:
    """Label the positions 0, 1, ... along `width` points, at a slant if the names would touch."""
    labels = [shorten(name) for name in names]
    axes.set_xticks(range(len(labels)), labels)
    if room_for_names(names, width):
        for label in axes.get_xticklabels():
            label.set(rotation=35, horizontalalignment="right", rotation_mode="anchor")


def room_for_names(names: Sequence[str], width: float) -> float:
    """The height that `name_columns` needs for a slant. None, if the names fit side by side."""
    widest = label_width(map(shorten, names))
    return 0.6 * widest if len(names) * widest > width else 0


def round_axis(axes: Axes, last_round: float, ticks: int = 6) -> None:
    axes.set_xlim(0, max(last_round, 1) * 1.02)
    axes.xaxis.set_major_locator(MaxNLocator(ticks, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")


def value_axis(axes: Axes, ticks: int = 5, *, percent: bool = False) -> None:
    axes.yaxis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda y, _: f"{100 * y:g}%" if percent else f"{y:g}")


def share_axis(axes: Axes) -> None:
    """Percentages, on no more of the axis than a share can reach."""
    value_axis(axes, ticks=7, percent=True)
    bottom, top = axes.get_ylim()
    axes.set_ylim(max(bottom, -0.01), min(top, 1.01))


def count_axis(axes: Axes, ticks: int = 4) -> None:
    axes.yaxis.set_major_locator(MaxNLocator(ticks, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter("{x:,.0f}")


def log_axis(axes: Axes, smallest: float, largest: float) -> None:
    """Powers of ten that span two magnitudes."""
    low, high = int(np.floor(np.log10(smallest))), int(np.ceil(np.log10(largest)))
    step = max(1, -((low - high) // 5))
    ticks = 10.0 ** np.arange(low, high + step, step)
    axes.set_yscale("log")
    axes.minorticks_off()
    axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_ylim(ticks[0], ticks[-1])


def fitting_axis(axes: Axes, values: np.ndarray, percent: bool) -> bool:
    """Whichever of the above suits `values`. Returns whether it is logarithmic."""
    smallest, largest = np.nanmin(values), np.nanmax(values)
    if is_logarithmic := not percent and 0 < smallest < largest / LOG_RATIO:
        log_axis(axes, smallest, largest)
    else:
        (share_axis if percent else value_axis)(axes)
    return bool(is_logarithmic)


def legend(axes: Axes, columns: int = 4) -> None:
    """In a row above the axes, where it hides no data."""
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1.02), ncols=columns, borderpad=0)
