import copy
import io
import math
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from fedsim import callbacks
from fedsim.callbacks import (
    BUILT_IN,
    Context,
    CSVLog,
    EarlyStopping,
    KeepBest,
    Scheduler,
    StatisticsMonitor,
    TensorBoard,
)
from fedsim.errors import InputError
from fedsim.learning.callbacks.hooks import Hooks
from fedsim.learning.loops import fit_client
from tests.learning.callbacks.kit import Mine, batches, make_learner, recorder


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def serve(callback, losses, folder=None, state=None, first=1):
    """A server's calls. The weight is the round's number. Returns it, and each round's state."""
    context = Context(nn.Linear(1, 1), folder=folder)
    hooks, states = Hooks([callback], context), []
    if state:
        hooks.load_state_dict(through_a_file(state))
    hooks.call("on_fit_begin")
    for number, loss in enumerate(losses[first - 1 :], start=first):
        if context.is_stopping:
            break
        nn.init.constant_(context.model.weight, number)
        context.round = number
        context.metrics = {
            "round": number,
            "train_loss": 9.0,
            "epsilon": number / 2,
            "validation_loss": loss,
            "validation_accuracy": loss and 1 / loss,
            "test_loss": None,
        }
        hooks.call("on_round_end")
        states.append(hooks.state_dict())
    hooks.call("on_fit_end")
    return context.model.weight.item(), states


def visit(callback, round, client=0, state=None, folder=None):
    """A client's round of two epochs. Returns its state, and the rate of each step."""
    learner = make_learner()
    spy, rates = rate_recorder()
    context = Context(learner.model, round=round, client=client, folder=folder)
    hooks = Hooks([copy.deepcopy(callback), spy], context)
    if state:
        hooks.load_state_dict(through_a_file(state))
    fit_client(learner, [batches([4])] * 2, None, hooks)
    return hooks.state_dict(), rates


def rate_recorder():
    def read(_, context):
        return context.optimizers["default"].param_groups[0]["lr"]

    return recorder(read, ["on_train_batch_before_step"])


def test_the_registry_holds_the_public_callbacks():
    names = set(callbacks.__all__) - {"Context", "CallbackError"}
    assert {name: getattr(callbacks, name) for name in names} == BUILT_IN


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("EarlyStopping", {"patience": 0}, "patience"),
        ("EarlyStopping", {"patience": True}, "patience"),
        ("EarlyStopping", {"min_delta": -1}, "min_delta"),
        ("EarlyStopping", {"mode": "up"}, "mode"),
        ("KeepBest", {"monitor": "validation_luck"}, "should fall or rise"),
        ("KeepBest", {"monitor": 3}, "monitor"),
        ("GradientClipping", {"max_norm": math.nan}, "max_norm"),
        ("GradientClipping", {"norm_type": "2"}, "norm_type"),
        ("CSVLog", {"path": ""}, "path"),
        ("StatisticsMonitor", {"layers": "fc1"}, "layers"),
        ("Scheduler", {"scheduler": "StepLr"}, "Did you mean 'StepLR'"),
        ("Scheduler", {"scheduler": "StepLR"}, "step_size"),
        ("Scheduler", {"scheduler": "StepLR", "stepsize": 2}, "Did you mean 'step_size'"),
        ("Scheduler", {"scheduler": "ExponentialLR", "gamma": "x"}, "refuses its options"),
        ("Scheduler", {"scheduler": lr_scheduler.StepLR}, "step_size"),
        ("Scheduler", {"scheduler": "LinearLR", "step_on": "on_epoch"}, "step_on"),
    ],
)
def test_options_are_checked_at_once(name, options, message):
    with pytest.raises(InputError, match=message):
        BUILT_IN[name](**options)


# Following a metric

LOSSES = [None, 5.0, 4.0, None, 4.5, 3.0, None, 3.0, math.nan, 1.0]


@pytest.mark.parametrize(
    ("options", "last"),
    [
        ({"patience": 1}, 5),
        ({"patience": 2}, 9),
        ({"patience": 3}, 10),
        ({"patience": 2, "min_delta": 1}, 5),
        ({"patience": 2, "monitor": "validation_accuracy"}, 9),
        ({"patience": 1, "mode": "max"}, 3),
    ],
)
def test_patience_counts_scored_rounds(options, last):
    assert serve(EarlyStopping(**options), LOSSES)[0] == last


def test_a_resumed_server_stops_and_keeps_as_an_unbroken_one():
    stopped = serve(EarlyStopping(patience=2), LOSSES)[1]
    best, kept = serve(KeepBest(), LOSSES[:9])
    assert best == 6
    for done in range(1, 10):
        rest = serve(EarlyStopping(patience=2), LOSSES, state=stopped[done - 1], first=done + 1)[1]
        assert rest == stopped[done:]
        assert serve(KeepBest(), LOSSES[:9], state=kept[done - 1], first=done + 1)[0] == 6


def test_by_epoch_the_best_model_comes_back_with_its_buffers():
    stopping, keeping = EarlyStopping(patience=2), KeepBest()
    for values in ([3.0, 1.0, 2.0, 2.0], [9.0, 8.0, 8.5, 8.5]):  # a new Learner starts afresh
        learner = make_learner(model=nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))
        script = Mine(
            on_train_end=lambda c, v=values: c.metrics.update(validation_loss=v[c.epoch - 1])
        )
        spy, models = recorder(lambda _, c: copy.deepcopy(c.model.state_dict()), ["on_epoch_end"])
        history = learner.fit(batches(), 9, callbacks=[script, stopping, keeping, spy])
        assert (len(history), keeping.best, keeping.best_at) == (4, values[1], 2)
        torch.testing.assert_close(learner.model.state_dict(), models[1], rtol=0, atol=0)


def test_a_client_keeps_no_model_between_rounds():
    assert visit(KeepBest("train_loss"), 1)[0]["callbacks"]["KeepBest"]["kept"] == {}


def test_a_metric_that_does_not_exist_is_an_error():
    with pytest.raises(InputError, match=r"EarlyStopping\.on_epoch_end: .* Give validation data"):
        make_learner().fit(batches(), callbacks=[EarlyStopping()])
    with pytest.raises(InputError, match="Did you mean 'validation_accuracy'"):
        serve(KeepBest("validation_acc"), LOSSES)
    with pytest.raises(InputError, match="no metric 'test_loss'"):
        serve(KeepBest("test_loss"), LOSSES)


# Schedules


@pytest.mark.parametrize("form", ["name", "class", "function", "instance"])
def test_each_form_of_scheduler_steps_on_its_hook(form):
    learner, (spy, rates) = make_learner(), rate_recorder()
    scheduler, options = {
        "name": ("ExponentialLR", {"gamma": 0.5}),
        "class": (lr_scheduler.ExponentialLR, {"gamma": 0.5}),
        "function": (lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5), {}),
        "instance": (lr_scheduler.ExponentialLR(learner.optimizer, 0.5), {}),
    }[form]
    callback = Scheduler(scheduler, step_on="on_train_batch_end", **options)
    for _ in range(2):
        learner.fit(batches(), callbacks=[callback, spy])
    assert rates == pytest.approx([0.1, 0.05, 0.025, 0.0125])


@pytest.mark.parametrize("key", ["train_loss", "validation_loss"])
def test_a_plateau_scheduler_gets_the_loss(key):
    callback = Scheduler("ReduceLROnPlateau")
    validation = batches(seed=1) if key == "validation_loss" else None
    history = make_learner().fit(batches(), validation=validation, callbacks=[callback])
    assert callback.scheduler.best == history[0][key]


def test_a_scheduler_finds_its_optimizer_by_name():
    learner, other = make_learner(), torch.optim.SGD([torch.zeros(1)], lr=1.0)
    adding = Mine(
        on_fit_begin=lambda context: context.optimizers.update(critic=other),
        on_train_end=lambda _: other.step(),
    )
    halving = Scheduler("ExponentialLR", optimizer="critic", gamma=0.5)
    with pytest.raises(InputError, match="no optimizer 'critic'"):
        learner.fit(batches(), callbacks=[halving])
    with pytest.raises(InputError, match="another optimizer"):
        learner.fit(batches(), callbacks=[Scheduler(lr_scheduler.StepLR(other, 1))])
    with pytest.raises(InputError, match="Wrap it"):
        learner.fit(batches(), callbacks=[lr_scheduler.StepLR(other, 1)])
    learner.fit(batches(), 2, callbacks=[adding, halving])
    assert [o.param_groups[0]["lr"] for o in (other, learner.optimizer)] == [0.25, 0.1]


SCHEDULES = [
    ("MultiStepLR", {"milestones": [1, 4]}),
    ("CosineAnnealingLR", {"T_max": 8}),
    ("LinearLR", {}),
    ("OneCycleLR", {"max_lr": [0.5], "total_steps": 8}),
]


@pytest.mark.parametrize(("name", "options"), SCHEDULES)
def test_a_clients_schedule_goes_on_over_fresh_optimizers(name, options):
    optimizer, expected = make_learner().optimizer, []
    reference = getattr(lr_scheduler, name)(optimizer, **options)
    for _ in range(6):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        reference.step()
    state, rates = None, []
    for round in (1, 2, 3):
        state, more = visit(Scheduler(name, **options), round, state=state)
        rates += more
    assert rates == expected


# State


@pytest.mark.parametrize(("name", "options"), SCHEDULES)
def test_a_learner_resumes_from_its_checkpoint_exactly(name, options, tmp_path):
    def fit(learner, epochs, *more):
        stopping = EarlyStopping("train_loss", patience=4, mode="max")
        kit = [Scheduler(name, **options), stopping, CSVLog(tmp_path / "log.csv"), *more]
        return learner.fit(batches(), epochs, callbacks=kit)

    whole, resumed = make_learner(), make_learner()
    saving = Mine(on_epoch_end=lambda c: whole.save_checkpoint(tmp_path / f"{c.epoch}.pt"))
    history = fit(whole, 7, saving)
    resumed.load_checkpoint(tmp_path / "2.pt")
    with pytest.raises(InputError):  # which must not use up the loaded state
        fit(resumed, 5, StatisticsMonitor(layers=["absent"]))
    assert [row["epoch"] for row in fit(resumed, 5)] == [3, 4, 5]
    assert resumed.get_param_tensor().equal(whole.get_param_tensor())
    log = pd.read_csv(tmp_path / "log.csv", dtype=str)
    assert log.loss.tolist() == [str(row["train_loss"]) for row in history]
    resumed.load_checkpoint(tmp_path / "5.pt")
    assert fit(resumed, 5) == []


def test_state_that_finds_no_callback_is_not_dropped_in_silence(tmp_path, caplog):
    learner = make_learner()
    learner.fit(batches(), callbacks=[KeepBest("train_loss")])
    learner.save_checkpoint(tmp_path / "saved.pt")
    learner.load_checkpoint(tmp_path / "saved.pt")
    learner.fit(batches())
    assert "'KeepBest', which this fit lacks" in caplog.text
    with pytest.raises(InputError, match="same callbacks"):
        serve(KeepBest(), LOSSES, state=serve(EarlyStopping(), LOSSES)[1][0])


def test_state_is_a_plain_copy():
    own = {"count": np.int64(2), "sums": [torch.zeros(1)]}
    mine = Mine(on_fit_end=print, state_dict=lambda: own, load_state_dict=print)
    hooks = Hooks([mine, mine], Context(nn.Linear(1, 1)))
    state = hooks.state_dict()
    own["sums"][0] += 1
    assert through_a_file(state)["callbacks"]["Mine 2"] == {"count": 2, "sums": [0]}
    own["array"] = np.zeros(2)
    with pytest.raises(InputError, match=r"Mine\.state_dict: a ndarray cannot be saved"):
        hooks.state_dict()


# Files


def test_the_log_has_a_row_for_each_set_and_takes_new_columns(tmp_path):
    note = Mine(on_epoch_end=lambda c: c.epoch == 2 and c.metrics.update(note="=1+1"))
    kit = [note, CSVLog(tmp_path / "log.csv")]
    history = make_learner().fit(batches(), 3, validation=batches(seed=1), callbacks=kit)
    log = pd.read_csv(tmp_path / "log.csv")
    assert list(log) == ["epoch", "set", "loss", "accuracy", "seconds", "note"]
    assert log.epoch.tolist() == [1, 1, 2, 2, 3, 3]
    for row in log.itertuples():
        assert row.loss == pytest.approx(history[row.epoch - 1][f"{row.set}_loss"])
    assert log.note.dropna().tolist() == ["'=1+1"] * 2


@pytest.mark.parametrize("text", ["=1+1", " =1", "'quoted", "one\rtwo", "one\ntwo", "plain"])
def test_text_in_the_log_is_no_formula_and_can_be_read_back(text, tmp_path):
    # The new column in each epoch has the earlier rows read and written again.
    note = Mine(on_epoch_end=lambda c: c.metrics.update({"note": text, f"new{c.epoch}": -1}))
    make_learner().fit(batches(), 2, callbacks=[note, CSVLog(tmp_path / "log.csv")])
    log = pd.read_csv(tmp_path / "log.csv")
    assert log.note.tolist() == [text if text[0].isalpha() else f"'{text}"] * 2
    assert log.new2.tolist()[1] == -1


def test_the_servers_log_survives_a_torn_line_and_a_replay(tmp_path):
    serve(CSVLog(), [None, 4.0, 2.0], tmp_path)
    whole = (tmp_path / "log.csv").read_text()
    assert whole.splitlines()[:4] == [
        "round,set,loss,accuracy,epsilon",
        "1,train,9.0,,0.5",
        "2,train,9.0,,1.0",
        "2,validation,4.0,0.25,1.0",
    ]
    (tmp_path / "log.csv").write_text(whole + "1")
    serve(CSVLog(), [None, 4.0, 2.0], tmp_path, first=3)
    assert (tmp_path / "log.csv").read_text() == whole


@pytest.mark.parametrize("callback", [CSVLog("out.csv"), StatisticsMonitor("out.csv")])
def test_clients_write_apart_and_a_replayed_round_once(callback, tmp_path):
    for round, client in [(1, 0), (1, 5), (2, 0), (10, 0), (2, 0)]:
        visit(callback, round, client, folder=tmp_path)
    tables = [pd.read_csv(tmp_path / "out" / f"client-{client}.csv") for client in (0, 5)]
    places = [table[["round", "epoch"]].to_numpy().tolist() for table in tables]
    assert places == [[[1, 1], [1, 2], [2, 1], [2, 2]], [[1, 1], [1, 2]]]


def test_a_log_never_replaces_another_file(tmp_path):
    (tmp_path / "data.csv").write_text("age,income\n")
    with pytest.raises(InputError, match="holds something else"):
        serve(CSVLog("data.csv"), LOSSES, tmp_path)
    assert (tmp_path / "data.csv").read_text() == "age,income\n"
    with pytest.raises(InputError, match=r"writes statistics\.csv itself"):
        serve(StatisticsMonitor("statistics.csv"), LOSSES, tmp_path)


def test_the_monitor_measures_by_epoch_and_by_round(tmp_path):
    learner = make_learner()
    learner.fit(batches(), 2, callbacks=[StatisticsMonitor(tmp_path / "own.csv", layers=["2"])])
    table, weight = pd.read_csv(tmp_path / "own.csv", index_col="epoch"), learner.model[2].weight
    assert {key.split("/")[1] for key in table} == {"2"}
    assert table.loc[2, "model/2/W/data/max"] == pytest.approx(weight.max().item())
    assert table.loc[2, "model/2/W/grad/std"] == pytest.approx(weight.grad.numpy().std())
    serve(StatisticsMonitor(), LOSSES[:3], tmp_path)
    assert pd.read_csv(tmp_path / "monitor.csv")["model/*/W/data/mean"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("layers", [None, ["2"]])
def test_the_monitors_keys_start_with_the_learners_name(layers, tmp_path):
    learner = make_learner()
    learner.model_name = "teacher"
    learner.fit(batches(), callbacks=[StatisticsMonitor(tmp_path / "own.csv", layers)])
    row = pd.read_csv(tmp_path / "own.csv").iloc[0]
    assert row["teacher/2/W/data/max"] == pytest.approx(learner.model[2].weight.max().item())


def scalars(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [
        (event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(tag)
    ]


def test_tensorboard_reads_what_was_written(tmp_path):
    pytest.importorskip("tensorboard", reason="needs the extra called tensorboard")
    learner = make_learner()
    kit = [TensorBoard(tmp_path / "lone"), StatisticsMonitor(tmp_path / "monitor.csv")]
    history = learner.fit(batches(), 2, callbacks=kit)
    expected = [(row["epoch"], pytest.approx(row["train_loss"])) for row in history]
    assert scalars(tmp_path / "lone", "loss/train") == expected
    largest = learner.model[0].bias.max().item()
    assert scalars(tmp_path / "lone", "model/0/b/data/max")[-1] == (2, largest)

    serve(TensorBoard(), [None, 4.0, 3.0], tmp_path)
    serve(TensorBoard(), [None, 4.0, 2.0], tmp_path, first=3)
    assert scalars(tmp_path / "tensorboard", "loss/validation") == [(2, 4.0), (3, 2.0)]

    state, _ = visit(TensorBoard(), 1, client=4, folder=tmp_path)
    visit(TensorBoard(), 6, client=4, state=state, folder=tmp_path)
    steps = [step for step, _ in scalars(tmp_path / "tensorboard/client-4", "loss/train")]
    assert sorted(steps) == [1, 2, 3, 4]


def test_tensorboard_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match="pip install tensorboard"):
        TensorBoard()
