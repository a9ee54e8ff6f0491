"""The README's picture: two charts of the report that `make demo` writes."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

import fedsim
from tools.docs import ROOT

_SVG = "http://www.w3.org/2000/svg"
_CHARTS = ("accuracy-against-epsilon", "accuracy-over-rounds")
_MARGIN = 10  # points


def demo() -> str:
    with TemporaryDirectory() as folder:
        out = Path(folder, "demo")
        fedsim.compare(
            ROOT / "experiments/digits.toml",
            epsilons=[1, 3, 8],
            seeds=3,
            run_reports=False,
            out=out,
        )
        return side_by_side([out / "figures" / f"{name}.svg" for name in _CHARTS])


def side_by_side(files: Sequence[Path]) -> str:
    """On one white card, so that the charts' dark ink reads on a dark page too."""
    ElementTree.register_namespace("", _SVG)
    ElementTree.register_namespace("xlink", "http://www.w3.org/1999/xlink")
    picture = ElementTree.Element(f"{{{_SVG}}}svg")
    card = {"width": "100%", "height": "100%", "rx": "6", "fill": "white"}
    ElementTree.SubElement(picture, f"{{{_SVG}}}rect", card)
    charts = [ElementTree.parse(file).getroot() for file in files]
    sizes = [[float(n) for n in chart.attrib["viewBox"].split()[2:]] for chart in charts]
    right, bottom = float(_MARGIN), _MARGIN + max(height for _, height in sizes)
    for chart, (width, height) in zip(charts, sizes, strict=True):
        place = {"x": right, "y": bottom - height, "width": width, "height": height}
        chart.attrib |= {name: f"{value:g}" for name, value in place.items()}
        picture.append(chart)
        right += width
    picture.set("viewBox", f"0 0 {right + _MARGIN:g} {bottom + _MARGIN:g}")
    return ElementTree.tostring(picture, encoding="unicode") + "\n"
