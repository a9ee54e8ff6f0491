"""Each section draws the numbers it was given, and says what it left out."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fedsim.results.metrics import ACCURACY
from fedsim.results.report.classes import MOST_CLASSES, MOST_CLIENTS, classes_section
from fedsim.results.report.clients import spread_section
from fedsim.results.report.curves import curves_section
from fedsim.results.report.layers import layers_section
from tests.results.synthetic import classes_table, clients_table, rounds_table, statistics_table


def drawn(chart):
    axes = chart.frame.axes()
    chart.draw(axes)
    return axes


def read_off(panel, path):
    """A path's rounds and values, as a reader would find them from the ticks."""
    points = np.array([point.split(",") for point in path[1:].split()], dtype=float).T
    ticks = (np.array(each, dtype=float).T for each in (panel.x_ticks, panel.y_ticks))
    return [np.polyval(np.polyfit(*on, 1), at) for on, at in zip(ticks, points, strict=True)]


def test_curves_join_the_rounds_that_were_measured():
    rounds = rounds_table(20, evaluate_every=5)
    accuracy, loss = map(drawn, curves_section(rounds).charts)
    assert_array_equal(accuracy.lines[0].get_xydata(), rounds[["round", "test_accuracy"]].dropna())
    assert [line.get_label() for line in loss.lines] == ["training", "test"]
    assert_array_equal(loss.lines[0].get_ydata(), rounds["train_loss"])
    assert loss.get_yscale() == "linear"


def test_an_exploding_loss_gets_a_logarithmic_axis():
    section = curves_section(rounds_table(4).assign(train_loss=[2, 0.5, 3e30, np.inf]))
    loss = drawn(section.charts[1])
    assert list(loss.lines[0].get_ydata()) == [2, 0.5, 3e30]
    bottom, top = loss.get_ylim()
    assert loss.get_yscale() == "log" and bottom <= 0.5 and top >= 3e30
    assert "infinite" in section.notes[0]


def test_clients_are_sorted_by_main_class_and_shaded_by_share():
    section = classes_section(
        pd.DataFrame({"client": list("wxyz"), "class/a": [1, 0, 6, 5], "class/b": [3, 0, 2, 0]})
    )
    axes = drawn(section.charts[0])
    assert [label.get_text() for label in axes.get_xticklabels()] == ["z", "y", "w"]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["a", "b"]
    assert_array_equal(axes.images[0].get_array(), [[1, 0.75, 0.25], [0, 0.25, 0.75]])
    assert list(axes.child_axes[1].patches[0].get_data().values) == [5, 8, 4]
    assert section.notes == ["Left out for having no training rows: 1 client."]


def test_long_names_can_still_be_told_apart():
    classes = classes_table(2).assign(client=["General Hospital North", "General Hospital South"])
    labels = drawn(classes_section(classes).charts[0]).get_xticklabels()
    assert {label.get_text() for label in labels} == {"General Hos… North", "General Hos… South"}


def test_many_clients_and_classes_are_capped_openly():
    classes = classes_table(2000, range(100))
    classes["class/99"] += 50
    section = classes_section(classes)
    axes = drawn(section.charts[0])
    assert axes.images[0].get_array().shape == (MOST_CLASSES, MOST_CLIENTS)
    assert axes.get_yticklabels()[-1].get_text() == "99"
    assert "of 2,000 clients" in section.notes[0] and "of 100 classes" in section.notes[1]


def test_the_spread_counts_clients_beside_the_binomial():
    clients = clients_table(9, test_rows=2).assign(test_accuracy=[0] * 4 + [1] * 4 + [np.nan])
    section = spread_section(clients, ACCURACY, is_binomial=True)
    axes = drawn(section.charts[0])
    bars = [(bar.get_center()[0], bar.get_height()) for bar in axes.containers[0]]
    assert_allclose([bar for bar in bars if bar[1]], [(0, 4), (1, 4)], atol=1e-9)
    chance = axes.patches[-1].get_data().values
    assert chance[chance > 0] == pytest.approx([2, 4, 2], rel=0.02)
    assert "1 client" in section.notes[0] and "median client has 2 rows" in section.notes[1]


def test_large_test_sets_need_no_warning():
    assert spread_section(clients_table(test_rows=500), ACCURACY, is_binomial=True).notes == []


def test_bands_pair_the_percentiles_of_their_own_layer():
    statistics = statistics_table(5, ["block.0", "head"])
    grid = layers_section(statistics).grid
    assert [name for name, _ in grid.rows] == ["All layers", "block.0", "head"]
    panel = grid.rows[1][1][grid.columns.index("Weight pseudo-gradient")]
    expected = statistics.filter(like="model/block.0/W/grad/percentile/").to_numpy().T
    rounds, near = statistics["round"].to_numpy(), 1e-3 * np.ptp(expected)
    assert_allclose(read_off(panel, panel.median)[0], rounds, atol=0.01)
    assert_allclose(read_off(panel, panel.median)[1], expected[3], atol=near)
    assert len(panel.bands) == 3
    for index, band in enumerate(panel.bands):
        outline = [*expected[index], *expected[6 - index][::-1]]
        assert_allclose(read_off(panel, band)[1], outline, atol=near)


def test_sparsity_is_a_count_and_missing_biases_get_no_panels():
    statistics = statistics_table(3, biases=False)
    statistics["model/*/W/sparsity/zeros"] = [0, 40, 1200]
    section = layers_section(statistics)
    assert section.grid.columns == ["Weights", "Weight pseudo-gradient"]
    assert list(drawn(section.charts[0]).lines[1].get_ydata()) == [0, 40, 1200]
    row = dict(zip(section.tables[0].columns, section.tables[0].rows[0], strict=True))
    assert (row["Weights"], row["Biases"], row["Zero weights"]) == ("0.04", "n/a", "1,200")
