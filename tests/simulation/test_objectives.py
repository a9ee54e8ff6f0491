import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedsim.errors import InputError
from tests.support import datasets, small_mlp

PRIVATE = {"privacy": {"level": "sample", "noise_multiplier": 1.0}}


def smoothed(scores, y):
    return F.cross_entropy(scores, y, reduction="none", label_smoothing=0.5)


def chance_of_truth(scores, y):
    return scores.softmax(1).gather(1, y[:, None])


def test_an_own_loss_and_metric_train_and_score_from_python_or_a_file(quick):
    *clients, test = datasets([30, 30, 40])
    data = {"clients": clients, "test": test}
    run = quick({"engine": "loop"}, loss=smoothed, metric=chance_of_truth, **data)
    x, y = test.tensors
    scores = run.model(small_mlp)(x)
    assert run.summary["test_loss"] == pytest.approx(smoothed(scores, y).mean().item())
    assert run.summary["test_metric"] == pytest.approx(chance_of_truth(scores, y).mean().item())
    assert run.clients["test_metric"].between(0, 1).all()

    named = {"model.loss": f"{__file__}:smoothed", "model.metric": f"{__file__}:chance_of_truth"}
    same = quick(named | {"engine": "batched"}, out="file", **data)
    torch.testing.assert_close(same.state_dict(), run.state_dict())
    assert same.summary["test_metric"] == pytest.approx(run.summary["test_metric"], rel=1e-5)
    usual = quick(out="usual", **data)
    assert not usual.state_dict()["2.weight"].allclose(run.state_dict()["2.weight"], atol=1e-3)
    assert "test_metric" not in usual.summary


@pytest.mark.parametrize(
    ("settings", "objects", "message"),
    [
        ({}, {"loss": nn.CrossEntropyLoss()}, "model.loss: it is reduced.*reduction='none'"),
        ({}, {"loss": nn.CrossEntropyLoss}, "not a class"),
        ({}, {"loss": "mse"}, "not a str"),
        ({}, {"loss": lambda p, y: p.sum(0)}, r"returned \(3,\)"),
        ({}, {"loss": lambda p, y: p[:, :1] - y}, r"returned \(7, 7\)"),
        ({}, {"loss": lambda p, y: (p.argmax(1) != y).float()}, "no gradient"),
        ({}, {"loss": lambda p, y: p[y, 9]}, r"IndexError.*test_objectives\.py, line"),
        ({}, {"metric": lambda p, y: 0.5}, "model.metric: it is reduced"),
        ({"model.loss": "hinge"}, {}, 'should be "file.py:function"'),
        ({"model.metric": "<python>"}, {}, "Pass it to fedsim.simulate again"),
        (PRIVATE, {"loss": lambda p, y: smoothed(p - p.mean(0), y)}, "rest of its batch"),
    ],
)
def test_an_unusable_loss_or_metric_is_refused(quick, tmp_path, settings, objects, message):
    with pytest.raises(InputError, match=message):
        quick(settings, **objects)
    assert not list(tmp_path.iterdir())


def test_past_its_limit_auc_is_left_empty_with_a_notice(quick, monkeypatch, caplog):
    monkeypatch.setattr("fedsim.preparation.objective._MOST_RANKED", 10)
    with caplog.at_level("INFO"):
        run = quick()
    assert "AUC is not measured" in caplog.text
    assert run.summary["test_auc"] is None and run.summary["test_f1"] > 0
