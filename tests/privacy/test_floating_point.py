"""The clip's bound and the noise's cover, in the arithmetic that really runs."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

import fedsim
from fedsim.clients.engine import DenseChange, Updates
from fedsim.dpsgd.noise import SecureNoise
from fedsim.dpsgd.norms import clip_scales, lookup, product_squared_norms, squared_norms
from fedsim.errors import InputError
from fedsim.optim import PrivateOptimizer
from fedsim.privacy.client_level import AdaptiveClientLevel, ClientLevel
from fedsim.privacy.local_level import LocalLevel
from fedsim.privacy.mechanism import LEAST_CLIP, Terms
from fedsim.rounds.transforms import scaled
from tests.support import CLASSES, CRITERION, datasets

pytestmark = pytest.mark.usefixtures("no_report")

exponents = st.integers(-44, 37)


@settings(max_examples=300)
@given(exponents, exponents, st.sampled_from([1, 3]), st.sampled_from([1e-12, 1e-4, 1.0]))
def test_no_size_of_factor_takes_a_gradient_past_the_clip(first, second, rows, clip):
    inputs, outputs = torch.randn(4, rows, 50) * 10.0**first, torch.randn(4, rows, 7) * 10.0**second
    exact = (outputs.double().mT @ inputs.double()).flatten(1).norm(dim=1)
    for squares, true in (
        (product_squared_norms(inputs, outputs), exact),
        (squared_norms(inputs), inputs.double().flatten(1).norm(dim=1)),
    ):
        assert (clip_scales(squares.sqrt(), clip).double() * true <= clip * (1 + 1e-5)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("gap", [1, 3, 10])
def test_nor_do_wide_rows_that_nearly_cancel(gap, dtype):
    """As in `f(a) - f(b)`, for two images that are nearly flat and nearly equal."""
    first = torch.rand(100, 1, 1, dtype=dtype).expand(-1, -1, 12_000)
    second = first * (1 + gap * torch.finfo(dtype).eps ** 0.5 * torch.randn_like(first))
    inputs, outputs = torch.cat([first, second], dim=1), torch.tensor([[1], [-1]], dtype=dtype)
    exact = (first.double() - second.double()).square().sum(dim=(1, 2))
    assert (product_squared_norms(inputs, outputs.expand(100, 2, 1)) >= exact).all()


def test_rows_of_one_token_that_cancel_leave_other_microbatches_whole():
    ids, rows = torch.zeros(2, 2).long(), torch.tensor([[[1.0], [0.0]], [[1e12], [-1e12]]])
    assert lookup(ids, rows, 1).weighted_sums(torch.ones(1, 2)).item() == 1


def clipped_sum(model, x, one_pass, clip):
    optimizer = PrivateOptimizer(torch.optim.SGD(model.parameters(), 0), clip, 1, one_pass=one_pass)
    learner = fedsim.Learner(model, CRITERION, None, "cpu", optimizer)
    learner.fit_batch((x, torch.zeros(len(x)).long()), dp_noise=torch.zeros(learner.model_dim))
    assert optimizer.one_pass == one_pass
    return learner.get_grad_tensor().double()


@pytest.mark.parametrize("one_pass", [True, False])
def test_half_precision_is_added_up_in_float32(one_pass):
    """In bfloat16, a sum of like rows would stop growing at 256 of them."""
    model, x = nn.Linear(6, CLASSES).bfloat16(), torch.randn(1, 6).bfloat16().expand(1000, 6)
    assert clipped_sum(model, x, one_pass, 0.01).norm() == pytest.approx(10, rel=5e-3)


def test_a_float16_gradient_whose_squares_underflow_is_clipped():
    model, x = nn.Linear(64, CLASSES, bias=False).half(), torch.full((1, 64), 1e-4).half()
    assert clipped_sum(model, x, True, 1e-4).norm() == pytest.approx(1e-4, rel=2e-2)


def test_autocast_reaches_no_norm_or_sum():
    model = nn.Sequential(nn.Linear(64, 64), nn.Flatten(), nn.Linear(128, CLASSES))
    for x in torch.randn(10, 1, 2, 64):
        with torch.autocast("cpu"):
            assert clipped_sum(model, x, True, 0.01).norm() == pytest.approx(0.01, rel=1e-5)


def test_a_clip_that_float32_cannot_honour_is_refused(tmp_path):
    experiment = fedsim.Experiment(privacy={"level": "sample", "epsilon": 1, "clip": 1e-32})
    with pytest.raises(InputError, match=r"privacy\.clip: 1e-32 is too small"):
        fedsim.simulate(experiment, clients=datasets([20]), out=tmp_path, verbose=False)


def test_nor_does_an_adaptive_clip_sink_to_one():
    mechanism = AdaptiveClientLevel(
        Terms(LEAST_CLIP, 1e-5, None, 0.0, False, 0), np.ones(4), 4, None
    )
    mechanism.statistics.count(torch.zeros(4), mechanism.clip)
    mechanism.release(1, torch.zeros(3))
    assert mechanism.clip == LEAST_CLIP


def odd_share(values):
    """Of the small values, how many use float32's last bit."""
    small = values[values.abs() < 0.05].float()
    return (small.view(torch.int32) & 1).float().mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_low_bits_of_a_secure_sum_do_not_show_what_was_noised(dtype):
    """Rounded noise leaves zero's sum with all its bits, and takes some from any other's."""
    zero, other = (
        SecureNoise().noised(torch.full((50_000,), v, dtype=dtype), 1.0) for v in (0, 0.7)
    )
    assert odd_share(zero) == odd_share(other)
    for noised in zero, other:
        assert noised.dtype == dtype and (noised * 2**20).frac().eq(0).all()
    assert (other.mean(), other.std()) == pytest.approx((0.7, 1), abs=0.02)


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("level", ["sample", "client", "local"])
def test_every_secure_release_is_such_a_sum(level, engine, tmp_path):
    def model():
        layer = nn.Linear(400, 2)
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
        return layer

    experiment = fedsim.Experiment(
        rounds=1,
        device="cpu",
        engine=engine,
        data={"test_fraction": 0, "num_classes": 2},
        client={"optimizer": {"lr": 1.0}},
        privacy={"level": level, "noise_multiplier": 1.0, "secure": True},
    )
    clients = [TensorDataset(torch.randn(1, 400), torch.ones(1).long())]
    run = fedsim.simulate(experiment, model=model, clients=clients, out=tmp_path, verbose=False)
    weight = run.state_dict()["weight"]
    assert weight.std() > 0.9 and (weight * 2**20).frac().eq(0).all()


def test_a_tiny_factor_on_a_huge_update_does_not_hide_its_norm():
    huge = Updates([0], [DenseChange(torch.full((1, 100), 1e18))], {}, torch.zeros(1))
    plan = ClientLevel(Terms(1e-7, 1e-5, None, 0.0, False, 0), np.ones(1), 1)
    clipped = plan.clipped(scaled(huge, torch.tensor([1e-24])))
    assert clipped.weighted_sum(torch.ones(1)).norm() == pytest.approx(1e-7, rel=1e-4)


def test_a_clients_grid_does_not_depend_on_who_is_noised_beside_it():
    plan = LocalLevel(Terms(0.5, 1e-5, None, 1.0, True, 0), None, np.ones(2, int))
    plan.noise_multipliers[:] = 4.0, 1.0
    steps = plan.release(1, [0, 1], torch.zeros(2, 4000, dtype=torch.float64)) * 2**20
    assert steps.equal(steps.round())
    on_the_coarser = (steps % 4 == 0).double().mean(dim=1)
    assert on_the_coarser.tolist() == [1, pytest.approx(0.25, abs=0.05)]
