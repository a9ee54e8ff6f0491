import pytest
import torch
from torch.nn import functional as F

from fedsim.errors import InputError
from fedsim.models import BUILT_IN


@pytest.mark.parametrize(
    ("name", "count"), [("linear", 7850), ("mlp", 199_210), ("lenet", 44_426), ("tanh-cnn", 26_010)]
)
def test_parameter_counts_are_the_published_ones(name, count):
    assert sum(p.numel() for p in BUILT_IN[name]((1, 28, 28), 10).parameters()) == count


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in ("unet", "lstm")])
@pytest.mark.parametrize("shape", [(1, 16, 16), (3, 32, 32), (2, 17, 41)])
def test_other_images_fit(name, shape):
    assert BUILT_IN[name](shape, 7)(torch.rand(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize("shape", [(3, 17, 41), (1, 1, 2), (5, 6), (2, 4, 5, 6)])
def test_the_unet_scores_every_pixel(shape):
    pixels = shape if len(shape) == 2 else shape[1:]
    assert BUILT_IN["unet"](shape, 7, width=2)(torch.rand(2, *shape)).shape == (2, 7, *pixels)


def test_the_lstm_does_not_look_ahead():
    model = BUILT_IN["lstm"]((4,), 3, width=5, vocabulary=9, per_token=True)
    first, second = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 8]]))
    torch.testing.assert_close(first[:3], second[:3])
    assert not torch.allclose(first[3], second[3])


@pytest.mark.parametrize(
    ("name", "shape", "options", "message"),
    [
        ("unet", (8,), {}, "takes images"),
        ("unet", (1, 8, 8), {"width": 0}, "model.width"),
        ("unet", (1, 8, 8), {"width": 10**7}, "model.width: .* GB"),
        ("lstm", (1, 8, 8), {}, "takes token ids"),
        ("lstm", (8,), {"vocabulary": 10**13}, "model.vocabulary: .* GB"),
        ("lstm", (8,), {"per_token": "yes"}, "model.per_token"),
    ],
)
def test_bad_shapes_and_options(name, shape, options, message):
    with pytest.raises(InputError, match=message):
        BUILT_IN[name](shape, 3, **options)


def test_mlp_has_a_relu_after_hidden_layers_only():
    model = BUILT_IN["mlp"]((5,), 3, hidden=[8, 4])
    x = torch.randn(20, 5)
    assert (model.fc1.out_features, model.fc2.out_features) == (8, 4)
    assert torch.equal(model(x), model.fc3(F.relu(model.fc2(F.relu(model.fc1(x))))))


@pytest.mark.parametrize("name", ["lenet", "tanh-cnn"])
@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 15, 28), (28, 28, 3), (28, 28), (784,)])
def test_an_input_that_does_not_fit_is_told_what_would(name, shape):
    with pytest.raises(InputError, match=r"at least 16 by 16.*'mlp'"):
        BUILT_IN[name](shape, 10)


@pytest.mark.parametrize("hidden", [200, "200", [0], [-1], [2.5], [True], [[2]], None])
def test_bad_hidden_sizes(hidden):
    with pytest.raises(InputError, match=r"model\.hidden"):
        BUILT_IN["mlp"]((4,), 2, hidden=hidden)


@pytest.mark.parametrize("shape", [(), (0,)])
def test_inputs_without_features(shape):
    with pytest.raises(InputError, match=r"shape \(1,\)"):
        BUILT_IN["linear"](shape, 2)
