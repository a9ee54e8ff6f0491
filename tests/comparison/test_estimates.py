"""The table's numbers, against scipy and against arithmetic by hand."""

import csv

import pandas as pd
import pytest
from scipy import stats

from fedsim.comparison import summary
from fedsim.comparison.report import write_outputs
from tests.comparison.synthetic import ACCURACY, write_comparison

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def row_of(comparison, arm):
    return comparison.table.set_index("arm").loc[arm]


def shown(comparison, arm):
    table = summary.results_table(comparison)
    return next(dict(zip(table.columns, row, strict=True)) for row in table.rows if row[0] == arm)


def test_intervals_are_students_and_the_loss_is_paired(tmp_path):
    comparison = write_comparison(tmp_path)
    row = row_of(comparison, "epsilon-1")
    alone = stats.ttest_1samp(ACCURACY["epsilon-1"], 0).confidence_interval()
    paired = stats.ttest_rel(ACCURACY["plain"], ACCURACY["epsilon-1"]).confidence_interval()
    assert list(row.filter(like="test_accuracy")) == pytest.approx([0.65, *alone])
    assert list(row.filter(like="accuracy_lost")) == pytest.approx([0.26, *paired])
    assert row["worst_tenth"] == pytest.approx(0.2)  # the two worst of eleven scored clients
    assert row["epsilon"] == 0.99001
    assert list(shown(comparison, "epsilon-1").values())[1:4] == [
        "0.9901",
        "65.0 ± 13.8",
        "26.0 ± 9.0",
    ]
    assert shown(comparison, "clipping")["Epsilon spent"] == "no privacy"


def test_one_seed_gives_no_interval(tmp_path):
    comparison = write_comparison(tmp_path, seeds=1)
    assert comparison.table.filter(regex="_(low|high)$").isna().all(axis=None)
    assert shown(comparison, "epsilon-8")["Points lost"] == "5.0"
    assert "no interval" in summary.reading_notes(comparison)[0]


def test_only_complete_runs_count_and_only_whole_pairs(tmp_path):
    summaries = {
        ("plain", 0): {"status": "diverged"},
        ("epsilon-8", 1): {"status": "budget spent"},
        ("epsilon-8", 2): None,
    }
    comparison = write_comparison(tmp_path, summaries=summaries)
    plain, private = row_of(comparison, "plain"), row_of(comparison, "epsilon-8")
    assert (plain["test_accuracy"], plain["seeds"]) == (pytest.approx(0.915), 2)
    assert plain["status"] == "diverged in 1 of 3 seeds"
    assert private["status"] == "budget spent in 1 of 3 seeds; not started in 1 of 3 seeds"
    assert (private["test_accuracy"], private["accuracy_lost"]) == pytest.approx((0.86, 0.07))
    assert any("can flatter" in note for note in summary.reading_notes(comparison))


@pytest.mark.parametrize("secure", [False, True])
def test_a_comparison_says_what_may_be_claimed_of_it(tmp_path, secure):
    notes = " ".join(summary.privacy_notes(write_comparison(tmp_path, seeds=1, secure=secure)))
    assert ("add up" in notes, "not itself a private release" in notes) == (secure, not secure)


def test_the_csv_holds_the_table_and_no_formula(tmp_path, no_reports):
    comparison = write_comparison(tmp_path, variant={"model.tag": "=1+1", "model.shift": -1})
    write_outputs(comparison)
    saved = pd.read_csv(tmp_path / "comparison.csv")
    numbers = comparison.table.select_dtypes("number")
    pd.testing.assert_frame_equal(saved[numbers.columns], numbers)
    plain = next(csv.DictReader((tmp_path / "comparison.csv").read_text().splitlines()))
    assert (plain["epsilon"], plain["vary/model.tag"]) == ("", "'=1+1")
