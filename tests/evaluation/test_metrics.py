import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sk
from torch import nn

from fedsim.data.examples import Resident
from fedsim.data.federation import ClientData, Target
from fedsim.evaluation import scores as evaluation
from fedsim.evaluation.metrics import combine
from fedsim.evaluation.objective import Objective, criterion_for

SIZES = [300, 0, 1, 40, 259]


def scored(prediction, y, target, sizes=SIZES, **objective):
    """The inputs are the predictions."""
    data = ClientData(Resident(prediction, y), np.arange(len(y)), np.cumsum([0, *sizes]))
    objective = Objective(target, criterion_for(target, None), **objective)
    places = np.random.default_rng(0).permutation(len(y))
    parts = [(nn.Identity(), part) for part in np.array_split(places, 3)]
    return evaluation.score(data, objective, parts)


def classes(count):
    return Target.of_classes(tuple(map(str, range(count))))


def noisy_scores(count, rows=600):
    y = torch.randint(count, (rows,))
    scores = torch.randn(rows, count) + F.one_hot(y, count)
    scores[100:350] = scores[100]  # ties, within a client and across clients
    return scores, y


def by_sklearn(scores, y):
    count, chances, predicted = scores.shape[1], scores.double().softmax(1), scores.argmax(1)
    present = [1] if count == 2 else y.unique()
    expected = {
        "loss": sk.log_loss(y, chances, labels=range(count)),
        "accuracy": sk.accuracy_score(y, predicted),
        "auc": np.mean([sk.roc_auc_score(y == k, chances[:, k]) for k in present]),
        "f1": sk.f1_score(y, predicted, average="binary" if count == 2 else "macro"),
    }
    if count > 5:
        expected["top5_accuracy"] = sk.top_k_accuracy_score(y, chances, k=5, labels=range(count))
    return expected


@pytest.mark.parametrize("count", [2, 3, 5, 6, 30])
def test_classes_overall_and_by_client_equal_scikit_learn(count, monkeypatch):
    monkeypatch.setattr(evaluation, "_BLOCK_CELLS", 10)
    scores, y = noisy_scores(count)
    found = scored(scores, y, classes(count))
    assert found.overall() == pytest.approx(by_sklearn(scores, y), rel=1e-5)
    each = found.by_client()
    for client in (0, 3, 4):
        rows = found.data.rows_of(client)
        expected = by_sklearn(scores[rows], y[rows])
        assert {name: each[name][client] for name in each} == pytest.approx(expected, rel=1e-5)
    assert all(np.isnan(values[1]) for values in each.values())
    assert np.isnan(each["auc"][2])


def test_auc_tells_confident_scores_apart_and_is_nan_for_nan():
    scores = torch.tensor([[0, 40], [0, 50], [0, -0.0], [0, 0.0]])
    y = torch.tensor([0, 1, 0, 1])
    assert scored(scores, y, classes(2), [4]).overall()["auc"] == 2.5 / 4
    scores[0, 0] = torch.nan
    assert scored(scores, y, classes(2), [2, 2]).by_client()["auc"] == pytest.approx(
        [np.nan, 0.5], nan_ok=True
    )


def test_a_spare_score_is_a_wrong_answer_and_no_class():
    scores, y = noisy_scores(4)
    y = y % 3
    expected = sk.f1_score(y, scores.argmax(1), labels=range(3), average="macro")
    assert scored(scores, y, classes(3)).overall()["f1"] == pytest.approx(expected)


def test_without_auc_no_scores_are_kept():
    found = scored(*noisy_scores(30), classes(30), has_auc=False)
    assert np.isnan(found.overall()["auc"])
    assert all(values.ndim == 1 for values in found.values.values())


@pytest.mark.parametrize("shapes", [((), ()), ((1,), ()), ((), (1,)), ((3,), (3,))])
def test_numbers_equal_scikit_learn_in_the_original_units(shapes):
    y = torch.randn(600, *shapes[1])
    prediction = (y + torch.randn_like(y) / 2).reshape(600, *shapes[0])
    target = Target("number", y[0].numel(), shift=4000.0, scale=800.0)
    found = scored(prediction, y, target, metric=lambda p, y: (p - y).abs())

    def expected(rows):
        stored = y[rows].double(), prediction[rows].double()
        original = [800 * values + 4000 for values in stored]
        return {
            "loss": sk.mean_squared_error(*stored),
            "accuracy": np.nan,
            "rmse": sk.root_mean_squared_error(*original),
            "r2": sk.r2_score(*original),
            "metric": sk.mean_absolute_error(*original),
        }

    assert found.overall() == pytest.approx(expected(slice(None)), rel=1e-5, nan_ok=True)
    each = found.by_client()
    last = {name: values[4] for name, values in each.items()}
    assert last == pytest.approx(expected(slice(341, None)), rel=1e-5, nan_ok=True)
    assert np.isnan(each["r2"][2]) and each["rmse"][2] > 0


def test_tokens_count_equally_and_ignored_ones_not_at_all():
    scores, y = torch.randn(600, 9, 11), torch.randint(11, (600, 9))
    y[torch.rand(600, 9) < torch.rand(600, 1)] = -100
    y[300] = -100
    found = scored(scores, y, Target("tokens", 11))
    counts = y != -100
    assert found.overall() == pytest.approx(
        {
            "loss": F.cross_entropy(scores.transpose(1, 2), y).item(),
            "accuracy": sk.accuracy_score(y[counts], scores.argmax(2)[counts]),
            "perplexity": F.cross_entropy(scores.transpose(1, 2), y).exp().item(),
        }
    )
    assert np.isnan(found.by_client()["accuracy"][2])
    losses = found.objective.criterion(scores, y)
    assert losses[300] == 0
    assert losses[0].item() == pytest.approx(F.cross_entropy(scores[0], y[0]).item())


@pytest.mark.parametrize("target", [classes(2), classes(7), Target("number", 1, scale=3.0)])
def test_sites_totals_combine_to_the_pooled_metrics(target):
    is_class = target.kind == "class"
    prediction, y = noisy_scores(target.outputs) if is_class else torch.randn(2, 600)
    parts = zip(prediction.split([200, 400]), y.split([200, 400]), strict=True)
    sites = [scored(*part, target, [len(part[1])]) for part in parts]
    combined = combine([site.totals() for site in sites], sites[0].objective)
    pooled = scored(prediction, y, target).overall()
    if target.outputs == 2:
        pairs = [part.sum() * (1 - part).sum() for part in y.split([200, 400])]
        pooled["auc"] = np.average([site.overall()["auc"] for site in sites], weights=pairs)
    elif is_class:
        del combined["auc"], pooled["auc"]
    assert combined == pytest.approx(pooled, nan_ok=True)
