"""Comparing on other tasks than classes, and with a caller's own objects."""

import json
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import fedsim
from fedsim.cli import main
from fedsim.clients.methods import FineTune
from fedsim.comparison import report, summary
from fedsim.comparison.results import load_results
from fedsim.errors import InputError
from fedsim.results.report import write_report
from tests.support import datasets, small_mlp

DRAW_BODY = report.body


def test_for_numbers_lower_is_better(quick):
    inputs = torch.randn(3, 30, 6)
    clients = {f"<b>{n}": TensorDataset(x, x[:, 0] * (1 + n)) for n, x in enumerate(inputs)}
    settings = {"model": "linear", "privacy": {"level": "sample", "noise_multiplier": 5.0}}
    comparison = quick(settings, clients=clients, model=None, baselines=["pooled"])

    table, runs = comparison.table.set_index("arm"), comparison.runs
    rmse = {arm: np.mean([r.summary["test_rmse"] for r in runs[arm].values()]) for arm in runs}
    worst = np.mean([run.clients["test_rmse"].max() for run in runs["plain"].values()])
    assert table["test_rmse"].to_dict() == pytest.approx(rmse)
    assert table.loc["noise-5", "rmse_added"] == pytest.approx(rmse["noise-5"] - rmse["plain"])
    assert table.loc["plain", "worst_tenth"] == pytest.approx(worst)
    assert table["test_accuracy"].isna().all()
    comparison = load_results(comparison.path)
    assert summary.results_table(comparison).columns[2:] == ["RMSE", "RMSE added", "Worst tenth"]

    results, by_client, *_ = DRAW_BODY(comparison)
    last = np.mean([run.clients["test_rmse"][2] for run in runs["pooled"].values()])
    assert by_client.lead.rows[2][::4] == ("<b>2", f"{last:.4g}")
    drawn = [chart for chart in results.charts if chart.svg]
    assert [chart.title for chart in drawn][:2] == ["RMSE against epsilon", "RMSE over rounds"]
    assert not any("%<" in chart.svg or "accuracy" in chart.svg for chart in drawn)
    page = write_report(runs["plain"][0]).read_text()
    assert "Test RMSE" in page and "RMSE over clients" in page and "<td>&lt;b&gt;2</td>" in page
    assert "accuracy" not in page.lower() and "classes" not in page


def _task(name):
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(60, 1, 4, 4, generator=generator)
    ids = torch.randint(5, (60, 6), generator=generator)
    x, y, model = {
        "perplexity": (ids, (ids + 1) % 5, lambda: nn.Embedding(5, 5)),
        "iou": (images, (3 * images[:, 0]).long(), lambda: nn.Conv2d(1, 3, 1)),
        "micro_f1": (images[:, 0, 0], (images[:, 0, 0] > 0.5).float(), lambda: nn.Linear(4, 4)),
        "psnr": (images, 1 - images, lambda: nn.Conv2d(1, 1, 1)),
    }[name]
    return {"clients": [TensorDataset(x[n::2], y[n::2]) for n in (0, 1)], "model": model}


@pytest.mark.parametrize(
    ("name", "cost", "target"),
    [  # A target stays an accuracy, or for images an RMSE.
        ("perplexity", "perplexity_added", 0.001),
        ("iou", "iou_lost", 0.001),
        ("micro_f1", "micro_f1_lost", 0.001),
        ("psnr", "psnr_lost", 1000),
    ],
)
def test_each_task_is_ranked_by_its_own_metric(quick, name, cost, target):
    tune = {"client.optimizer.lr": [0.2, 0.4]}
    comparison = quick(vary={"rounds": [1, 3]}, seeds=1, tune=tune, target=target, **_task(name))

    table, best = comparison.table.set_index("arm"), min if name == "perplexity" else max
    (short,), (long,) = (runs.values() for runs in comparison.runs.values())
    gain = long.summary[f"test_{name}"] - short.summary[f"test_{name}"]
    assert table.loc["rounds=3", cost] == pytest.approx(gain if best is min else -gain)
    assert table["rmse_added" if name == "psnr" else "accuracy_lost"].notna().any()
    worst = (max if best is min else min)(long.clients[f"test_{name}"])
    assert table.loc["rounds=3", f"worst_tenth_{name}"] == pytest.approx(worst)
    plain = (
        long.clients["test_rmse"].max() if name == "psnr" else long.clients["test_accuracy"].min()
    )
    assert table.loc["rounds=3", "worst_tenth"] == pytest.approx(plain)
    assert table.loc["rounds=3", "seeds_at_target"] == 1
    trials = comparison.tuning.query("arm == 'rounds=3'")
    scores = [
        fedsim.load_run(comparison.path / folder).summary[f"validation_{name}"]
        for folder in trials["folder"]
    ]
    assert trials.query("chosen")[f"validation_{name}"].item() == best(scores)


def test_a_comparison_of_format_2_is_still_ranked_by_accuracy(quick):
    path = quick(baselines=["pooled"], seeds=1, **_task("perplexity")).path
    plan = json.loads((path / "comparison.json").read_text())
    del plan["metric"]
    (path / "comparison.json").write_text(json.dumps(plan | {"format": 2, "target": 0.001}))
    assert load_results(path).metric.name == "accuracy"
    assert load_results(path).table["seeds_at_target"].tolist() == [1, 1]

    again = quick(baselines=["pooled"], target=0.5, out=path, resume=True, **_task("perplexity"))
    assert load_results(again.path).metric.name == "accuracy"


@pytest.mark.parametrize("save_frozen", [None, False, True])
def test_a_large_frozen_base_is_pointed_out_once(quick, monkeypatch, caplog, save_frozen):
    def model():
        model = small_mlp()
        model[0].requires_grad_(False)
        return model

    monkeypatch.setattr("fedsim.vmap.inspection._LARGEST_COPIED", 0)
    quick({"rounds": 1, "save_frozen": save_frozen}, model=model, baselines=["pooled"], seeds=1)
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert sum("save_frozen = false" in each for each in warnings) == (save_frozen is None)


def test_the_terminal_shows_a_regressions_metrics(tmp_path, capsys, no_reports):
    rows = "".join(f"{x},{1000 * x + x % 7}\n" for x in range(100))
    (tmp_path / "prices.csv").write_text(f"size,price\n{rows}")
    file = tmp_path / "exp.toml"
    file.write_text('model = "linear"\n[data]\nsource = "prices.csv"\nlabel = "price"\nclients = 2')
    with pytest.raises(SystemExit, match="0"):
        main(["run", str(file), "--out", str(tmp_path / "run")])
    summary, said = fedsim.load_run(tmp_path / "run").summary, capsys.readouterr()
    assert f"Test RMSE {summary['test_rmse']:.4g}, loss " in said.out and "R² " in said.out
    assert "round 10/10: RMSE " in said.err
    assert summary["test_rmse"] > 100 * summary["test_loss"] ** 0.5  # in prices, not deviations


class Counting:
    def __init__(self):
        self.rounds = 0

    def on_round_end(self, context):
        self.rounds += 1
        assert self.rounds == context.round


def test_each_arm_equals_the_run_that_simulate_gives_for_the_same_objects(quick, tmp_path):
    def objects():
        return {
            "model": small_mlp,
            "clients": datasets([20, 20]),
            "loss": lambda scores, y: 2 * F.cross_entropy(scores, y, reduction="none"),
            "metric": lambda scores, y: scores[:, 0],
            "method": FineTune(),
            "callbacks": [Counting()],
            "client_callbacks": [fedsim.callbacks.GradientClipping(0.5)],
            "sample_weights": [torch.linspace(0, 2, 20)] * 2,
        }

    given = objects()
    comparison = quick(vary={"rounds": [2, 3]}, **given)
    assert set(comparison.table["status"]) == {"finished"}
    assert given["callbacks"][0].rounds == 0

    last = comparison.runs["rounds=3"][1]
    experiment = fedsim.Experiment(seed=1, rounds=3, device="cpu", engine="loop")
    experiment = experiment.updated({"client.batch_size": 8})
    alone = fedsim.simulate(experiment, out=tmp_path / "alone", verbose=False, **objects())
    torch.testing.assert_close(last.state_dict(), alone.state_dict(), rtol=0, atol=0)
    assert last.summary["test_metric"] == alone.summary["test_metric"]
    assert comparison.table["test_metric"].notna().all()


def test_a_callback_that_cannot_be_copied_is_refused(quick):
    callback = Counting()
    callback.lock = threading.Lock()
    with pytest.raises(InputError, match="its own copy of the callbacks"):
        quick(baselines=["pooled"], callbacks=[callback])
