"""Callbacks on the server's rounds and on clients."""

import logging

import pandas as pd
import pytest
import torch

from fedsim.callbacks import EarlyStopping, GradientClipping
from tests.support import datasets, small_mlp

DOUBLE = {"model": lambda: small_mlp().double()}
# The rate is so high that the validation loss soon gets worse.
RESTLESS = {"data.validation_fraction": 0.3, "server.evaluate_every": 1, "client.optimizer.lr": 3.0}


def private(level):
    return {"privacy": {"level": level, "noise_multiplier": 1.0}}


def recorder(hooks, describe):
    """Its record is on the class, so that clients' copies share it."""

    def method(hook):
        return lambda self, context: self.seen.append((hook, *describe(context)))

    return type("Recorder", (), {"seen": [], **{hook: method(hook) for hook in hooks}})()


def test_the_order_of_the_servers_hooks(quick):
    hooks = ["on_fit_begin", "on_round_begin", "on_round_end", "on_fit_end"]
    watcher = recorder(hooks, lambda c: (c.round, c.metrics.get("train_loss")))
    first, second = quick({"rounds": 2}, callbacks=[watcher]).rounds.train_loss
    assert watcher.seen == [
        ("on_fit_begin", 0, None),
        *[("on_round_begin", 1, None), ("on_round_end", 1, first)],
        *[("on_round_begin", 2, None), ("on_round_end", 2, second)],
        ("on_fit_end", 2, second),
    ]


def test_a_clients_hooks_see_its_epochs_and_change_nothing(quick, caplog):
    watcher = recorder(
        ["on_train_batch_end"], lambda c: (c.round, c.client, c.epoch, len(c.batch.y))
    )
    settings = {"rounds": 1, "client.steps": 4, "data.test_fraction": 0.0}
    with caplog.at_level(logging.INFO):
        run = quick(settings, clients=datasets([9, 4]), client_callbacks=[watcher])
    assert "loop engine" in caplog.text and "(Recorder)" in caplog.text
    assert [entry[1:] for entry in watcher.seen] == [
        *[(1, 0, 1, 4), (1, 0, 1, 4), (1, 0, 1, 1), (1, 0, 2, 4)],
        *[(1, 1, epoch, 4) for epoch in (1, 2, 3, 4)],
    ]
    plain = quick(settings | {"engine": "loop"}, clients=datasets([9, 4]), out="plain")
    torch.testing.assert_close(run.state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_gradient_clipping_keeps_the_batched_engine_and_equals_the_hook(quick):
    class AsAHook(GradientClipping):
        pass

    run = quick({"client.callbacks": [{"name": "GradientClipping", "max_norm": 0.1}]}, **DOUBLE)
    hooked = quick(client_callbacks=[AsAHook(0.1)], out="hooked", **DOUBLE)
    assert (run.summary["engine"], hooked.summary["engine"]) == ("batched", "loop")
    torch.testing.assert_close(run.state_dict(), hooked.state_dict(), atol=1e-12, rtol=0)


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_under_privacy_it_clips_the_noised_gradient(quick, engine):
    settings = private("sample") | {"privacy.noise_multiplier": 100.0, "client.steps": 1}
    arguments = {"clients": datasets([20]), "client_callbacks": [GradientClipping(0.5)]}
    rounds = quick(settings | {"engine": engine}, **arguments).rounds
    assert rounds.pseudo_gradient_norm.tolist() == pytest.approx([0.05 * 0.5] * 6, rel=1e-4)


def test_early_stopping_and_keeping_the_best(quick):
    callbacks = [{"name": "EarlyStopping", "patience": 3}, "KeepBest"]
    run = quick(RESTLESS | {"rounds": 100, "server.callbacks": callbacks})
    losses = run.rounds.validation_loss
    assert len(losses) == losses.argmin() + 1 + 3 < 100
    assert run.summary["validation_loss"] == losses.min()
    assert run.summary["kept_round"] == losses.argmin() + 1
    assert "callback stopped" in run.summary["message"]
    again = quick(RESTLESS | {"rounds": 200, "server.callbacks": callbacks}, resume=True)
    assert (len(again.rounds), again.summary["validation_loss"]) == (len(losses), losses.min())


def test_a_resumed_run_has_every_callbacks_state(quick):
    halving = {"name": "Scheduler", "scheduler": "ExponentialLR", "gamma": 0.7}
    settings = RESTLESS | {
        **{"server.optimizer": "sgd", "server.callbacks": [halving, "KeepBest", "CSVLog"]},
        **{"client.callbacks": [halving, "CSVLog"], "server.clients_per_round": 3},
    }
    whole = quick(settings, out="whole")
    quick(settings | {"rounds": 3})
    resumed = quick(settings, resume=True)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert resumed.rounds.train_loss.equals(whole.rounds.train_loss)
    logs = sorted(path.relative_to(whole.path) for path in whole.path.glob("log/*.csv"))
    assert len(logs) == 5
    for log in ["log.csv", *logs]:
        assert pd.read_csv(resumed.path / log).loss.equals(pd.read_csv(whole.path / log).loss)


def test_what_a_servers_hook_does_to_the_model_holds(quick):
    class Pruning:
        def on_round_end(self, context):
            context.model[0].weight[:, 0] = 0

    assert not quick(callbacks=[Pruning()]).state_dict()["0.weight"][:, 0].any()


def test_a_failing_hook_ends_the_run_by_name(quick):
    failing = recorder(["on_round_end"], lambda context: [1 / (context.round - 2)])
    with pytest.raises(RuntimeError, match=r"Recorder\.on_round_end raised"):
        quick(callbacks=[failing])


@pytest.mark.parametrize(("test", "splits"), [(None, set()), (datasets([9])[0], {"test"})])
def test_under_privacy_the_servers_hooks_see_only_what_epsilon_covers(quick, test, splits):
    watcher = recorder(["on_round_end"], lambda context: [set(context.metrics)])
    quick(private("client") | RESTLESS | {"rounds": 1}, callbacks=[watcher], test=test)
    seen = watcher.seen[0][1] - {"round", "epsilon", "pseudo_gradient_norm", "clip"}
    assert {name.partition("_")[0] for name in seen} == splits


def test_a_public_set_may_pick_the_model_unless_clients_have_their_own(quick):
    arguments = {"callbacks": [EarlyStopping("test_loss")], "test": datasets([9])[0]}
    assert quick(private("sample"), **arguments).summary["epsilon"] > 0
    with pytest.raises(ValueError, match="Epsilon does not cover it"):
        quick(private("client") | {"client.method": "FineTune"}, out="tuned", **arguments)


def watching(monitor):
    return [{"name": "KeepBest", "monitor": monitor}]


SCHEDULER = [{"name": "Scheduler", "scheduler": "StepLR", "step_size": 1}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"server.callbacks": ["EarlyStop"]}, "Did you mean 'EarlyStopping'"),
        ({"server.callbacks": [{"name": "KeepBest", "patience": 1}]}, "no such option"),
        ({"server.callbacks": ["KeepBest"]}, "data.validation_fraction"),
        ({"server.callbacks": watching("tst_loss")}, "Did you mean 'test_loss'"),
        ({"server.callbacks": ["GradientClipping"]}, "would never be called"),
        ({"server.callbacks": SCHEDULER}, "needs server.optimizer"),
        ({"client.callbacks": SCHEDULER, "client.schedule": "cosine"}, "both set the rate"),
        ({"server.callbacks": watching("test_loss"), "client.method": "FedPer"}, "has its own"),
        ({"client.callbacks": ["CSVLog"], "client.method": "FedEM"}, "share each one's state"),
        ({"client.callbacks": SCHEDULER, "client.method": "SCAFFOLD"}, "must know the rate"),
        ({"client.callbacks": [SCHEDULER[0] | {"step_on": "on_round_end"}]}, "never calls"),
        ({"client.callbacks": [{"name": "StatisticsMonitor", "layers": ["9"]}]}, "no layer '9'"),
        ({"server.callbacks": [{"name": "CSVLog", "path": "summary.json"}]}, "writes summary.json"),
        ({"client.callbacks": ["KeepBest"]}, "only 'train_loss'"),
        ({"client.callbacks": ["CSVLog"], "engine": "batched"}, "one client at a time"),
        (private("sample") | {"client.callbacks": ["CSVLog"]}, "Only GradientClipping"),
        (private("local") | RESTLESS | {"server.callbacks": ["KeepBest"]}, "separate, public"),
        (private("client") | {"server.callbacks": watching("train_loss")}, "separate, public"),
    ],
)
def test_refusals_come_before_any_training(quick, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        quick(settings)
    assert not (tmp_path / "run").exists()
