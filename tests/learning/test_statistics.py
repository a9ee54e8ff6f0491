import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize

from fedsim import Learner, monitor
from fedsim.learning.statistics import round_statistics
from tests.support import GPU

LEVELS = [0.13, 2.28, 15.87, 50, 84.13, 97.72, 99.87]
NAMES = ["min", "max", "mean", "std", *(f"percentile/{index}" for index in range(7))]
FUNCTIONS = {
    "W/data": monitor.weight_statistics,
    "W/grad": monitor.weight_gradient_statistics,
    "b/data": monitor.bias_statistics,
    "b/grad": monitor.bias_gradient_statistics,
}


def by_numpy(prefix, *tensors):
    values = np.concatenate([tensor.detach().double().numpy().ravel() for tensor in tensors])
    numbers = [values.min(), values.max(), values.mean(), values.std()]
    numbers += list(np.percentile(values, LEVELS))
    expected = {f"{prefix}/{name}": number for name, number in zip(NAMES, numbers, strict=True)}
    return pytest.approx(expected, rel=1e-11, abs=1e-13 * np.abs(values).max())


def measure(data, **options):
    result = monitor.as_statistics(data, "m", "p", "a", **options)
    return {key.removeprefix("m/*/p/a/"): value for key, value in result.items()}


def all_nan(result):
    return len(result) == len(NAMES) and all(map(math.isnan, result.values()))


def with_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return model


def nested():
    body = nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 3, bias=False))
    return nn.ModuleDict({"body": body, "body2": nn.Linear(3, 2)})


def awkward():
    """Tied weights, a parameter on the root, and a module with both parameters and children."""
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(6, 4, padding_idx=0),
            "attention": nn.MultiheadAttention(4, 2),
            "drop": nn.Dropout(),
            "head": nn.Linear(4, 6, bias=False),
        }
    )
    model.head.weight = model.embed.weight
    model.token = nn.Parameter(torch.randn(4))
    return model


@settings(max_examples=60)
@given(
    size=st.integers(1, 10) | st.integers(2000, 9000),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16]),
    offset=st.sampled_from([0.0, -1.0, 1000.0]),
    scale=st.sampled_from([0.0, 1e-3, 1.0, 100.0]),
)
def test_any_tensor_matches_numpy_in_float64(size, dtype, offset, scale):
    noise = torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(size))
    data = (offset + scale * noise).to(dtype)
    assert monitor.as_statistics(data, "m", "weight", "data") == by_numpy("m/*/W/data", data)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "distort",
    [
        lambda x: x**9,
        lambda x: x.relu(),
        lambda x: x.round(),
        lambda x: x * 1e-42,
        lambda x: x.sign() * 3e38,
        lambda x: x.index_fill(0, torch.tensor(0), 1e20),
    ],
    ids=["long tails", "half zeros", "few values", "subnormal", "huge", "one outlier"],
)
def test_percentiles_are_exact_in_any_distribution(distort):
    data, levels = distort(torch.randn(10_000)), [0, *LEVELS, 100]
    found = list(measure(data, statistics=[], percentiles=levels).values())
    np.testing.assert_allclose(found, np.percentile(data.double().numpy(), levels), rtol=1e-11)
    assert list(measure(data, percentiles=[])) == NAMES[:4]


@pytest.mark.parametrize("part", FUNCTIONS)
def test_the_whole_model_is_pooled(part):
    model = with_gradients(nested())
    kind, attribute = part.split("/")
    word = {"W": "weight", "b": "bias"}[kind]
    tensors = [getattr(p, attribute) for name, p in model.named_parameters() if word in name]
    expected = by_numpy(f"model/*/{part}", *tensors)
    assert FUNCTIONS[part](model) == expected
    assert FUNCTIONS[part](model, "*") == expected
    assert monitor.parameter_statistics(model, word, attribute) == expected
    assert monitor.parameter_statistics(model, kind, attribute) == expected


def test_a_container_pools_its_children_and_no_namesake():
    model = nested()
    first, last = model.body[0].weight, model.body[2].weight
    assert monitor.weight_statistics(model, "body") == by_numpy("model/body/W/data", first, last)
    assert monitor.weight_statistics(model, "body.2") == by_numpy("model/body.2/W/data", last)


def test_a_learner_lends_its_name():
    learner = Learner(nn.Linear(3, 2), None, None, "cpu", None, model_name="net")
    assert monitor.bias_statistics(learner) == by_numpy("net/*/b/data", learner.model.bias)
    assert monitor.sparsity(learner) == {"net/*/W/sparsity/zeros": 0}


def test_what_is_missing_is_nan():
    model = nested()
    assert all_nan(monitor.bias_statistics(model, "body.2"))
    assert all_nan(monitor.weight_statistics(model, "body.1"))
    assert all_nan(monitor.weight_gradient_statistics(model))
    assert all_nan(measure(None))
    assert all_nan(measure(torch.empty(0, 3)))
    assert math.isnan(monitor.sparsity(model, True, "body.1")["model/body.1/Wb/sparsity/zeros"])


def test_a_missing_gradient_adds_no_zeros_to_a_pool():
    model = nested()
    gradient = with_gradients(model.body2).weight.grad
    assert monitor.weight_gradient_statistics(model) == by_numpy("model/*/W/grad", gradient)


def test_one_nan_shows_in_every_statistic():
    assert all_nan(measure([1.0, -math.nan, 2.0, math.inf]))


@pytest.mark.filterwarnings("error")
def test_an_infinity_stays_infinite():
    result = measure([-math.inf, 1.0, 3.0], percentiles=[0, 25, 50, 75])
    assert math.isnan(result.pop("std"))
    assert list(result.values()) == [-math.inf, 3, -math.inf, -math.inf, -math.inf, 1, 2]
    assert measure([1.0] * 9999 + [math.inf])["percentile/6"] == 1


@pytest.mark.parametrize(
    ("data", "largest"),
    [([0.1], 0.1), (np.arange(3.0)[::-1], 2), (torch.tensor([2**24 + 1]), 2**24 + 1), (True, 1)],
)
def test_values_are_not_rounded_on_the_way_in(data, largest):
    assert measure(data)["max"] == largest


def test_statistics_and_percentiles_can_be_chosen():
    result = monitor.as_statistics(
        torch.arange(5),
        "m",
        "bias",
        "x",
        layer_name="fc",
        statistics=["max"],
        percentiles=[100, 25],
    )
    assert result == {"m/fc/b/x/max": 4, "m/fc/b/x/percentile/0": 4, "m/fc/b/x/percentile/1": 1}


@pytest.mark.parametrize(
    ("name", "is_bias"),
    [
        ("weight_ih_l0", False),
        ("bias_hh_l0_reverse", True),
        ("in_proj_bias", True),
        ("bias2", True),
        ("cls_token", False),
        ("unbiased_scale", False),
    ],
)
def test_a_parameter_is_a_bias_by_name_or_else_a_weight(name, is_bias):
    layer = nn.Module()
    layer.register_parameter(name, nn.Parameter(torch.ones(2)))
    model = nn.ModuleDict({"bias_net": layer})  # the owner's name has no say
    assert all_nan(monitor.weight_statistics(model)) == is_bias
    assert all_nan(monitor.bias_statistics(model)) != is_bias


def test_a_bias_is_found_in_a_list_or_behind_a_parametrisation():
    model = nn.Linear(3, 2)
    bias = model.bias
    parametrize.register_parametrization(model, "bias", nn.Identity())
    model.biases = nn.ParameterList([torch.randn(3)])
    assert monitor.bias_statistics(model) == by_numpy("model/*/b/data", bias, model.biases[0])


def test_tied_weights_count_once_overall_and_in_each_owner():
    model = awkward()
    tied, attention = model.embed.weight, model.attention
    assert monitor.weight_statistics(model) == by_numpy(
        "model/*/W/data", tied, model.token, attention.in_proj_weight, attention.out_proj.weight
    )
    assert monitor.weight_statistics(model, "head") == by_numpy("model/head/W/data", tied)


def test_a_sparse_gradient_is_summed_and_keeps_its_zeros():
    model = nn.Embedding(5, 2, sparse=True)
    model(torch.tensor([1, 1, 3])).sum().backward()
    dense = torch.tensor([0, 2, 0, 1, 0]).repeat(2)
    assert monitor.weight_gradient_statistics(model) == by_numpy("model/*/W/grad", dense)


def test_sparsity_counts_exact_zeros():
    model = nn.Linear(3, 2)
    model.weight.data = torch.tensor([[0.0, -0.0, 1e-30], [math.nan, -1.0, 0.0]])
    model.bias.data = torch.tensor([0.0, 2.0])
    assert monitor.sparsity(model) == {"model/*/W/sparsity/zeros": 3}
    assert monitor.sparsity(model, include_bias=True) == {"model/*/Wb/sparsity/zeros": 4}


def test_a_model_past_the_limit_of_torch_quantile():
    size = 2**24 + 1
    model = nn.ParameterList([torch.arange(size, dtype=torch.float32)])
    result = monitor.weight_statistics(model)
    assert result["model/*/W/data/percentile/1"] == pytest.approx(0.0228 * 2**24, rel=1e-12)
    assert result["model/*/W/data/std"] == pytest.approx(math.sqrt((size**2 - 1) / 12), rel=1e-10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: monitor.weight_statistics(nested(), "bodi.0"), "Did you mean 'body.0'"),
        (lambda: monitor.weight_statistics(nested(), 0), "Unknown layer 0"),
        (lambda: monitor.parameter_statistics(nested(), "weights", "data"), "param_name"),
        (lambda: monitor.parameter_statistics(nested(), "weight", "grads"), "attr_name"),
        (lambda: measure([1.0], statistics=["median"]), "statistic 'median'"),
        (lambda: measure([1.0], percentiles=[-1]), "between 0 and 100"),
        (lambda: measure([1j]), "Complex"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("build", "layers"),
    [
        (nested, ["*", "body.0", "body.2", "body2"]),
        (awkward, ["*", "embed", "attention", "attention.out_proj", "head"]),
        (lambda: nn.Sequential(nn.LSTM(2, 3)).bfloat16(), ["*", "0"]),
        (lambda: nn.Linear(2, 3), ["*"]),
        (nn.ReLU, ["*"]),
    ],
)
def test_a_round_equals_the_public_functions_with_or_without_gradients(build, layers):
    model = build()
    for _ in range(2):
        expected = {}
        for layer in layers:
            for function in FUNCTIONS.values():
                expected |= function(model, layer)
            expected |= monitor.sparsity(model, False, layer) | monitor.sparsity(model, True, layer)
        np.testing.assert_equal(list(round_statistics(model).items()), list(expected.items()))
        with_gradients(model)


def test_measuring_leaves_the_values_in_their_order():
    learner = Learner(with_gradients(nn.Linear(4, 3, bias=False)), None, None, "cpu", None)
    data, gradient = learner.get_param_tensor(), learner.get_grad_tensor()
    round_statistics(learner.model)
    assert torch.equal(learner.get_param_tensor(), data)
    assert torch.equal(learner.get_grad_tensor(), gradient)


@pytest.mark.gpu
def test_a_model_on_the_gpu_gives_the_same_row():
    model = with_gradients(awkward())
    expected = round_statistics(model)
    np.testing.assert_equal(round_statistics(model.to(GPU)), expected)
