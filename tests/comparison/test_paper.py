"""What goes into a paper or a notebook: the table in LaTeX, targets, figures and data frames."""

import shutil
import subprocess

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fedsim
from fedsim.comparison.latex import tabular
from fedsim.comparison.report import body
from fedsim.comparison.results import load_results
from fedsim.errors import InputError
from fedsim.results.report.page import Table
from tests.comparison.synthetic import write_comparison
from tests.results.test_report_charts import drawn

DOCUMENT = r"""\documentclass{article}\usepackage{booktabs,graphicx}\pagestyle{empty}
\begin{document}\input{table}\par\includegraphics{accuracy-over-rounds}\end{document}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Round r of seed s scores (r - s) / 5 without privacy, and half of that with."""
    results = write_comparison(tmp_path_factory.mktemp("<b>paper"), target=0.4)
    for arm, runs in results.runs.items():
        for seed, run in runs.items():
            rounds, share = run.rounds["round"], {"plain": 1, "clipping": 0.5}.get(arm, 0)
            run.rounds.assign(
                test_accuracy=share * (rounds - seed) / 5,
                bytes_up=1000 if arm == "plain" else 500,
                bytes_down=2000,
                simulated_seconds=3 * rounds,
            ).to_csv(run.path / "rounds.csv", index=False)
    return results.path


@pytest.fixture(scope="module")
def charts(folder):
    return {chart.title: chart for part in body(load_results(folder)) for chart in part.charts}


def test_rounds_and_bytes_to_a_target_count_only_if_every_seed_gets_there(folder):
    comparison = fedsim.load_comparison(folder)
    table = comparison.table
    assert list(table["seeds_at_target"]) == [3, 1, 0, 0]
    assert_allclose(table["rounds_to_target"], [3, np.nan, np.nan, np.nan])
    assert_allclose(table["bytes_to_target_high"][0], 3000 * (3 + 4.3027 / 3**0.5), rtol=1e-4)
    head, plain, clipping, private, *_ = str(comparison).splitlines()
    assert head.endswith("kB to 40%") and plain.endswith("9.0 ± 7.5")
    assert clipping.endswith("1 of 3 seeds") and private.endswith("not reached")


def test_bytes_are_plotted_where_arms_differ_in_them_and_time_is_not_where_they_do_not(charts):
    axes = drawn(charts["Accuracy against bytes"])
    assert_allclose(axes.lines[0].get_xydata(), [(3, 0), (6, 0.2), (9, 0.4), (12, 0.6)], atol=1e-9)
    assert axes.get_xlabel().startswith("kB") and "Accuracy against simulated time" not in charts


def test_simulated_time_is_plotted_where_it_differs(quick):
    settings = {"faults.slowness": 1.0, "server.evaluate_every": 1}
    comparison = quick(settings, vary={"client.epochs": [1, 2]}, seeds=1)
    charts = {c.title: c for part in body(load_results(comparison.path)) for c in part.charts}
    rounds = comparison.runs["client.epochs=2"][0].rounds
    line = drawn(charts["Accuracy against simulated time"]).lines[1]
    assert_allclose(line.get_xydata(), rounds[["simulated_seconds", "test_accuracy"]])
    assert line.get_label() == "epochs=2" and "Accuracy against bytes" not in charts


def test_figures_fit_a_column_and_do_not_rely_on_colour(charts):
    assert {chart.frame.width for chart in charts.values()} == {240}
    lines = drawn(charts["Accuracy over rounds"]).lines
    assert len({line.get_marker() for line in lines}) == len(lines) == 4


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX, with booktabs")
def test_the_table_and_a_figure_compile_and_text_stays_text(tmp_path, charts):
    names = [r"\input{x} 50% & #1", "[a]_b^c~ $x$", '*a--b "q" <|> !`', "μ=1\n\\end{tabular}é"]
    table = Table("", ["Arm", "Accuracy, %"], [(name, "-1.0 ± 2.0") for name in names])
    (tmp_path / "table.tex").write_text(tabular(table, ["One\n\\undefined"]), encoding="utf-8")
    (tmp_path / "paper.tex").write_text(DOCUMENT)
    charts["Accuracy over rounds"].save(tmp_path)
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, check=True, input=b"")
    text = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], cwd=tmp_path)
    for shown in r"\input{x} 50% & #1", "[a]", "$x$", '*a--b "q" <|>', r"=1 \end{tabular}":
        assert shown.replace(" ", "") in text.decode().replace(" ", "")
    assert text.decode().count("\N{MINUS SIGN}1.0 ± 2.0") == 4


def test_frames_are_tidy_and_agree_with_the_table(folder):
    comparison = fedsim.load_comparison(folder)
    scores, rounds = comparison.scores, comparison.rounds
    assert len(scores) == 4 * 3 and not rounds.duplicated(["arm", "seed", "round"]).any()
    means = scores.groupby("arm", sort=False)["test_accuracy"].mean()
    assert_allclose(means, comparison.table["test_accuracy"])
    one = rounds.query("arm == 'clipping' and seed == 1").reset_index(drop=True)
    own = comparison.runs["clipping"][1].rounds
    pd.testing.assert_frame_equal(one[own.columns], own, check_dtype=False)
    assert list(one["bytes"]) == [2500, 5000, 7500, 10000] and comparison.tuning.empty


def test_a_notebook_gets_plots_and_tables(folder):
    comparison = fedsim.load_comparison(folder)
    run, (_, (left, right)) = comparison.runs["epsilon-8"][0], plt.subplots(1, 2)
    assert comparison.plot(ax=left) is left and run.plot("epsilon", ax=right) is right
    assert_allclose(left.lines[1].get_ydata(), [0, 0.1, 0.2, 0.3], atol=1e-9)
    assert_allclose(right.lines[0].get_xydata(), [(2, 3.95), (4, 7.9)])
    assert [line.get_label() for line in comparison.plot("epsilon", "bytes").lines][
        -1
    ] == "epsilon-8"
    plt.close("all")
    for thing, score in (comparison, "91.0 ± 6.6"), (run, "85.0%"):
        assert (
            f"<td>{score}</td>" in thing._repr_html_() and "&lt;b&gt;paper" in thing._repr_html_()
        )
        with pytest.raises(InputError, match="Did you mean 'test_loss'"):
            thing.plot("test_los")
    with pytest.raises(InputError, match="not a comparison's folder"):
        fedsim.load_comparison(run.path)
