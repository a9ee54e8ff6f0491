"""How a Learner reads batches, criteria and metrics."""

import math
from collections import UserDict, namedtuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence

from fedsim import Learner
from fedsim.learning.batches import read_batch

Pair = namedtuple("Pair", ["scores", "extra"])
X, Y = torch.tensor([[1.0], [2.0]]), torch.zeros(2, 1)


def error(prediction, y):
    return (prediction - y).abs()


def scorer(criterion=error, metric=None, model=None, **options):
    """By default the prediction is the input, so losses can be read off the batch."""
    model = nn.Identity() if model is None else model
    return Learner(model, criterion, metric, "cpu", None, **options)


def loader_of_errors(*batches, dtype=torch.float32):
    return [(torch.tensor(x, dtype=dtype), torch.zeros(len(x), dtype=dtype)) for x in batches]


METRICS = {
    "each": error,
    "column": lambda p, y: error(p, y)[:, None],
    "array": lambda p, y: error(p, y).numpy(),
    "sum": lambda p, y: error(p, y).sum(),
    "count": lambda p, y: int(error(p, y).sum()),
    "mean": lambda p, y: error(p, y).mean(),
    "mean as float": lambda p, y: error(p, y).mean().item(),
    "mean in a vector": lambda p, y: error(p, y).mean(dim=0, keepdim=True),
}


@pytest.mark.parametrize("form", METRICS)
def test_every_form_of_metric_is_a_mean_per_example(form):
    # The first two batches cannot tell a sum from a mean.
    loader = loader_of_errors([0, 0, 0], [5], [1, 2, 3, 4], [7, 0])
    assert scorer(metric=METRICS[form]).evaluate_loader(loader) == pytest.approx((2.2, 2.2))


def test_a_metric_that_is_neither_sum_nor_mean_is_refused():
    learner = scorer(metric=lambda p, y: error(p, y).square().mean().sqrt())
    with pytest.raises(ValueError, match="a value for each example"):
        learner.evaluate_loader(loader_of_errors([1, 5]))


def test_a_replaced_metric_is_read_afresh():
    learner, loader = scorer(), loader_of_errors([1, 5])
    assert math.isnan(learner.evaluate_loader(loader)[1])
    for form in ("mean", "sum"):
        learner.metric = METRICS[form]
        assert learner.evaluate_loader(loader) == (3, 3)


def test_a_summed_metric_of_a_model_with_several_outputs():
    learner = scorer(lambda p, y: error(p.scores, y), lambda p, y: error(p.scores, y).sum())
    assert learner.evaluate_loader([(Pair(X, torch.tensor(9.0)), Y)]) == (1.5, 1.5)


def test_half_precision_is_added_up_in_full():
    loader = loader_of_errors([1] * 257 + [0] * 43, dtype=torch.bfloat16) * 3
    assert scorer(metric=error).evaluate_loader(loader) == pytest.approx((257 / 300, 257 / 300))


def test_a_mean_rounded_to_half_precision_is_still_a_mean():
    loader = loader_of_errors([1, 0, 0], dtype=torch.bfloat16)
    _, metric = scorer(metric=METRICS["mean"]).evaluate_loader(loader)
    assert metric == pytest.approx(1 / 3, rel=0.01)


@pytest.mark.parametrize("criterion", [nn.MSELoss(), nn.MSELoss(reduction="sum"), F.mse_loss])
def test_a_reduced_criterion_is_refused(criterion):
    with pytest.raises(ValueError, match="reduction='none'"):
        scorer(criterion).evaluate_loader([(X, Y)])


def test_several_losses_to_an_example_are_averaged():
    batch = torch.tensor([[1.0, 3.0], [4.0, 8.0]], requires_grad=True), torch.zeros(2, 2), [1, 0]
    loss = scorer().compute_gradients_and_loss(batch, torch.tensor([1.0, 10.0]))
    assert loss == (10 * 2 + 1 * 6) / 2


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (scorer(), "criterion broadcast"),
        (scorer(lambda p, y: p, error), "metric broadcast"),
        (scorer(lambda p, y: p.T), "first dimension must be the batch"),
    ],
)
def test_values_that_are_not_per_example_are_refused(learner, message):
    with pytest.raises(ValueError, match=message):
        learner.evaluate_loader([(X, Y.flatten())])


@pytest.mark.parametrize(
    ("batch", "weights", "message"),
    [
        (X, None, "A batch must be"),
        ((X, Y), torch.ones(2), "need batches of"),
        ((X, Y, [0, 1]), torch.ones(2, 1), "must be a vector"),
        ((X, Y, [[0], [1]]), torch.ones(2), "vector of 2 indices"),
        ((X, Y, [0]), torch.ones(2), "vector of 2 indices"),
    ],
)
def test_a_malformed_batch_is_refused(batch, weights, message):
    with pytest.raises(ValueError, match=message):
        scorer().compute_gradients_and_loss(batch, weights)


@pytest.mark.parametrize("index", [-1, 2])
def test_an_index_outside_the_weights_is_refused(index):
    with pytest.raises(IndexError):
        scorer().compute_gradients_and_loss((X, Y, [0, index]), torch.ones(2))


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_binary_labels_become_a_float_column(shape):
    criterion = nn.BCEWithLogitsLoss(reduction="none")
    learner = scorer(criterion, lambda p, y: (p > 0) == y, is_binary_classification=True)
    batch = torch.full(shape, math.log(3)), torch.tensor([1, 0])
    loss = -(math.log(3 / 4) + math.log(1 / 4)) / 2
    assert learner.evaluate_loader([batch]) == pytest.approx((loss, 0.5))


def test_binary_classification_refuses_two_scores():
    with pytest.raises(ValueError, match="one score"):
        scorer(is_binary_classification=True).evaluate_loader([(torch.ones(2, 2), Y)])


def test_token_ids_and_float64_are_not_cast():
    value = 1 + 2**-40
    table = nn.Embedding.from_pretrained(torch.tensor([[0.0], [value]], dtype=torch.float64))
    assert scorer(model=table).evaluate_loader([(torch.tensor([1, 1]), Y)])[0] == value
    assert scorer().evaluate_loader(loader_of_errors([value], dtype=torch.float64))[0] == value


def test_nested_inputs_reach_the_device_in_their_own_classes():
    inputs = UserDict(pair=Pair(X, "text"), rest=[Y, pack_sequence([X])])
    x = read_batch((inputs, Y), None, torch.device("meta")).x
    assert isinstance(x, UserDict)
    assert x["pair"].extra == "text"
    assert all(t.is_meta for t in (x["pair"].scores, x["rest"][0], x["rest"][1].data))
    assert inputs["pair"].scores is X
