"""The whole page, as a file and in a browser."""

import matplotlib
import numpy as np
import pytest

from fedsim.results.report import write_report
from fedsim.results.report.layers import layers_section
from fedsim.results.run import load_run
from tests.results.synthetic import classes_table, rounds_table, statistics_table, write_run

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def report(folder, summary=None, **tables):
    return write_report(load_run(write_run(folder, summary, **tables)))


def test_a_run_killed_before_its_first_round(tmp_path):
    summary = {"status": "running", "train_loss": None, "test_loss": None, "test_accuracy": None}
    tables = {"rounds": rounds_table(0), "statistics": statistics_table(0), "clients": None}
    page = report(tmp_path, summary, **tables).read_text()
    assert "had been killed" in page and "No round has been completed" in page
    assert page.count("<svg") == 1


def test_a_killed_run_is_headed_by_its_last_evaluation(tmp_path):
    summary = {"status": "running", "rounds": 0, "test_loss": None, "test_accuracy": None}
    rounds = rounds_table(3).assign(test_accuracy=[0.2, 0.456, np.nan])
    page = report(tmp_path, summary, rounds=rounds, statistics=None).read_text()
    assert "<dd>45.6%</dd><dd>as of round 2</dd>" in page
    assert "<dt>Rounds</dt><dd>3</dd>" in page


def test_one_round_of_one_client_without_test_data(tmp_path):
    page = report(
        tmp_path,
        {"test_loss": None, "test_accuracy": None, "test_examples": 0},
        rounds=rounds_table(1).assign(test_loss=np.nan, test_accuracy=np.nan),
        statistics=statistics_table(1, ["fc"]),
        classes=classes_table(1),
    ).read_text()
    assert "<dt>Training loss</dt><dd>0.4312</dd>" in page
    assert "was not measured" in page and 'aria-label="fc: weights"' in page


def test_a_long_run_of_a_deep_model_is_thinned_openly(tmp_path):
    statistics = statistics_table(250, [f"block.{index}" for index in range(20)])
    path = report(tmp_path, rounds=rounds_table(5000), statistics=statistics)
    page = path.read_text()
    assert "8 of 20 layers" in page and "200 of 250 rounds" in page
    assert 'aria-label="block.19: weights"' in page and "<td>block.1</td>" in page
    assert path.stat().st_size < 2_500_000


def test_the_users_matplotlib_settings_neither_matter_nor_change(tmp_path):
    plain = report(tmp_path, statistics=None, summary={"status": "failed"}).read_text()
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        before = matplotlib.rcParams.copy()
        assert write_report(load_run(tmp_path)).read_text() == plain
        assert dict.items(matplotlib.rcParams) == dict.items(before)


def test_a_browser_draws_the_data_and_shows_names_as_text(tmp_path, open_page):
    names = ["<script>f()", "$1_$ & $2", "猫"]
    layer, folder = '"><script>f()</script>', "<i>run"
    path = report(
        tmp_path / folder,
        rounds=rounds_table(3, 1).assign(test_accuracy=[0.2, 0.8, 0.35]),
        statistics=statistics_table(3, [layer]),
        classes=classes_table(3, names).assign(client=["<b>site</b>", "NA", "$x$"]),
    )
    page = open_page(path)

    assert page.locator("script, i, b").count() == 0
    assert page.inner_text("h1") == folder and page.inner_text(".grid h3") == layer
    assert "78.7%" in page.inner_text("header")
    labels = page.get_by_label("Classes by client").locator("text").all_text_contents()
    assert {*names, "<b>site</b>", "NA", "$x$"} <= set(labels)

    boxes = [chart.bounding_box() for chart in page.locator(".chart svg").all()]
    assert len(boxes) == 8 and all(box["height"] > 100 for box in boxes)
    markers = page.get_by_label("Accuracy", exact=True).locator("g[clip-path] use").all()
    first, second, third = (marker.bounding_box()["y"] for marker in markers)
    assert second < first and (third - first) / (second - first) == pytest.approx(0.25, abs=0.01)
    ids = page.eval_on_selector_all("[id]", "elements => elements.map(element => element.id)")
    assert len(ids) == len(set(ids))


def test_a_browser_draws_a_diverged_run(tmp_path, open_page):
    growth = np.array([1, 1e5, 1e38, 1.7e308, np.inf, np.nan])
    statistics = statistics_table(6, ["fc"], biases=False)
    statistics.iloc[:, 1:] = statistics.iloc[:, 1:].mul(growth, axis=0)
    summary = {"status": "diverged", "message": "Not finite in round <7>.", "test_loss": np.inf}
    rounds = rounds_table(6).assign(train_loss=growth)
    page = open_page(report(tmp_path, summary, rounds=rounds, statistics=statistics))
    assert page.inner_text(".status") == "diverged Not finite in round <7>."
    for chart in ("Loss", "fc: weights"):
        assert "logarithmic scale" in page.get_by_label(chart, exact=True).text_content()


def test_among_many_frozen_layers_the_charts_show_those_that_train():
    statistics = statistics_table(2, [f"fc{number}" for number in range(30)])
    statistics[list(statistics.filter(regex=r"/fc(?!13/)\d+/./grad/"))] = np.nan
    section = layers_section(statistics)
    assert [name for name, _ in section.grid.rows] == ["All layers", "fc13"]
