"""Each strategy through a real round, against formulas worked in numpy."""

import random

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import strategy as flower
from torch import nn

from fedsim.clients.engine import DenseChange, Updates
from fedsim.errors import InputError, RunError
from fedsim.rounds import strategies
from fedsim.rounds.messages import standalone_flower
from fedsim.rounds.shortcuts import find_shortcut
from fedsim.rounds.transforms import each_chunk
from tests.rounds.rig import Rig, with_batch_norm
from tests.support import CLASSES

MEAN_ONLY = {
    "FedAvg": {},
    "FedAvgM": {"server_momentum": 0.9, "server_learning_rate": 0.5},
    "FedProx": {"proximal_mu": 0.5},
    "FedAdam": {"eta": 0.01},
    "FedYogi": {},
    "FedAdagrad": {},
}


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("name", MEAN_ONLY)
def test_a_merged_reply_gives_the_model_of_one_reply_per_client(name, engine):
    merged, separate = (
        Rig(name, MEAN_ONLY[name], engine=engine, merge=merge, factory=with_batch_norm)
        for merge in (True, False)
    )
    assert merged.adapter.needs_only_mean
    for rig in (merged, separate):
        rig.play(3)
    assert (merged.adapter.replies, separate.adapter.replies) == (1, 7)
    torch.testing.assert_close(merged.state_dict(), separate.state_dict(), atol=1e-10, rtol=0)


def krum_order(updates, hostile):
    distances = np.sort(((updates[:, None] - updates[None]) ** 2).sum(-1))
    return np.argsort(distances[:, 1 : len(updates) - hostile - 1].sum(1))


def bulyan(updates, hostile):
    chosen = updates[krum_order(updates, hostile)[: len(updates) - 2 * hostile]]
    nearest = np.argsort(abs(chosen - np.median(chosen, 0)), 0)[: len(chosen) - 2 * hostile]
    return np.take_along_axis(chosen, nearest, 0).mean(0)


def q_fedavg(updates, losses, q, lr):
    curvature = q * losses ** (q - 1) * ((updates / lr) ** 2).sum(1) + losses**q / lr
    return losses**q @ (updates / lr) / curvature.sum()


def first_adaptive_step(mean, eta, beta_1, share_of_square):
    return eta * (1 - beta_1) * mean / (np.sqrt(share_of_square * mean**2) + 1e-3)


@pytest.mark.parametrize("name", strategies.BUILT_IN)
def test_the_first_step_and_the_pseudo_gradient(name):
    hostile = {"num_malicious_nodes": 1}
    options = MEAN_ONLY | {
        "Krum": hostile,
        "MultiKrum": hostile | {"num_nodes_to_select": 3},
        "Bulyan": hostile,
        "QFedAvg": {"q": 2.0},
    }
    rig = Rig(name, options.get(name, {}))
    updates, losses = rig.client_results(mu=0.5 * (name == "FedProx"))
    sizes = rig.data.sizes
    mean, best = np.average(updates, 0, sizes), krum_order(updates, 1)
    adam_correction = np.sqrt(1 - 0.99**2) / (1 - 0.9**2)
    expected = {
        "FedAvg": mean,
        "FedProx": mean,
        "FedAvgM": 0.5 * mean,
        "FedAdam": first_adaptive_step(mean, 0.01 * adam_correction, 0.9, 0.01),
        "FedYogi": first_adaptive_step(mean, 0.01, 0.9, 0.01),
        "FedAdagrad": first_adaptive_step(mean, 0.1, 0, 1),
        "QFedAvg": q_fedavg(updates, losses, 2.0, rig.recipe.optimizer.lr),
        "FedMedian": np.median(updates, 0),
        "FedTrimmedAvg": np.sort(updates, 0)[1:-1].mean(0),
        "Krum": updates[best[0]],
        "MultiKrum": np.average(updates[best[:3]], 0, sizes[best[:3]]),
        "Bulyan": bulyan(updates, 1),
    }
    assert expected.keys() == strategies.BUILT_IN.keys()
    start = rig.server.state.parameters
    (outcome,) = rig.play(1)
    learner = rig.server.learner
    np.testing.assert_allclose(learner.get_param_tensor() - start, expected[name], atol=1e-10)
    np.testing.assert_allclose(learner.get_grad_tensor(), -mean, atol=1e-12)
    assert outcome.train_loss == pytest.approx(np.average(losses, weights=sizes))


def test_krum_picks_rightly_when_updates_are_tiny_beside_the_weights():
    def large_weights():
        model = nn.Linear(6, CLASSES)
        model.register_parameter("ballast", nn.Parameter(torch.full((1000,), 100.0)))
        return model

    rig = Rig("Krum", factory=large_weights, dtype=torch.float32)
    updates, _ = rig.client_results()
    start, best = rig.server.state.parameters, krum_order(updates, 0)[0]
    assert best != 0  # which is where ties would land
    rig.play(1)
    np.testing.assert_allclose(rig.server.state.parameters - start, updates[best], atol=1e-6)


def test_fedprox_without_its_term_is_fedavg():
    plain, proximal = Rig("FedAvg"), Rig("FedProx")
    plain.play(2), proximal.play(2)
    assert torch.equal(plain.server.state.parameters, proximal.server.state.parameters)


def test_buffers_are_averaged_keep_their_type_and_miss_the_server_optimiser():
    adam = Rig("FedAdam", {"eta": 5.0}, factory=with_batch_norm, dtype=torch.float32)
    results = adam.raw_results()
    adam.play(1)
    state, sizes = adam.state_dict(), adam.data.sizes
    variance = np.average([results[c]["1.running_var"] for c in range(7)], 0, sizes)
    np.testing.assert_allclose(state["1.running_var"], variance, rtol=1e-6)
    steps = np.average([results[c]["1.num_batches_tracked"] for c in range(7)], 0, sizes)
    assert state["1.num_batches_tracked"] == round(steps)
    assert state["1.num_batches_tracked"].dtype == torch.int64
    assert adam.server.state.parameters.dtype == torch.float32


def test_a_subclass_or_a_custom_function_gets_every_reply():
    class Mine(flower.FedAvg):
        pass

    assert not strategies.needs_only_mean(Mine())
    assert not strategies.needs_only_mean(flower.FedAvg(train_metrics_aggr_fn=print))
    assert not strategies.needs_only_mean(flower.FedMedian())


def test_a_strategy_may_give_each_client_its_own_rate():
    class OnlyClientTwo(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            for node in grid.get_node_ids():
                config = ConfigRecord({"lr": 0.1 if node == 2 else 0.0})
                yield Message(RecordDict({"a": arrays, "c": config}), node, MessageType.TRAIN)

    rig = Rig(OnlyClientTwo)
    updates, _ = rig.client_results()
    start = rig.server.state.parameters
    rig.play(1)
    share = rig.data.sizes[2] / rig.data.sizes.sum()
    np.testing.assert_allclose(rig.server.state.parameters - start, share * updates[2], atol=1e-12)


def test_flowers_own_sampling_repeats_with_the_seed():
    def picks():
        return [o.clients for o in Rig(lambda: flower.FedAvg(fraction_train=0.5)).play(4)]

    first = picks()
    assert first == picks()
    assert len({tuple(clients) for clients in first}) > 1


def test_a_strategy_that_returns_another_shape_is_named():
    class Wrong(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            return ArrayRecord({"w": Array(np.zeros(3))}), None

    with pytest.raises(RunError, match=r"Wrong failed in round 1: .*shape"):
        Rig(Wrong).play(1)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("FedAdam", {"etta": 1}, "Did you mean 'eta'"),
        ("FedAdam", {"beta_1": 1.0}, r"strategy\.beta_1: should be less than 1"),
        ("FedAvg", {"fraction_train": 0.1}, "clients_per_round"),
        ("Bulyan", {"num_malicious_nodes": 2}, "needs 11 clients"),
        ("MultiKrum", {"num_nodes_to_select": 8}, "needs 8 clients"),
        (lambda: flower.FedAvg(min_train_nodes=9), {}, "min_train_nodes"),
        (lambda: "FedAvg", {}, "Message API"),
    ],
)
def test_bad_strategies_are_refused_at_once(name, options, message):
    with pytest.raises(InputError, match=message):
        Rig(name, options)


def test_flowers_private_identity_is_lent_only_where_it_is_missing(monkeypatch):
    from flwr.supercore.task_identity import TaskIdentity

    monkeypatch.setattr(TaskIdentity, "_run_id", 77)
    with standalone_flower():
        assert Message(RecordDict(), 5, MessageType.TRAIN).metadata.run_id == 77
    with pytest.raises(RuntimeError, match="not set"):
        Message(RecordDict(), 5, MessageType.TRAIN)


@pytest.mark.parametrize("cohort", [1, 2, 5, 6])
@pytest.mark.parametrize("name", ["FedAvg", "FedProx", "FedMedian", "FedTrimmedAvg"])
def test_a_shortcut_gives_the_model_and_draws_of_flowers_own_class(name, cohort):
    def play(has_shortcut):
        rig, draws = Rig(name, MEAN_ONLY.get(name), engine="loop", cohort=cohort), []
        if not has_shortcut:
            rig.adapter.flower.train_metrics_aggr_fn = lambda *_: None
        assert bool(find_shortcut(rig.adapter.flower)) == has_shortcut
        rig.server.backend.transforms = [lambda _, each: draws.append(random.random()) or each]
        rig.data.examples.x[rig.data.rows_of(1)[0]] = torch.nan
        rig.play(3)
        return rig.server.state.parameters, draws

    torch.testing.assert_close(play(True), play(False), atol=1e-14, rtol=0)


def test_a_shortcut_heeds_options_that_change_or_make_no_sense():
    rig = Rig()
    (first,), rig.adapter.flower.fraction_train = rig.play(1), 0.5
    assert [len(each.clients) for each in (first, *rig.play(1, first=2))] == [7, 3]
    with pytest.raises(RunError, match="neither may be negative"):
        Rig(lambda: flower.FedProx(proximal_mu=-1.0)).play(1)


def test_huge_updates_of_either_sign_do_not_stop_the_median():
    def extreme(updates):
        size = {0: 3e38, 1: -3e38}.get(updates.clients[0])
        rows = torch.full_like(updates.rows(), size) if size else updates.rows()
        return Updates(updates.clients, [DenseChange(rows)], {}, updates.losses)

    rig = Rig("FedMedian", engine="loop", dtype=torch.float32)
    rig.server.backend.transforms = [lambda _, each: each_chunk(extreme, each)]
    assert rig.play(1)[0].failed == 0
    assert rig.server.state.parameters.abs().max() < 10


def test_a_start_that_is_not_finite_fails_only_its_own_client():
    class Careless(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            bad = ArrayRecord({"w": Array(arrays["parameters"].numpy() * np.nan)})
            for node in grid.get_node_ids():
                yield Message(RecordDict({"a": bad if node == 1 else arrays}), node, "train")

    assert Rig(Careless).play(1)[0].clients == [0, 2, 3, 4, 5, 6]


def test_a_strategy_may_give_each_client_its_own_start():
    class Shifting(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            for node in grid.get_node_ids():
                own = ArrayRecord({"w": Array(arrays["parameters"].numpy() + node)})
                content = RecordDict({"a": own, "c": ConfigRecord({"lr": 0.0})})
                yield Message(content, node, MessageType.TRAIN)

    rig = Rig(Shifting)
    start, shift = rig.server.state.parameters, np.average(range(7), weights=rig.data.sizes)
    rig.play(1)
    np.testing.assert_allclose(rig.server.state.parameters - start, shift, atol=1e-12)
    np.testing.assert_allclose(rig.server.learner.get_grad_tensor(), -shift, atol=1e-12)


def test_a_strategy_cannot_reach_clients_by_itself():
    class Eager(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            return grid.push_messages(super().configure_train(server_round, arrays, config, grid))

    with pytest.raises(RunError, match="must return its messages"):
        Rig(Eager).play(1)
