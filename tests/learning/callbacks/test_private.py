import pytest
import torch
from torch import nn

from fedsim.callbacks import (
    CallbackError,
    EarlyStopping,
    GradientClipping,
    KeepBest,
    Scheduler,
)
from fedsim.dpsgd.optimizer import Clipping, clipped_sum_of
from fedsim.errors import InputError
from fedsim.learning.callbacks.hooks import HOOKS
from fedsim.learning.private import PrivateBackward
from tests.learning.callbacks.kit import Mine, batches, make_learner, noise, recorder

INSIDE = [f"on_train_batch_after_{part}" for part in ("pred", "loss", "backward")]
ALLOWED = [hook for hook in HOOKS if hook not in INSIDE]


def fit(learner, *callbacks, sizes=(4, 3), epochs=2):
    return learner.fit(
        batches(sizes),
        epochs,
        validation=batches(seed=1),
        callbacks=callbacks,
        dp_noise=noise(learner),
    )


def test_a_hook_sees_nothing_of_the_private_rows_not_even_an_empty_batch(monkeypatch):
    def read(hook, c):
        held = c.is_training and any(v is not None for v in (c.batch, c.prediction, c.loss))
        return hook, held or any(key.startswith("train_") for key in c.metrics)

    monkeypatch.delattr(PrivateBackward, "_one_by_one")  # so clipping must be ghost clipping
    callback, seen = recorder(read, ALLOWED)
    history = fit(make_learner({}), callback, sizes=(4, 0), epochs=1)
    step = [f"on_train_batch_{part}" for part in ("begin", "before_step", "after_step", "end")]
    assert [hook for hook, _ in seen if hook.startswith("on_train_batch")] == step * 2
    assert not any(leaked for _, leaked in seen)
    assert history[0]["train_loss"] > 0


@pytest.mark.parametrize("hook", INSIDE)
def test_no_hook_runs_inside_the_clipping(hook):
    with pytest.raises(InputError, match=f"Mine.{hook}: under privacy"):
        fit(make_learner({}), Mine(**{hook: print}))


def own(context):
    return context.optimizers["default"]


def add_unnoised(context):
    context.model[0].bias.grad = torch.ones(8)
    own(context).microbatch_step()


CHANGES = [
    ("the batch", lambda c: setattr(c, "batch", batches()[0])),
    ("the loss", lambda c: setattr(c, "loss", torch.zeros(()))),
    ("the parameters", lambda c: c.model[0].weight.data.mul_(2)),
    ("the parameters", lambda c: c.model[0].weight.requires_grad_(False)),
    ("the buffers", lambda c: c.model.offset.add_(1)),
    ("the model", lambda c: c.model[0].register_forward_hook(print)),
    ("the model", lambda c: c.model.__setitem__(1, nn.ReLU())),
    ("the gradients without noise", add_unnoised),
    ("the gradients without noise", lambda c: c.model[0].bias.register_hook(print)),
    ("the clip", lambda c: setattr(clipped_sum_of(own(c)), "clipping", Clipping(9.0, 4, 1))),
    ("the optimizer", lambda c: own(c).param_groups[0].update(lr=1.0)),
    ("the optimizer", lambda c: setattr(own(c), "step", own(c).optimizer.step)),
    ("the optimizer", lambda c: c.optimizers.update(default=own(c).optimizer)),
]


@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_train_batch_before_step"])
@pytest.mark.parametrize(("part", "change"), CHANGES)
def test_a_change_to_the_mechanism_is_refused(hook, part, change):
    learner = make_learner({})
    learner.model.register_buffer("offset", torch.zeros(1))
    with pytest.raises(InputError, match=f"Mine.{hook}: it changed {part},"):
        fit(learner, Mine(**{hook: change}))


def test_swapping_the_learners_optimizer_is_refused():
    learner = make_learner({})
    swap = Mine(on_epoch_end=lambda c: setattr(learner, "optimizer", own(c).optimizer))
    with pytest.raises(InputError, match="it changed the"):
        fit(learner, swap)


def test_a_hook_that_reaches_for_the_batch_is_told_why_there_is_none():
    with pytest.raises(CallbackError, match="Under privacy a hook sees no training batch"):
        fit(make_learner({}), Mine(on_train_batch_begin=lambda c: c.batch.x.mul_(2)))


def test_a_subclass_of_a_built_in_is_guarded():
    class Resetting(GradientClipping):
        def on_epoch_end(self, context):
            context.model[0].weight.zero_()

    with pytest.raises(InputError, match="it changed the parameters"):
        fit(make_learner({}), Resetting())


@pytest.mark.parametrize(
    "callback",
    [EarlyStopping("train_loss"), KeepBest("train_accuracy"), Scheduler("ReduceLROnPlateau")],
)
def test_nothing_is_decided_by_private_metrics(callback):
    learner = make_learner({})
    with pytest.raises(InputError, match=r"on_fit_begin: .*private"):
        fit(learner, callback)
    assert learner.get_param_tensor().equal(make_learner().get_param_tensor())


def test_fit_keeps_the_refusals_of_fit_epoch():
    learner = make_learner({})
    for dp_noise, message in ((None, "needs dp_noise"), (torch.zeros(67), "fresh noise")):
        with pytest.raises(ValueError, match=message):
            learner.fit(batches(), dp_noise=dp_noise)
    with pytest.raises(ValueError, match="needs a private optimizer"):
        fit(make_learner())
    with pytest.raises(ValueError, match="mixes examples"):
        fit(make_learner({}, nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))))
    learner.lr_scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(learner.optimizer.optimizer)
    with pytest.raises(ValueError, match="plateau"):
        fit(learner)


def test_what_follows_from_noised_values_is_allowed():
    learner = make_learner({})
    mine = Mine(
        on_valid_end=lambda c: c.metrics.update(validation_error=1.0),
        on_epoch_end=lambda c: c.epoch == 2 and c.stop(),
    )
    kit = mine, KeepBest("validation_error"), Scheduler("ExponentialLR", gamma=0.5)
    assert len(fit(learner, *kit, epochs=9)) == 2
    assert (kit[1].best_at, learner.optimizer.param_groups[0]["lr"]) == (1, 0.025)


@pytest.mark.parametrize("one_pass", [True, False])
def test_gradient_clipping_acts_on_the_noised_gradient(one_pass):
    def step(*callbacks):
        learner = make_learner({"one_pass": one_pass}, lr=1.0)
        start = learner.get_param_tensor()
        fit(learner, *callbacks, sizes=[4], epochs=1)
        return start - learner.get_param_tensor()

    noised = step()
    assert noised.norm() > 1
    torch.testing.assert_close(step(GradientClipping(0.5)), 0.5 * noised / noised.norm())
    halving = Mine(
        on_train_batch_before_step=lambda c: [p.grad.div_(2) for p in c.model.parameters()]
    )
    torch.testing.assert_close(step(halving), noised / 2)


@pytest.mark.parametrize("private", [None, {}])
def test_before_step_comes_before_the_optimizers_own_hooks(private):
    learner, (callback, seen) = (
        make_learner(private),
        recorder(hooks=["on_train_batch_before_step"]),
    )
    inner = getattr(learner.optimizer, "optimizer", learner.optimizer)
    inner.register_step_pre_hook(lambda *_: seen.append("own"))
    dp_noise = None if private is None else noise(learner)
    learner.fit(batches([4]), callbacks=[callback], dp_noise=dp_noise)
    learner.fit_epoch(batches([4]), dp_noise=dp_noise)
    assert seen == ["on_train_batch_before_step", "own", "own"]


def test_an_optimizer_that_hides_its_noised_gradient_cannot_be_clipped():
    learner = make_learner({})
    learner.optimizer = Mine(microbatch_step=print)
    with pytest.raises(InputError, match="does not show its noised gradient"):
        fit(learner, GradientClipping())
