"""`fedsim evaluate`, against scikit-learn's scores of what `fedsim predict` prints."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.special import expit, logit
from sklearn import metrics
from sklearn.calibration import calibration_curve

from fedsim.evaluation import binary
from tests.cli.commands import status_of
from tests.cli.using.support import TABLE, probabilities, table


@pytest.fixture
def scores(command):
    return lambda line: json.loads(command(f"evaluate {line} --json"))


def assert_as_in_the_run(found, run):
    assert found["rows"] == run.summary["test_examples"]
    assert found["metrics"] == pytest.approx(
        {n: run.summary[f"test_{n}"] for n in found["metrics"]}
    )


def test_a_binary_outcome_on_new_rows(command, scores, train, patients):
    train(TABLE)
    risk, y = probabilities(command("predict run new.csv"))[:, 1], patients["ill"][300:] == "yes"
    found = scores("run new.csv --threshold 0.3")
    called, outcome = risk > 0.3, found["labels"]["yes"]
    assert (called != (risk > 0.5)).sum() > 0
    assert found["metrics"] == pytest.approx(
        {
            "loss": metrics.log_loss(y, risk),
            "accuracy": metrics.accuracy_score(y, called),
            "auc": metrics.roc_auc_score(y, risk),
            "f1": metrics.f1_score(y, called),
        },
        rel=1e-4,
    )
    expected = {
        "auc": metrics.roc_auc_score(y, risk),
        "sensitivity": metrics.recall_score(y, called),
        "specificity": metrics.recall_score(~y, ~called),
        "ppv": metrics.precision_score(y, called),
        "npv": metrics.precision_score(~y, ~called),
    }
    assert {name: outcome[name]["value"] for name in expected} == pytest.approx(expected)
    assert outcome["brier"] == pytest.approx(metrics.brier_score_loss(y, risk), rel=1e-4)
    groups = pd.DataFrame(outcome["calibration"])
    curve = calibration_curve(y, risk, n_bins=10, strategy="quantile")
    np.testing.assert_allclose(groups[["observed", "predicted"]].T, curve, rtol=1e-4)
    printed = command("evaluate run new.csv --threshold 0.3")
    assert f"{expected['sensitivity']:.1%}" in printed and "no epsilon covers" in printed


def test_the_intervals():
    rng = np.random.default_rng(0)
    y = np.arange(60) < 20
    logits = (rng.normal(size=60) + y).round(1)  # with ties
    wins = (np.sign(logits[y, None] - logits[~y]) + 1) / 2
    variance = wins.mean(1).var(ddof=1) / 20 + wins.mean(0).var(ddof=1) / 40
    auc = binary.discrimination(logits, y, 0)["auc"]
    assert [auc["low"], auc["high"]] == pytest.approx(
        wins.mean() + 1.959964 * variance**0.5 * np.array([-1, 1])
    )
    # Wilson's interval for 8 of 10, worked by hand.
    found = binary.discrimination(np.arange(10) - 1.5, np.ones(10, bool), 0)
    expected = {"value": 0.8, "low": 0.4902, "high": 0.9433}
    assert found["sensitivity"] == pytest.approx(expected, abs=1e-4)
    assert found["auc"] is None and found["specificity"] is None


def test_calibration_recovers_a_known_distortion():
    logits = np.repeat([0.0, 2.0], 10)
    y = np.concatenate([np.arange(10) < 2, np.arange(10) < 7])
    found = binary.calibration(logits, y)
    assert found["calibration_slope"] == pytest.approx((logit(0.7) - logit(0.2)) / 2, rel=1e-5)
    assert expit(logits + found["calibration_intercept"]).mean() == pytest.approx(0.45)
    assert binary.calibration(logits, logits > 1)["calibration_slope"] is None


@pytest.mark.parametrize("method", [None, "Ditto", "FedEM"])
def test_the_runs_own_test_set(scores, train, patients, method):
    run = train(TABLE, {"client.method": method})
    assert_as_in_the_run(scores("run"), run)
    own = scores("run --client b")
    assert own["metrics"]["loss"] == pytest.approx(run.clients["test_loss"][1])


@pytest.mark.parametrize("label", ["ill", "age"])
def test_scales_that_were_released_in_private(scores, train, patients, label):
    patients.assign(pulse=np.linspace(50, 90, 500)).to_csv("old.csv", index=False)
    privacy = {"level": "sample", "epsilon": 60.0, "statistics_epsilon": 50.0}
    run = train(TABLE | {"label": label}, {"privacy": privacy})
    assert "noised_counts" in Path("run/schema.json").read_text()
    assert_as_in_the_run(scores("run"), run)


def test_a_changed_source_is_refused(command, train, patients):
    train(TABLE)
    patients[:299].to_csv("old.csv", index=False)
    assert "has changed since the run" in command("evaluate run", 2)
    patients.drop(columns="ill").to_csv("new.csv", index=False)
    assert "lacks the column 'ill'" in command("evaluate run new.csv", 2)
    assert "between 0 and 1" in command("evaluate run --threshold 30", 2)


def test_numbers_in_their_own_units(command, scores, train, patients):
    train(TABLE | {"label": "age"})
    rows = patients[300:].assign(found=table(command("predict run new.csv"))["prediction"].values)
    y, found = rows.dropna()[["age", "found"]].to_numpy().T
    measured = scores("run new.csv")["metrics"]
    assert "Rows with no label, left out: 12" in command.notices
    assert measured["rmse"] == pytest.approx(metrics.root_mean_squared_error(y, found), rel=1e-5)
    assert measured["r2"] == pytest.approx(metrics.r2_score(y, found), abs=1e-5)
    assert "--threshold: it applies to two classes" in command("evaluate run --threshold 0.5", 2)


def test_several_labels_of_a_table(command, scores, train, patients):
    train(TABLE | {"label": ["ill", "ward"]})
    called = probabilities(command("predict run new.csv")) > 0.4
    y = patients[["ill", "ward"]][300:].isin(["yes", "West"]).to_numpy()
    found = scores("run new.csv --threshold 0.4")
    assert found["metrics"]["micro_f1"] == pytest.approx(
        metrics.f1_score(y, called, average="micro")
    )
    recalls = [found["labels"][name]["sensitivity"]["value"] for name in ("ill", "ward")]
    assert recalls == pytest.approx(metrics.recall_score(y, called, average=None))
    chosen = table(command("predict run new.csv --threshold 0.4"))["prediction"].map(json.loads)
    assert [["ill" in row, "ward" in row] for row in chosen] == called.tolist()
    assert "Sensitivity" in command("evaluate run")


def test_arrays_and_a_model_with_batch_norm(command, scores, train):
    x = np.random.default_rng(0).normal(size=(150, 3))
    y = x.argmax(axis=1)
    np.savez("old.npz", x=x[:100], y=y[:100], x_test=x[100:], y_test=y[100:])
    Path("net.py").write_text(
        "from torch import nn\nmake = lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3))\n"
    )
    run = train({"source": "old.npz", "clients": 2}, {"model": f"{Path.cwd()}/net.py:make"})
    assert "--run-code" in command("evaluate run", 2)
    assert_as_in_the_run(scores("run old.npz --run-code"), run)
    np.savez("new.npz", x=x[y < 2], y=y[y < 2])  # with no row of the last class
    best = run.model(run_code=True)(torch.tensor(x[y < 2]).float()).argmax(1)
    found = scores("run new.npz --run-code")
    assert found["metrics"]["accuracy"] == pytest.approx(metrics.accuracy_score(y[y < 2], best))
    assert found["class_accuracy"]["2"] is None
    wrong = {"the label 3": (x, y + 1), "shape (2,)": (x[:, :2], y), "one class": (x, y + 0.5)}
    for message, (inputs, labels) in wrong.items():
        np.savez("new.npz", x=inputs, y=labels)
        assert message in command("evaluate run new.npz --run-code", 2)


def test_images_keep_the_runs_classes_and_form(command, scores, train):
    def save(folder, mode, size, shade):
        Path(folder).mkdir(parents=True)
        for at in range(12):
            Image.new("L", size, shade + at).convert(mode).save(f"{folder}/{at}.png")

    save("old/dark", "RGB", (4, 4), 10)
    save("old/light", "RGB", (4, 4), 200)
    save("new/light", "L", (9, 6), 190)
    train({"source": "old", "clients": 2, "image_size": 4})
    light = probabilities(command("predict run new"))[:, 1]
    assert scores("run new")["metrics"]["loss"] == pytest.approx(-np.log(light).mean(), rel=1e-4)
    Path("new/light").rename("new/bright")
    assert "'bright'" in command("evaluate run new", 2)


def test_the_runs_own_loss_and_data_run_only_when_asked(command, scores, train):
    Path("own.py").write_text(
        "from tests.support import datasets\nrows = lambda: datasets([40, 40])\n"
        "loss = lambda scores, y: (scores[:, 0] - y) ** 2\n"
    )
    data = {"source": f"{Path.cwd()}/own.py:rows"}
    train(data, out="plain")
    assert "--run-code" in command("evaluate plain", 2)
    assert scores("plain own.py:rows")["rows"] == 80
    run = train(data, {"model.loss": f"{Path.cwd()}/own.py:loss"})
    assert "its loss would run the code" in command("evaluate run own.py:rows", 2)
    assert_as_in_the_run(scores("run --run-code"), run)


def test_a_file_that_the_run_trained_on_is_warned_of(command, train, patients):
    Path("sites").mkdir()
    for name, rows in patients[:300].groupby("site"):
        rows.drop(columns="site").to_csv(f"sites/{name}.csv", index=False)
    train({"source": "sites", "label": "ill"})
    for data, is_warned in ("sites", True), ("sites/a.csv", True), ("new.csv", False):
        command(f"evaluate run {data}")
        assert ("flatter" in command.notices) == is_warned


def test_an_empty_name_is_not_the_current_folder(train, patients, capsys):
    train(TABLE)
    assert status_of("evaluate", "run", "") == 2
    assert "DATA is empty" in capsys.readouterr().err
