import copy
import io
import signal
import sys

import pytest
import torch
from torch import nn

from fedsim.callbacks import CallbackError, Context, EarlyStopping, GradientClipping
from fedsim.errors import InputError
from fedsim.learning.callbacks import progress
from fedsim.learning.callbacks.hooks import Hooks
from fedsim.learning.loops import fit_client
from tests.learning.callbacks.kit import Mine, batches, make_learner, noise, recorder

STEP = ["begin", "after_pred", "after_loss", "after_backward", "before_step", "after_step", "end"]
TRAIN = [f"on_train_batch_{part}" for part in STEP]
VALID = [f"on_valid_batch_{part}" for part in ("begin", "after_pred", "after_loss", "end")]


def test_order_of_hooks_in_fit():
    callback, seen = recorder()
    make_learner().fit(batches(), 2, validation=batches([2, 2, 1]), callbacks=[callback])
    train = ["on_train_begin", *TRAIN * 2, "on_train_end"]
    valid = ["on_valid_begin", *VALID * 3, "on_valid_end"]
    epoch = ["on_epoch_begin", *train, *valid, "on_epoch_end"]
    assert seen == ["on_fit_begin", *epoch * 2, "on_fit_end"]


def test_order_of_hooks_in_evaluate():
    callback, seen = recorder()
    make_learner().evaluate(batches(), callbacks=[callback])
    assert seen == ["on_valid_begin", *VALID * 2, "on_valid_end"]


def test_order_of_hooks_in_predict():
    callback, seen = recorder()
    make_learner().predict(batches(), callbacks=[callback])
    batch = ["on_predict_batch_begin", "on_predict_batch_end"]
    assert seen == ["on_predict_begin", *batch * 2, "on_predict_end"]


def test_hooks_run_without_gradients_and_see_the_mode_and_place():
    def read(hook, c):
        return hook, torch.is_grad_enabled(), c.is_training, c.model.training, c.epoch, c.iteration

    callback, seen = recorder(read)
    make_learner().fit(batches(), 2, validation=batches([2]), callbacks=[callback])
    assert not any(row[1] for row in seen)
    assert [row[2:] for row in seen if row[0].endswith("after_loss")] == [
        row
        for epoch in (1, 2)
        for row in [(True, True, epoch, 1), (True, True, epoch, 2), (False, False, epoch, 1)]
    ]


def test_fit_equals_a_bare_torch_loop():
    learner, data, held_out = make_learner(), batches(), batches([5], seed=1)
    model, weights = copy.deepcopy(learner.model), torch.rand(7)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    clipping = GradientClipping(0.2, norm_type=1)
    history = learner.fit(data, 3, validation=held_out, weights=weights, callbacks=[clipping])
    for epoch, row in enumerate(history, start=1):
        total = right = 0.0
        for x, y, rows in data:
            optimizer.zero_grad()
            losses = nn.functional.cross_entropy(scores := model(x), y, reduction="none")
            (losses * weights[rows]).mean().backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.2, 1) > 0.2
            optimizer.step()
            total += (losses * weights[rows]).sum().item()
            right += (scores.argmax(1) == y).sum().item()
        x, y, _ = held_out[0]
        assert row.pop("train_seconds") > 0 and row.pop("validation_seconds") > 0
        assert row == pytest.approx(
            {
                "epoch": epoch,
                "train_loss": total / 7,
                "train_accuracy": right / 7,
                "validation_loss": nn.functional.cross_entropy(model(x), y).item(),
                "validation_accuracy": (model(x).argmax(1) == y).sum().item() / 5,
            }
        )
    assert len(history) == 3
    torch.testing.assert_close(learner.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_client_gets_what_fit_epoch_gives_bit_for_bit():
    hooked, plain, weights = make_learner(), make_learner(), torch.rand(9)
    epochs = [batches([4, 0, 3, 2], seed) for seed in range(3)]
    callback, seen = recorder(lambda _, c: (c.round, c.client, c.epoch), ["on_epoch_end"])
    hooks = Hooks([callback], Context(hooked.model, round=7, client=2, is_stopping=True))
    loss = fit_client(hooked, map(iter, epochs), weights, hooks)
    everything = [batch for epoch in epochs for batch in epoch]
    assert loss == plain.fit_epoch(everything, weights)[0]
    assert hooked.get_param_tensor().equal(plain.get_param_tensor())
    assert seen == [(7, 2, 1), (7, 2, 2), (7, 2, 3)]


@pytest.mark.parametrize("private", [None, {}, {"one_pass": False}])
def test_fit_gives_what_fit_epoch_gives_bit_for_bit(private):
    hooked, plain, weights = make_learner(private), make_learner(private), torch.rand(9)
    data = batches([4, 0, 3, 2])
    sources = [None if private is None else noise(plain) for _ in range(2)]
    history = hooked.fit(data, 3, weights=weights, dp_noise=sources[0])
    expected = [plain.fit_epoch(data, weights, dp_noise=sources[1]) for _ in range(3)]
    assert [(row["train_loss"], row["train_accuracy"]) for row in history] == expected
    assert hooked.get_param_tensor().equal(plain.get_param_tensor())


@pytest.mark.parametrize("method", ["evaluate", "evaluate_loader", "predict"])
def test_a_hook_may_evaluate_in_the_middle_of_training(method):
    learner = make_learner(model=nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))
    mine = Mine(on_train_batch_end=lambda _: getattr(learner, method)(batches(seed=1)))
    learner.fit(batches([4, 3, 2]), callbacks=[mine])
    assert learner.model[1].num_batches_tracked == 3


def test_frozen_modules_and_the_learners_scheduler_last_all_epochs():
    learner = make_learner()
    learner.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(learner.optimizer, 0.5)
    before = learner.model[0].weight.clone()
    learner.fit(batches(), 3, frozen_modules=iter(["0"]))
    assert learner.model[0].weight.equal(before)
    assert learner.optimizer.param_groups[0]["lr"] == pytest.approx(0.1 / 8)


def test_evaluate_and_predict_use_evaluation_mode_and_put_the_mode_back():
    learner = make_learner(model=nn.Sequential(nn.Dropout(), nn.Linear(4, 3)))
    data = batches()
    x, y, _ = (torch.cat(column) for column in zip(*data, strict=True))
    scores = learner.model[1](x).detach()
    for loader in (data, [batch[:1] for batch in data], [batch[0] for batch in data]):
        torch.testing.assert_close(learner.predict(loader), scores)
    result = learner.evaluate(data)
    assert list(result) == ["loss", "accuracy", "seconds"]
    assert result["loss"] == pytest.approx(nn.functional.cross_entropy(scores, y).item())
    assert learner.model[0].training


def test_predict_joins_nested_outputs():
    class Two(nn.Linear):
        def forward(self, x):
            return {"same": x["a"], "pair": (x["a"] + 1, x["a"].sum(1))}

    x = torch.randn(5, 4)
    joined = make_learner(model=Two(1, 1)).predict([{"a": part} for part in x.split(2)])
    torch.testing.assert_close(joined, {"same": x, "pair": (x + 1, x.sum(1))})


def test_a_stop_ends_the_batch_and_closes_the_epoch():
    callback, seen = recorder()
    stopper = Mine(on_train_batch_after_pred=lambda context: context.stop())
    history = make_learner().fit(batches(), 5, validation=batches(), callbacks=[stopper, callback])
    assert len(history) == seen.count("on_train_batch_end") == 1
    assert seen[-11:] == [*VALID * 2, "on_valid_end", "on_epoch_end", "on_fit_end"]


def test_hooks_can_replace_the_batch_and_the_loss():
    def negate(context):
        context.batch = context.batch._replace(x=-context.batch.x)

    def double(context):
        with torch.enable_grad():
            context.loss = 2 * context.loss

    hooked, plain = make_learner(), make_learner(lr=0.2)
    mine = Mine(on_train_batch_begin=negate, on_train_batch_after_loss=double)
    hooked.fit(batches(), callbacks=[mine])
    plain.fit_epoch([(-x, y) for x, y, _ in batches()])
    torch.testing.assert_close(hooked.get_param_tensor(), plain.get_param_tensor())


@pytest.mark.parametrize(
    ("hook", "change", "message"),
    [
        ("after_loss", lambda c: c.loss.mul_(2), "enable_grad"),
        ("after_loss", lambda c: setattr(c, "loss", c.loss * 2), "enable_grad"),
        ("after_pred", lambda c: c.prediction.mul_(2), "enable_grad"),
        ("begin", lambda c: setattr(c, "batch", c.batch[:2]), "_replace"),
    ],
)
def test_a_change_that_would_be_lost_is_refused(hook, change, message):
    with pytest.raises(InputError, match=message):
        make_learner().fit(batches(), callbacks=[Mine(**{f"on_train_batch_{hook}": change})])


def test_a_failure_names_the_callback_and_hook_and_keeps_its_cause():
    with pytest.raises(CallbackError, match=r"Mine\.on_train_end raised ZeroDivision") as caught:
        make_learner().fit(batches(), callbacks=[Mine(on_train_end=lambda context: 1 / 0)])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("failing_call", "place"),
    [(6, "iteration 2 of epoch 2, in training"), (3, "iteration 1 of epoch 1, in evaluation")],
)
def test_a_metrics_failure_says_when(failing_call, place):
    calls = iter(range(1, 99))
    learner = make_learner(metric=lambda _, y: y * (1 // (next(calls) - failing_call)))
    with pytest.raises(CallbackError, match=place) as caught:
        learner.fit(batches(), 2, validation=batches())
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"callbacks": [EarlyStopping]},
            r"is a class\. Pass an instance, such as EarlyStopping\(\)",
        ),
        ({"callbacks": EarlyStopping()}, "not a list"),
        ({"callbacks": [Mine(on_epoch_ended=print)]}, "Did you mean 'on_epoch_end'"),
        ({"callbacks": [print]}, "has no hooks"),
        ({"callbacks": [Mine(on_fit_end=print, state_dict=dict)]}, "Give it both"),
        ({"epochs": 0}, "epochs: 0"),
        ({"loader": iter(batches()), "epochs": 2}, "loader: an iterator"),
        ({"validation": iter(batches()), "epochs": 2}, "validation: an iterator"),
        ({"loader": torch.zeros(3, 4)}, "does not give batches"),
    ],
)
def test_bad_arguments_train_nothing(arguments, message):
    learner = make_learner()
    with pytest.raises(InputError, match=message):
        learner.fit(**{"loader": batches()} | arguments)
    assert learner.get_param_tensor().equal(make_learner().get_param_tensor())


@pytest.mark.parametrize(("presses", "steps"), [(1, 3), (2, 2)])
def test_ctrl_c_waits_for_the_batch_once_and_ends_cleanly(presses, steps, caplog):
    def press(context):
        for _ in range(presses * (context.epoch == 2)):
            signal.raise_signal(signal.SIGINT)

    callback, seen = recorder()
    mine = Mine(on_train_batch_after_pred=press)
    history = make_learner().fit(batches(), 9, callbacks=[mine, callback])
    assert (len(history), seen.count("on_train_batch_after_step")) == (1, steps)
    assert seen[-1] == "on_fit_end"
    assert "Interrupted in epoch 2" in caplog.text
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_that_also_ends_the_loaders_workers_is_clean(caplog):
    def loader():
        yield from batches()
        signal.raise_signal(signal.SIGINT)
        raise RuntimeError("DataLoader worker exited unexpectedly")

    assert make_learner().fit(loader()) == []
    assert "Interrupted in epoch 1" in caplog.text


def test_progress_gives_the_time_left_or_a_rate(capsys):
    class Endless:
        def __iter__(self):
            return iter(batches())

    make_learner().fit(batches(), 2, verbose=False)
    assert capsys.readouterr() == ("", "")
    for loader, pace in ((batches(), " left"), (Endless(), " batches/s")):
        history = make_learner().fit(loader, 2)
        first, last = capsys.readouterr().err.splitlines()
        assert first.startswith(f"Epoch 1/2  train_loss {history[0]['train_loss']:.4g}")
        assert first.endswith(pace) and "took" in last


def test_a_terminal_gets_a_live_line_that_is_cleared(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_REDRAWS", 0)
    make_learner().predict(batches())
    assert "batch 2  0:00:00 left" in terminal.getvalue()
    assert terminal.getvalue().endswith("\r\x1b[K")


def test_a_callbacks_tensors_go_back_to_the_device_or_the_host_that_they_were_on():
    class Averager:
        def on_epoch_end(self, context): ...

        def state_dict(self):
            return {"count": torch.ones(1), "average": [3, torch.ones(2, device="meta")]}

        def load_state_dict(self, state):
            self.devices = state["count"].device.type, state["average"][1].device.type

    hooks = Hooks([averager := Averager()], Context(nn.Linear(1, 1, device="meta")))
    state = hooks.state_dict()
    state["callbacks"]["Averager"]["average"][1] = torch.ones(2)  # as a file gives it back
    hooks.load_state_dict(state)
    assert averager.devices == ("cpu", "meta")
