"""The batched engine gives the loop's result."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedsim.clients.batched import low_rank
from fedsim.clients.task import Recipe, Task
from fedsim.data.builtin.sources import load_source
from fedsim.data.partitioning.split import federate
from fedsim.learning.state import ModelState
from fedsim.models import BUILT_IN
from fedsim.optim import AdamConfig, LambConfig, SGDConfig
from fedsim.vmap import matmul
from tests.clients.zoo import VOCABULARY, ZOO
from tests.support import CLASSES, client_data, make_engine, small_mlp, train_all


def assert_engines_agree(model, data, recipe, tolerance, chunk_bytes=2**27, clients=None):
    engine = make_engine("batched", model, data, recipe, chunk_bytes)
    expected = train_all(make_engine("loop", model, data, recipe), model, data, recipe, clients)
    assert all(result["update"].any() for result in expected.values())
    actual = train_all(engine, model, data, recipe, clients)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
    return engine


# A gradient that is zero but for rounding is magnified by one over epsilon.
ADAPTIVE = [
    AdamConfig(0.01, epsilon=1e-4, max_norm_clip=0.3, lambda_coef=0.1),
    AdamConfig(0.01, epsilon=1e-4, max_norm_clip=math.inf, do_bias_correction=False),
    LambConfig(0.01, epsilon=1e-4, lambda_coef=0.1, ratio_max=2.0),
]


@st.composite
def recipes(draw, adaptive=True):
    momentum = draw(st.sampled_from([0.0, 0.0, 0.5, 0.9]))
    nesterov = bool(momentum) and draw(st.booleans())
    dampening = 0.0 if nesterov else draw(st.sampled_from([0.0, 0.3]))
    sgd = SGDConfig(0.02, momentum, dampening, nesterov, draw(st.sampled_from([0.0, 0.1])))
    optimizer = draw(st.sampled_from([sgd, *ADAPTIVE])) if adaptive and draw(st.booleans()) else sgd
    return Recipe(
        optimizer,
        clippings=draw(st.sampled_from([(), (), ((0.3, 2.0),), ((0.1, math.inf), (1.0, 1.0))])),
        batch_size=draw(st.integers(1, 9)),
        epochs=draw(st.integers(1, 3)),
        steps=draw(st.none() | st.integers(1, 6)),
        proximal_mu=draw(st.sampled_from([0.0, 0.7])),
    )


IMAGE_LAYERS = [
    lambda: nn.Conv2d(4, 4, 3, padding=1),
    lambda: nn.Conv2d(4, 4, 3, stride=2, padding=2, dilation=2, groups=2, bias=False),
    lambda: nn.Conv2d(4, 4, (1, 3), padding="same", padding_mode="replicate"),
    lambda: nn.ConvTranspose2d(4, 4, 2),
    lambda: nn.MaxPool2d(2, 1, padding=1),
    lambda: nn.AvgPool2d(2, ceil_mode=True),
    lambda: nn.GroupNorm(1, 4),
    lambda: nn.ELU(inplace=False),
    nn.Tanh,
]
FLAT_LAYERS = [
    lambda: nn.Linear(36, 36),
    lambda: nn.Linear(36, 36, bias=False),
    lambda: nn.Sequential(nn.Linear(36, 36), nn.LeakyReLU(inplace=True)),
    lambda: nn.Sequential(*[nn.Linear(36, 36), nn.Tanh()] * 2),
    lambda: nn.Sequential(nn.Unflatten(1, (3, 12)), nn.Linear(12, 12), nn.Flatten()),
    lambda: nn.Linear(36, 36).requires_grad_(False),
    lambda: nn.LayerNorm(36),
    nn.PReLU,
]


@settings(max_examples=100)
@given(
    image=st.lists(st.sampled_from(IMAGE_LAYERS), max_size=3),
    flat=st.lists(st.sampled_from(FLAT_LAYERS), max_size=3),
    sizes=st.lists(st.integers(1, 14), min_size=1, max_size=6),
    recipe=recipes(),
    weighted=st.booleans(),
    chunk_bytes=st.sampled_from([1, 2**18, 2**27]),
)
def test_mixes_of_layers_sizes_and_options(image, flat, sizes, recipe, weighted, chunk_bytes):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(make() for make in image),
        *(nn.AdaptiveAvgPool2d(3), nn.Flatten()),
        *(make() for make in flat),
        nn.Linear(36, CLASSES),
    )
    data = client_data(sizes, (4, 5, 5), weighted=weighted)
    assert_engines_agree(model.double(), data, recipe, 1e-10, chunk_bytes)


@pytest.mark.parametrize("use_low_rank", [True, False])
@settings(max_examples=40)
@given(sizes=st.lists(st.integers(1, 20), min_size=2, max_size=6), recipe=recipes(False))
def test_each_form_of_linear_weight_and_its_weighted_sum(use_low_rank, sizes, recipe):
    torch.manual_seed(0)
    model, data = small_mlp().double(), client_data(sizes, weighted=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(low_rank, "pays", lambda *_: use_low_rank)
        engine = assert_engines_agree(model, data, recipe, 1e-10)
        for updates in engine.train(Task(0, 1, ModelState.of(model), recipe), range(len(sizes))):
            assert isinstance(updates.changes[0], low_rank.LowRankWeight) == use_low_rank
            weights = torch.rand(len(updates.clients), dtype=torch.float64)
            expected = sum(weight * updates.of(index) for index, weight in enumerate(weights))
            torch.testing.assert_close(updates.weighted_sum(weights), expected, atol=1e-12, rtol=0)
            lengths = torch.stack([updates.of(index).norm(1) for index in range(len(weights))])
            assert (lengths <= updates.magnitudes() * (1 + 1e-12)).all()


@pytest.mark.parametrize(("factory", "shape", "tokens", "may_pad"), ZOO)
@pytest.mark.parametrize("sgd", [SGDConfig(0.05), SGDConfig(0.02, momentum=0.9, weight_decay=0.1)])
def test_users_own_modules(factory, shape, tokens, may_pad, sgd):
    vocabulary = VOCABULARY if tokens else None
    data = client_data([9, 9, 8, 4, 7, 3, 9], shape, weighted=True, vocabulary=vocabulary)
    recipe = Recipe(sgd, batch_size=4, epochs=2, proximal_mu=sgd.weight_decay)
    engine = assert_engines_agree(factory().double(), data, recipe, 1e-10)
    assert engine.may_pad == may_pad
    # A chunk that raised would have been split into single clients, and still agreed.
    task = Task(0, 1, ModelState.of(engine.model), recipe)
    chunks = [updates.clients for updates in engine.train(task, range(7))]
    assert chunks == list(engine.chunks(recipe, range(7)))
    assert len(chunks[0]) >= 3


@pytest.mark.parametrize("kind", [SGDConfig, AdamConfig, LambConfig])
def test_parameter_groups(kind):
    decay = "weight_decay" if kind is SGDConfig else "lambda_coef"
    groups = [{"params": ["0.weight"], "lr": 0.1, decay: 0.5}, {"params": ["2.bias"], "lr": 0.0}]
    recipe = Recipe(kind(0.01, params=groups), batch_size=2, proximal_mu=0.1)
    assert_engines_agree(small_mlp().double(), client_data([6, 5, 3]), recipe, 1e-10)


class _Blocking(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: None)


def test_a_pooling_layer_that_gets_no_gradient():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, CLASSES))
    model[1].register_forward_hook(lambda _, __, y: _Blocking.apply(y))
    recipe = Recipe(SGDConfig(0.1), batch_size=3)
    assert_engines_agree(model.double(), client_data([6, 5], (1, 6, 6)), recipe, 1e-10)


def test_low_rank_storage_grows_when_the_trace_foresaw_too_few_rows():
    model = nn.Sequential(nn.Linear(6, 64), nn.Linear(64, 64), nn.Linear(64, CLASSES)).double()
    data, recipe = client_data([12, 8]), Recipe(SGDConfig(0.05), batch_size=4)
    engine = make_engine("batched", model, data, recipe)
    (use,) = engine.trace.uses["1.weight"]
    engine.trace.uses["1.weight"] = [replace(use, output_size=use.output_size / 4)]
    expected = train_all(make_engine("loop", model, data, recipe), model, data, recipe)
    torch.testing.assert_close(train_all(engine, model, data, recipe), expected, atol=1e-12, rtol=0)


@pytest.fixture(scope="module")
def source(fashion_mnist):
    return load_source("fashion-mnist", fashion_mnist)


@pytest.mark.parametrize("partition", ["iid", "dirichlet"])
@pytest.mark.parametrize("name", ["linear", "mlp", "lenet", "tanh-cnn"])
def test_a_round_of_many_small_clients_in_float32(source, name, partition, monkeypatch):
    data = federate(
        source,
        **{"clients": 1000, "partition": partition, "alpha": 0.5, "shards_per_client": 2},
        **{"test_fraction": 0, "validation_fraction": 0, "seed": 0, "device": torch.device("cpu")},
    ).train
    model, recipe = BUILT_IN[name]((1, 28, 28), 10), Recipe(SGDConfig(0.05), batch_size=10)
    task = Task(0, 1, ModelState.of(model), recipe)
    shares = torch.tensor(data.sizes / data.sizes[:100].sum(), dtype=torch.float32)

    def mean_update(setting):
        outcomes = make_engine(setting, model, data, recipe).train(task, range(100))
        return sum(updates.weighted_sum(shares[updates.clients]) for updates in outcomes)

    expected = mean_update("loop")
    assert expected.abs().max() > 1e-3
    # Either library for the products, whichever this processor would get.
    for uses_onednn in {False, matmul._HAS_ONEDNN}:
        monkeypatch.setattr(matmul, "_USES_ONEDNN", uses_onednn)
        torch.testing.assert_close(mean_update("batched"), expected, atol=1e-5, rtol=0)
