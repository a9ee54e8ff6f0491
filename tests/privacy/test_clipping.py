"""The Learner's private path, against Opacus, plain torch, and its own loop over microbatches."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedsim import Learner
from fedsim.dpsgd import ghost_clipping
from fedsim.dpsgd.noise import SeededNoise
from fedsim.dpsgd.norms import joint_norm, product_squared_norms
from fedsim.dpsgd.optimizer import clipped_sum_of
from fedsim.learning.private import _warn_of_slow_path
from fedsim.optim import PrivateOptimizer
from tests.clients import zoo
from tests.support import CLASSES, CRITERION, small_mlp


def private_learner(model, clip=0.5, batch_size=8, microbatch_size=1, one_pass=True, **sgd):
    model = copy.deepcopy(model)
    inner = torch.optim.SGD(model.parameters(), **{"lr": 1.0} | sgd)
    optimizer = PrivateOptimizer(inner, clip, batch_size, microbatch_size, one_pass=one_pass)
    clipped_sum_of(optimizer).slots = SeededNoise(lambda: np.random.default_rng(0))
    return Learner(model, CRITERION, lambda p, y: p.argmax(1) == y, "cpu", optimizer)


def batch_of(size, shape=(6,), tokens=False, dtype=torch.float64):
    x = torch.randint(zoo.VOCABULARY, (size, *shape)) if tokens else torch.randn(size, *shape)
    return x if tokens else x.to(dtype), torch.randint(CLASSES, (size,)), torch.randperm(size)


def silence(learner):
    return torch.zeros(learner.model_dim, dtype=torch.float64)


def strided():
    return nn.Sequential(
        *(nn.Conv2d(2, 16, (3, 2), (2, 1), (1, 2), (1, 2)), nn.GroupNorm(2, 16), nn.ReLU(True)),
        *(nn.Conv2d(16, 24, 5, 4, bias=False), nn.Flatten(), nn.Linear(72, CLASSES)),
    )


class Bag(nn.Module):
    """A table looked up twice, with repeated tokens."""

    def __init__(self, vocabulary=zoo.VOCABULARY):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, 4, padding_idx=1), nn.Linear(4, CLASSES)

    def forward(self, tokens):
        return self.head(self.embed(tokens).mean(1) * self.embed(tokens[:, 0]))


MODELS = [
    *(entry[:3] for entry in zoo.ZOO if entry[3]),
    (strided, zoo.IMAGE, False),
    (Bag, (9,), True),
]


@pytest.mark.parametrize("microbatch_size", [1, 3])
@pytest.mark.parametrize(("factory", "shape", "tokens"), MODELS)
def test_one_pass_equals_the_loop_over_microbatches(
    factory, shape, tokens, microbatch_size, monkeypatch
):
    monkeypatch.setattr(
        ghost_clipping, "_MOST_BYTES", 2**17
    )  # so that some batches are cut in pieces
    model, weights = factory().double(), 3 * torch.rand(11, dtype=torch.float64)
    batches = [batch_of(size, shape, tokens) for size in (11, 1, 7)]
    fast, slow = (
        private_learner(model, 1.5 / microbatch_size, 8, microbatch_size, one_pass, lr=0.3)
        for one_pass in (True, False)
    )
    noise = 0.1 * torch.randn(3, fast.model_dim, dtype=torch.float64)
    results = [each.fit_epoch(batches, weights, dp_noise=iter(noise)) for each in (fast, slow)]
    assert fast.optimizer.one_pass  # it did not fall back
    assert (
        clipped_sum_of(fast.optimizer).statistics.clipped
        == clipped_sum_of(slow.optimizer).statistics.clipped
        > 0
    )
    assert results[0] == pytest.approx(results[1], abs=1e-10)
    torch.testing.assert_close(fast.get_param_tensor(), slow.get_param_tensor(), atol=1e-10, rtol=0)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(("factory", "shape"), [(small_mlp, (6,)), (zoo.signals, (2, 8))])
def test_a_step_equals_opacuss_with_the_same_noise(factory, shape):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    model, (x, y, _) = factory(), batch_of(13, shape, dtype=torch.float32)
    learner = private_learner(model, clip=1.3, batch_size=10, lr=0.5)
    theirs = DPOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.5),
        noise_multiplier=0.7,
        max_grad_norm=1.3,
        expected_batch_size=10,
        generator=torch.Generator().manual_seed(5),
    )
    F.cross_entropy(GradSampleModule(model)(x), y).backward()
    theirs.step()

    same = torch.Generator().manual_seed(5)
    noise = [torch.normal(0, 0.7 * 1.3, p.shape, generator=same) for p in model.parameters()]
    learner.fit_batch((x, y), dp_noise=nn.utils.parameters_to_vector(noise))
    expected = nn.utils.parameters_to_vector(model.parameters())
    torch.testing.assert_close(learner.get_param_tensor(), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("microbatch_size", [1, 4])
def test_without_noise_or_an_effective_clip_it_is_the_plain_step(microbatch_size):
    model, batch, weights = small_mlp().double(), batch_of(8), torch.rand(8, dtype=torch.float64)
    private = private_learner(model, 1e9, 8, microbatch_size)
    plain = Learner(model, CRITERION, None, "cpu", torch.optim.SGD(model.parameters(), lr=1.0))
    loss, _ = private.fit_batch(batch, weights, dp_noise=silence(private))
    assert loss == pytest.approx(plain.fit_batch(batch, weights)[0])
    torch.testing.assert_close(private.get_param_tensor(), plain.get_param_tensor())


@pytest.mark.parametrize("one_pass", [True, False])
def test_a_nan_example_counts_as_zero_and_an_empty_batch_is_noised(one_pass):
    model, (x, y, _) = small_mlp().double(), batch_of(5)
    with_nan, clean = (private_learner(model, one_pass=one_pass) for _ in range(2))
    clean.fit_batch((x[1:], y[1:]), dp_noise=silence(clean))
    x[0, 0] = torch.nan
    with_nan.fit_batch((x, y), dp_noise=silence(with_nan))
    before = with_nan.get_param_tensor()
    torch.testing.assert_close(before, clean.get_param_tensor())
    with_nan.fit_batch((x[:0], y[:0]), dp_noise=silence(with_nan) + 4)
    torch.testing.assert_close(with_nan.get_param_tensor(), before - 4 / 8)


@pytest.mark.parametrize("one_pass", [True, False])
def test_frozen_modules_are_not_clipped_noised_or_moved(one_pass):
    learner = private_learner(small_mlp().double(), 1e-3, 1, 1, one_pass, momentum=0.9)
    first, start = learner.model[0], learner.get_param_tensor()
    learner.fit_batch(batch_of(1), frozen_modules=[first], dp_noise=silence(learner))
    assert (learner.get_param_tensor() - start).norm() == pytest.approx(1e-3)  # all of the clip
    learner.fit_batch(batch_of(2), dp_noise=silence(learner))  # builds up momentum
    held = first.weight.clone()
    learner.fit_batch(batch_of(2), frozen_modules=[first], dp_noise=silence(learner) + 1)
    assert torch.equal(first.weight, held)
    assert first.weight.requires_grad


def test_a_large_table_is_never_copied_for_each_example():
    learner, (x, y, _) = private_learner(Bag(vocabulary=5000).double()), batch_of(64, (9,), True)
    with torch.profiler.profile(profile_memory=True) as profile:
        learner.fit_batch((x, y), dp_noise=silence(learner))
    table = learner.model.embed.weight.nbytes
    assert table <= max(event.cpu_memory_usage for event in profile.events()) < 4 * table


def test_a_model_that_vmap_refuses_falls_back_and_says_so(caplog):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    _warn_of_slow_path.cache_clear()  # another test may have had the same cause
    model, batch = Branching(6, CLASSES).double(), batch_of(5)
    fast, slow = (private_learner(model, one_pass=one_pass) for one_pass in (True, False))
    for learner in (fast, slow):
        learner.fit_batch(batch, dp_noise=silence(learner))
    assert "one microbatch at a time" in caplog.text
    assert torch.equal(fast.get_param_tensor(), slow.get_param_tensor())


def test_any_optimiser_with_the_protocol_is_driven_through_it():
    calls = []

    class Mine:
        microbatch_size = 1

        def zero_microbatch_grad(self):
            calls.append("zero")

        def microbatch_step(self):
            calls.append("clip")

        def step(self, dp_noise):
            calls.append(dp_noise.item())

    Learner(small_mlp().double(), CRITERION, None, "cpu", Mine()).fit_batch(
        batch_of(2), dp_noise=torch.tensor([7.0])
    )
    assert calls == ["zero", "clip", "zero", "clip", 7.0]


def test_the_scheduler_steps_and_a_plateau_scheduler_is_refused():
    learner = private_learner(small_mlp().double())
    inner, schedulers = learner.optimizer.optimizer, torch.optim.lr_scheduler
    learner.lr_scheduler = schedulers.ExponentialLR(inner, 0.5)
    learner.fit_epoch([batch_of(2)] * 3, dp_noise=lambda: silence(learner))
    assert inner.param_groups[0]["lr"] == 0.5
    learner.lr_scheduler = schedulers.ReduceLROnPlateau(inner)
    with pytest.raises(ValueError, match="Use one that follows the step count"):
        learner.fit_batch(batch_of(2), dp_noise=silence(learner))


def test_noise_that_is_missing_reused_or_misshapen_is_refused():
    model, batches = small_mlp().double(), [batch_of(2)] * 2
    learner = private_learner(model)
    plain = Learner(model, CRITERION, None, "cpu", torch.optim.SGD(model.parameters(), lr=1.0))
    vector = torch.randn(learner.model_dim)
    for attempt, message in [
        (lambda: learner.fit_batch(batches[0]), "needs dp_noise"),
        (learner.optimizer_step, "Use fit_batch"),
        (learner.optimizer.step, "needs dp_noise"),
        (lambda: learner.fit_epoch(batches, dp_noise=vector), "fresh noise at every step"),
        (lambda: learner.fit_epoch(batches, dp_noise=vector.clone), "same vector twice"),
        (lambda: learner.fit_epoch(batches, dp_noise=iter([vector])), "ran out"),
        (lambda: learner.fit_batch(batches[0], dp_noise=vector[1:]), "flat tensor of 163"),
        (lambda: plain.fit_batch(batches[0], dp_noise=vector), "needs a private optimizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()


def test_a_buffer_that_learns_from_the_data_is_refused_and_put_back():
    learner = private_learner(zoo.Counting().double())
    with pytest.raises(ValueError, match="cannot cover the buffer 'rows'"):
        learner.fit_batch(batch_of(3), dp_noise=silence(learner))
    assert learner.model.rows == 0


def test_norms_from_factors_are_not_understated_when_rows_cancel():
    inputs = 1000 * torch.randn(200, 1, 50) + torch.randn(200, 2, 50) / 10
    gradients = torch.randn(200, 1, 20) * torch.tensor([[1.0], [-1.0]])
    exact = (gradients.double().mT @ inputs.double()).square().sum(dim=(1, 2))
    assert (product_squared_norms(inputs, gradients) >= exact).all()


def test_the_norm_of_a_large_tensor_is_not_understated():
    assert joint_norm([torch.full((30_000_001,), 0.1)]) == pytest.approx(
        0.1 * 30_000_001**0.5, 1e-5
    )


def test_a_criterion_that_looks_across_its_batch_sees_only_its_own_microbatch():
    def relative(scores, y):
        losses = CRITERION(scores, y)
        return losses / losses.detach().mean()

    model, batch = small_mlp().double(), batch_of(9)
    fast, slow = (private_learner(model, 100, one_pass=one_pass) for one_pass in (True, False))
    for learner in (fast, slow):
        learner.criterion = relative
        learner.fit_batch(batch, dp_noise=silence(learner))
    assert fast.optimizer.one_pass
    torch.testing.assert_close(fast.get_param_tensor(), slow.get_param_tensor())


def test_a_parameter_that_the_forward_pass_writes_is_refused_and_put_back():
    learner = private_learner(zoo.Remembering().double())
    with pytest.raises(ValueError, match="cannot cover the parameter 'first'"):
        learner.fit_batch(batch_of(3), dp_noise=silence(learner))
    assert not learner.model.first.any()
