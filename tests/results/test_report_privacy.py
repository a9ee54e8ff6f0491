"""What a single run's report says of privacy, and of each class."""

import pytest

from fedsim.results.report import write_report
from fedsim.results.report.classes import MOST_SCORED_CLASSES, class_accuracy_section
from fedsim.results.report.numbers import epsilon
from fedsim.results.report.privacy import privacy_section
from fedsim.results.run import load_run
from tests.results.synthetic import private_summary, rounds_table, statistics_table, write_run
from tests.results.test_report_charts import drawn

COLUMNS = {
    "epsilon": [1.0, 2.0],
    "clipped_share": [0.9, 0.6],
    "signal_to_noise": [0.3, 0.2],
    "clip": [0.1, 0.11],
}


@pytest.mark.parametrize(
    ("value", "shown"), [(2.99901, "3"), (1.00001, "1.001"), (0.1, "0.1"), (123.41, "123.5")]
)
def test_epsilon_is_never_rounded_down(value, shown):
    assert epsilon(value) == shown


def test_each_measure_is_drawn_and_the_clip_only_if_it_adapts(tmp_path):
    run = load_run(
        write_run(tmp_path, private_summary(2.0), rounds=rounds_table(2).assign(**COLUMNS))
    )
    assert len(privacy_section(run).charts) == 3
    run.settings["privacy"] = {"clip": "adaptive"}
    charts = privacy_section(run).charts
    assert [list(drawn(chart).lines[0].get_ydata()) for chart in charts] == list(COLUMNS.values())
    assert ["does not cover" in chart.caption for chart in charts] == [False, True, True, False]


def test_a_run_that_spent_its_budget_states_its_guarantee_and_the_limits(tmp_path):
    summary = private_summary(2.00001) | {"status": "budget spent"}
    run = load_run(write_run(tmp_path, summary, statistics=statistics_table(0)))
    page = write_report(run).read_text()
    assert run.is_complete and "would have passed its epsilon" in page
    assert "ε = 2.001" in page and "One &lt;i&gt;example" in page
    assert "not cover training loss" in page and "not cover the scores of single clients" in page


def test_a_plain_run_says_nothing_of_privacy(tmp_path):
    run = load_run(write_run(tmp_path, statistics=statistics_table(0)))
    assert "epsilon" not in write_report(run).read_text().lower()


def test_classes_without_test_rows_are_left_out_openly():
    section = class_accuracy_section({"cat": 0.9, "dog": None, "owl": 0.0})
    axes = drawn(section.charts[0])
    assert [bar.get_height() for bar in axes.containers[0]] == [0.9, 0.0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["cat", "owl"]
    assert "1 of the classes" in section.notes[0]


def test_of_many_classes_the_hardest_are_shown():
    section = class_accuracy_section({str(index): 1 - index / 100 for index in range(100)})
    labels = [label.get_text() for label in drawn(section.charts[0]).get_xticklabels()]
    assert labels == [str(index) for index in range(100 - MOST_SCORED_CLASSES, 100)]
    assert "hardest of 100" in section.notes[0]
