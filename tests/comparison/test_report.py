"""The comparison's charts, and its page in a browser."""

from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedsim.comparison.report import body, write_outputs
from tests.comparison.synthetic import ACCURACY, write_comparison
from tests.results.test_report_charts import drawn

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


@pytest.fixture(scope="module")
def charts(tmp_path_factory):
    comparison = write_comparison(tmp_path_factory.mktemp("comparison"))
    return {chart.title: chart for part in body(comparison) for chart in part.charts}


def test_arms_stand_at_the_epsilon_that_they_spent(charts):
    axes = drawn(charts["Accuracy against epsilon"])
    ticks = {label.get_text(): label.get_position()[0] for label in axes.get_xticklabels()}
    x, y = axes.containers[0].lines[0].get_xydata().T
    assert_allclose(y, [0.65, 0.85, 0.89, 0.91])
    assert_allclose(7.9 ** ((x[:2] - ticks["1"]) / (ticks["7.9"] - ticks["1"])), [0.99001, 7.9])
    assert list(x[2:]) == [ticks["clipping"], ticks["plain"]]


def test_the_loss_is_drawn_in_points_with_its_interval(charts):
    axes = drawn(charts["Accuracy lost"])
    row = [label.get_text() for label in axes.get_yticklabels()].index("epsilon-1")
    [segment] = axes.containers[row].lines[2][0].get_segments()
    assert_allclose(segment, [(26 - 8.96, row), (26 + 8.96, row)], atol=0.01)


def test_epsilon_takes_the_largest_seed_and_a_diagnostic_the_mean(charts):
    spent = {line.get_label(): line.get_xydata() for line in drawn(charts["Privacy spent"]).lines}
    assert list(spent) == ["epsilon-1", "epsilon-8"]
    assert_allclose(spent["epsilon-8"], [(2, 3.95), (4, 7.9)])
    clipped = drawn(charts["Share clipped"])
    assert_allclose([line.get_ydata() for line in clipped.lines], np.full((3, 4), 0.2))
    assert "diagnostic" in clipped.get_ylabel()


def test_classes_are_means_over_seeds(charts):
    cells = [text.get_text() for text in drawn(charts["Accuracy per class"]).texts]
    assert cells == ["91", "50", "89", "50", "65", "50", "85", "50"]


def test_a_comparison_killed_before_its_first_run(tmp_path):
    nothing = {(treatment, 0): None for treatment in ACCURACY}
    page = write_outputs(write_comparison(tmp_path, seeds=1, summaries=nothing)).read_text()
    assert "0 of 4 runs have ended" in page and "<svg" not in page


def test_a_browser_draws_every_chart_and_shows_names_as_text(tmp_path, open_page):
    tag = '"><script>f()</script>$x$'
    comparison = write_comparison(tmp_path / "<i>study", variant={"model.tag": tag})
    page = open_page(write_outputs(comparison))

    assert page.locator("script, i, b").count() == 0
    assert (
        page.inner_text("h1") == "<i>study" and page.inner_text("td") == f"plain, model.tag={tag}"
    )
    assert "not itself a private release" in page.inner_text(".notes")
    assert "One <i>example</i>." in page.inner_text("main")
    labels = page.get_by_label("Accuracy per class").locator("text").all_text_contents()
    assert {"<b>cat", "plain, tag=", tag} <= set(labels)

    boxes = [chart.bounding_box() for chart in page.locator(".chart svg").all()]
    assert len(boxes) == 8 and all(box["height"] > 100 for box in boxes)
    markers = page.get_by_label("Accuracy against epsilon").locator("g[clip-path] use").all()[-4:]
    low, *others = (marker.bounding_box()["y"] for marker in markers)
    rises = low - np.array(others)
    assert_allclose(rises / rises[-1], np.array([20, 24, 26]) / 26, atol=0.01)
    ids = page.eval_on_selector_all("[id]", "elements => elements.map(element => element.id)")
    assert len(ids) == len(set(ids))

    figures = [ElementTree.parse(file) for file in (comparison.path / "figures").glob("*.svg")]
    assert [figure.getroot().tag for figure in figures] == ["{http://www.w3.org/2000/svg}svg"] * 8
