"""Training, evaluation and flat tensors, against worked formulas and plain torch."""

import copy
import math
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from fedsim import Learner
from fedsim.optim import PrivateOptimizer, SGDConfig
from tests.support import GPU


def correct(prediction, y):
    return prediction.argmax(dim=1) == y


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)).double()


def classifier(model=None, optimizer=SGD, device="cpu", **options):
    model = network() if model is None else model
    stepper = optimizer(model.parameters(), lr=0.1, **options)
    return Learner(model, nn.CrossEntropyLoss(reduction="none"), correct, device, stepper)


def batches(size=10, batch_size=4):
    x, y = torch.randn(size, 3, dtype=torch.float64), torch.randint(2, (size,))
    return [(x[rows], y[rows], rows) for rows in torch.randperm(size).split(batch_size)]


def line():
    """Predicts 2x, in a column. On POINTS its errors are 1 and 3."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 2.0)
    optimizer = SGD(model.parameters(), lr=0.125)
    return Learner(model, nn.MSELoss(reduction="none"), lambda p, y: p - y, "cpu", optimizer)


POINTS = torch.tensor([[1.0], [2.0]]), torch.tensor([[1.0], [1.0]]), torch.tensor([2, 0])
WEIGHTS = torch.tensor([0.5, 100.0, 3.0])


def test_attributes():
    learner = classifier()
    assert (learner.is_ready, learner.n_modules, learner.model_dim) == (True, 5, 16 + 8 + 10)


def test_a_column_of_losses_is_weighted_by_index_and_divided_by_the_batch_size():
    learner = line()
    assert learner.compute_gradients_and_loss(POINTS, WEIGHTS) == (3 * 1**2 + 0.5 * 3**2) / 2
    assert learner.model.weight.grad == (3 * 2 * 1 * 1 + 0.5 * 2 * 3 * 2) / 2


def test_gradients_replace_the_last_and_wait_for_the_step():
    learner = line()
    for _ in range(2):
        learner.compute_stochastic_gradient(POINTS[:2])
    assert (learner.model.weight, learner.model.weight.grad) == (2, 7)
    learner.optimizer_step()
    assert learner.model.weight == 2 - 7 / 8


def test_fit_batch_reports_from_before_its_step_and_leaves_the_metric_unweighted():
    learner = line()
    assert learner.fit_batch(POINTS, WEIGHTS) == (3.75, 2.0)
    assert learner.model.weight == 2 - 6 / 8


@settings(max_examples=20)
@given(
    size=st.integers(1, 12),
    batch_size=st.integers(1, 5),
    optimizer=st.sampled_from([(SGD, {}), (SGD, {"momentum": 0.9}), (AdamW, {})]),
)
def test_an_epoch_equals_a_plain_torch_loop(size, batch_size, optimizer):
    torch.manual_seed(size)
    build, options = optimizer
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    learner = classifier(copy.deepcopy(model), build, weight_decay=0.1, **options)
    stepper = build(model.parameters(), lr=0.1, weight_decay=0.1, **options)
    loader, weights = batches(size, batch_size), torch.rand(size, dtype=torch.float64)
    total = hits = 0
    for x, y, rows in loader:
        stepper.zero_grad()
        scores = model(x)
        loss = weights[rows] @ F.cross_entropy(scores, y, reduction="none")
        (loss / len(y)).backward()
        stepper.step()
        total, hits = total + loss.item(), hits + correct(scores, y).sum().item()

    assert learner.fit_epoch(iter(loader), weights) == pytest.approx((total / size, hits / size))
    assert_close(learner.model.state_dict(), model.state_dict(), rtol=1e-10, atol=1e-10)


def test_evaluation_is_a_mean_per_example_in_evaluation_mode_and_changes_nothing():
    learner, loader = classifier(), batches(9)
    twin = copy.deepcopy(learner.model).eval()
    x, y, _ = map(torch.cat, zip(*loader, strict=True))
    expected = F.cross_entropy(twin(x), y).item(), correct(twin(x), y).sum().item() / 9
    assert learner.evaluate_loader(loader) == pytest.approx(expected)
    assert_close(learner.model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    learner.fit_batch(loader[0])
    assert learner.model[1].num_batches_tracked == 1


def test_no_examples_give_nan_and_no_step():
    learner = classifier(weight_decay=0.1)
    before = learner.get_param_tensor()
    empty = [part[:0] for part in batches()[0]]
    results = *learner.fit_epoch([]), *learner.fit_batch(empty), *learner.evaluate_loader([empty])
    assert all(map(math.isnan, results))
    assert torch.equal(learner.get_param_tensor(), before)


def test_an_empty_batch_has_a_gradient_of_zero():
    learner = line()
    learner.compute_stochastic_gradient([part[:0] for part in POINTS], WEIGHTS)
    assert learner.model.weight.grad == 0


def test_the_scheduler_steps_once_after_each_fit_and_never_otherwise():
    learner = line()
    learner.lr_scheduler = StepLR(learner.optimizer, step_size=1, gamma=0.5)
    learner.fit_batch(POINTS)
    assert learner.model.weight == 2 - 7 / 8
    learner.fit_epoch([POINTS] * 3)
    learner.optimizer_step()
    learner.evaluate_loader([POINTS])
    assert learner.lr_scheduler.get_last_lr() == [0.125 / 4]


def test_a_plateau_scheduler_is_given_the_loss():
    learner = line()
    learner.lr_scheduler = ReduceLROnPlateau(learner.optimizer)
    learner.fit_batch(POINTS)
    assert learner.lr_scheduler.best == 5


def test_a_criterion_with_parameters_does_not_pile_up_gradients():
    model, scale = line().model, nn.Parameter(torch.tensor(1.0))
    optimizer = SGD([*model.parameters(), scale], lr=0.0)
    learner = Learner(model, lambda p, y: scale * (p - y), None, "cpu", optimizer)
    learner.fit_epoch([POINTS] * 3)
    assert scale.grad == 2


def test_a_step_never_waits_for_the_host():
    class CountReads(TorchDispatchMode):
        reads = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.reads += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **(kwargs or {}))

    learner, loader, weights = classifier(momentum=0.9), batches(), torch.ones(10)
    with CountReads() as counter:
        learner.fit_epoch(loader, weights, ["0"])
    assert counter.reads == 2  # the loss and the metric, at the end


@pytest.mark.gpu
def test_the_gpu_trains_as_the_cpu_does():
    model, loader, weights = network(), batches(), torch.rand(10)
    on_gpu, on_cpu = classifier(copy.deepcopy(model), device=GPU), classifier(model)
    assert on_gpu.fit_epoch(loader, weights) == pytest.approx(on_cpu.fit_epoch(loader, weights))
    assert_close(on_gpu.get_param_tensor().cpu(), on_cpu.get_param_tensor())


# Frozen modules


def in_two_calls(learner, loader, frozen_modules):
    learner.compute_stochastic_gradient(loader[0], frozen_modules=frozen_modules)
    learner.optimizer_step()


def in_one_batch(learner, loader, frozen_modules):
    learner.fit_batch(loader[0], frozen_modules=frozen_modules)


def in_an_epoch(learner, loader, frozen_modules):
    learner.fit_epoch(loader, frozen_modules=frozen_modules)


@pytest.mark.parametrize("train", [in_two_calls, in_one_batch, in_an_epoch])
@pytest.mark.parametrize(("optimizer", "options"), [(SGD, {"momentum": 0.9}), (AdamW, {})])
def test_frozen_modules_hold_still_for_one_call(train, optimizer, options):
    learner, loader = classifier(None, optimizer, weight_decay=0.1, **options), batches()
    learner.fit_epoch(loader)  # builds up momentum

    def moved(frozen_modules):
        before = copy.deepcopy(learner.model.state_dict())
        train(learner, loader, frozen_modules)
        after = learner.model.state_dict()
        return {name for name in before if not torch.equal(before[name], after[name])}

    assert moved([learner.model[1], "3"]) == {"0.weight", "0.bias"}
    assert moved(learner.model) == set()
    assert moved(None) == set(learner.model.state_dict())


def test_a_parameter_without_requires_grad_is_not_decayed_after_zero_grad():
    learner = classifier(weight_decay=0.1)
    weight = learner.model[0].weight.requires_grad_(False)
    before = weight.clone()
    learner.zero_grad()
    learner.optimizer_step()
    assert torch.equal(weight, before)


@pytest.mark.parametrize(
    ("module", "message"), [("9", "no module '9'"), (nn.Tanh(), "not part of this model")]
)
def test_only_the_models_own_modules_can_be_frozen(module, message):
    with pytest.raises(ValueError, match=message):
        classifier().fit_epoch(batches(), frozen_modules=[module])


# Flat tensors


def test_flat_tensors_follow_parameter_order_whatever_the_memory_format():
    learner = classifier(nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last))
    flat = torch.arange(18.0)
    learner.set_param_tensor(flat)
    learner.set_grad_tensor(-flat)
    assert torch.equal(learner.model.weight, flat[:16].view(2, 2, 2, 2))
    assert learner.model.bias.grad.tolist() == [-16, -17]
    assert torch.equal(learner.get_param_tensor(), flat)
    assert torch.equal(learner.get_grad_tensor(), -flat)


@pytest.mark.parametrize("kind", ["param", "grad"])
def test_flat_tensors_are_copied_both_ways(kind):
    learner, given = line(), torch.tensor([5.0])
    read, write = getattr(learner, f"get_{kind}_tensor"), getattr(learner, f"set_{kind}_tensor")
    write(given)
    given.zero_()
    read().zero_()
    assert read() == 5


@pytest.mark.parametrize("method", ["set_param_tensor", "set_grad_tensor"])
@pytest.mark.parametrize("shape", [(33,), (35,), (1, 34), ()])
def test_a_flat_tensor_of_the_wrong_shape_is_refused(method, shape):
    with pytest.raises(ValueError, match="34 values"):
        getattr(classifier(), method)(torch.zeros(shape))


def test_tied_weights_have_one_entry():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    learner = classifier(model)
    assert learner.model_dim == len(learner.get_param_tensor()) == 4


def test_missing_and_sparse_gradients_keep_their_places():
    model = nn.Sequential(nn.Linear(1, 1), nn.Embedding(3, 1, sparse=True))
    model[1](torch.tensor([1, 1])).sum().backward()
    assert classifier(model).get_grad_tensor().tolist() == [0, 0, 0, 2, 0]


def test_zero_grad_gives_zeros_and_free_gradients_gives_none():
    learner = classifier()
    learner.compute_stochastic_gradient(batches()[0], frozen_modules=["0"])
    learner.zero_grad()
    assert all(torch.equal(p.grad, torch.zeros_like(p)) for p in learner.model.parameters())
    learner.free_gradients()
    assert all(p.grad is None for p in learner.model.parameters())


def test_a_unit_step_on_the_pseudo_gradient_lands_on_the_trained_model():
    trained, start = classifier(), classifier()
    target = trained.get_param_tensor()
    assert trained - start is trained
    assert torch.equal(trained.get_param_tensor(), target)
    start.set_grad_tensor(trained.get_grad_tensor())
    SGD(start.model.parameters(), lr=1).step()
    assert_close(start.get_param_tensor(), target)


def test_only_learners_of_one_shape_can_be_subtracted():
    with pytest.raises(ValueError, match="match in shape"):
        classifier(nn.Linear(2, 3, bias=False)) - classifier(nn.Linear(3, 2, bias=False))
    with pytest.raises(TypeError, match="unsupported operand"):
        classifier() - 1


# Missing and released parts


def test_a_learner_without_a_part_says_which():
    holder = Learner(nn.Linear(1, 1), None, None, "cpu", None)
    with pytest.raises(RuntimeError, match="no criterion"):
        holder.evaluate_loader([POINTS])
    with pytest.raises(RuntimeError, match="no optimizer"):
        holder.optimizer_step()


def test_the_optimizer_of_another_model_is_refused():
    model = network()
    with pytest.raises(ValueError, match="none of this model's parameters"):
        Learner(copy.deepcopy(model), None, None, "cpu", SGD(model.parameters()))


def test_the_scheduler_must_be_of_the_optimizer_that_trains():
    model = network()
    own, other = SGD(model.parameters()), SGD(model.parameters())
    for optimizer in (own, PrivateOptimizer(own, clip=1.0, batch_size=4)):
        assert Learner(model, None, None, "cpu", optimizer, None, StepLR(own, 1)).is_ready
        with pytest.raises(ValueError, match="built on another optimizer"):
            Learner(model, None, None, "cpu", optimizer, None, StepLR(other, 1))


@pytest.mark.parametrize(
    ("criterion", "optimizer", "message"),
    [
        (nn.CrossEntropyLoss, None, "CrossEntropyLoss is a class"),
        (None, SGD, "SGD is a class"),
        (None, SGDConfig(), r"config\.build\(model\)"),
    ],
)
def test_a_part_that_is_not_built_yet_is_refused(criterion, optimizer, message):
    with pytest.raises(ValueError, match=message):
        Learner(network(), criterion, None, "cpu", optimizer)


def test_free_memory_lets_go():
    learner = line()
    parts = [weakref.ref(part) for part in (learner.model, learner.criterion, learner.metric)]
    learner.fit([POINTS], verbose=False)
    learner.free_memory()
    learner.free_memory()
    assert not learner.is_ready
    assert learner.optimizer is None
    assert [part() for part in parts] == [None] * 3


@pytest.mark.parametrize(
    "use",
    [
        lambda learner: learner.fit([POINTS]),
        lambda learner: learner.fit_batch(POINTS),
        lambda learner: learner.compute_gradients_and_loss(POINTS),
        lambda learner: learner.evaluate_loader([]),
        lambda learner: learner.optimizer_step(),
        lambda learner: learner.get_param_tensor(),
        lambda learner: learner.load_checkpoint("unread.pt"),
        lambda learner: line() - learner,
    ],
)
def test_use_after_free_memory_is_a_clear_error(use):
    learner = line()
    learner.free_memory()
    with pytest.raises(RuntimeError, match="free_memory"):
        use(learner)
