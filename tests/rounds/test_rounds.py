"""Cohorts, and rounds in which something goes wrong."""

from collections import Counter

import numpy as np
import pytest
import torch
from flwr.app import Array, ConfigRecord, Message, MessageType, RecordDict

from fedsim.rounds import records
from fedsim.rounds.standalone import standalone_flower
from tests.rounds.rig import Rig, with_batch_norm
from tests.support import small_mlp


def mean_without(rig, absent):
    updates, _ = rig.client_results()
    weights = np.where(np.isin(np.arange(7), absent), 0, rig.data.sizes)
    return rig.server.state.parameters + torch.tensor(np.average(updates, 0, weights))


@pytest.mark.parametrize("merge", [True, False])
@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_a_client_with_nan_is_named_and_spoils_nobody(engine, merge, caplog):
    rig = Rig(engine=engine, merge=merge)
    expected = mean_without(rig, [1])
    rig.data.examples.x[rig.data.rows_of(1)[0]] = torch.nan
    (outcome,) = rig.play(1)
    assert (outcome.clients, outcome.failed) == ([0, 2, 3, 4, 5, 6], 1)
    assert caplog.messages == [
        "Round 1 goes on without client 1: its update or loss is not finite."
    ]
    torch.testing.assert_close(rig.server.state.parameters, expected, atol=1e-12, rtol=0)


def test_a_wrong_shape_and_a_missing_reply_are_named(caplog):
    def tamper(replies):
        by_sender = {reply.metadata.src_node_id: reply for reply in replies}
        by_sender[3].content["arrays"]["parameters"] = Array(np.zeros(2))
        del by_sender[5]
        return list(by_sender.values())

    rig = Rig(merge=False)
    rig.grid.tamper, expected = tamper, mean_without(rig, [3, 5])
    rig.play(1)
    assert "client 3: its reply is malformed: expected one array of shape (163,)" in caplog.text
    assert "client 5: it did not reply" in caplog.text
    torch.testing.assert_close(rig.server.state.parameters, expected, atol=1e-12, rtol=0)


def test_the_order_of_replies_changes_no_bit():
    forward, backward = (Rig(merge=False, dtype=torch.float32) for _ in range(2))
    backward.grid.tamper = lambda replies: replies[::-1]
    forward.play(2), backward.play(2)
    assert torch.equal(forward.server.state.parameters, backward.server.state.parameters)


@pytest.mark.parametrize("strategy", ["FedAvg", "FedMedian"])
def test_clients_with_no_rows_sit_out(strategy, caplog):
    rig = Rig(strategy, sizes=(0, 1, 0, 0))
    start = rig.server.state.parameters
    (outcome,) = rig.play(1)
    assert (outcome.clients, outcome.examples, outcome.failed) == ([1], 1, 0)
    assert not torch.equal(rig.server.state.parameters, start)
    assert not caplog.messages


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_batch_norm_trains_past_a_last_batch_of_one_and_names_a_client_of_one(engine, caplog):
    (outcome,) = Rig(engine=engine, factory=with_batch_norm, sizes=(5, 9, 1, 5)).play(1)
    assert outcome.clients == [0, 1, 3]
    assert "client 2: ValueError: Expected more than 1 value" in caplog.text


def test_cohorts_have_their_exact_size_and_reach_everyone_evenly():
    cohorts = [o.clients for o in Rig(sizes=[2] * 7, cohort=3, engine="loop").play(140)]
    assert {len(set(cohort)) for cohort in cohorts} == {3}
    counts = Counter(client for cohort in cohorts for client in cohort)
    assert all(abs(counts[client] - 60) < 20 for client in range(7))


def test_frozen_parameters_are_neither_sent_nor_moved():
    def partly_frozen():
        model = small_mlp()
        model[0].requires_grad_(False)
        return model

    rig = Rig("FedAdam", factory=partly_frozen)
    frozen = rig.model[0].weight.clone()
    rig.play(2)
    assert len(rig.server.state.parameters) == 16 * 3 + 3
    assert torch.equal(rig.model[0].weight, frozen)
    assert rig.model[0].weight.grad is None


def test_the_grid_also_answers_through_flowers_mailbox_methods():
    rig = Rig()
    arrays = records.pack_parameters(rig.server.state.parameters)
    content = RecordDict({"arrays": arrays, "config": ConfigRecord({"server-round": 1})})
    with standalone_flower():
        tickets = rig.grid.push_messages([Message(content, 4, MessageType.TRAIN)])
    (reply,) = rig.grid.pull_messages(tickets)
    assert (reply.metadata.src_node_id, reply.content["metrics"]["num-examples"]) == (4, 15)
    assert not rig.grid.pull_messages(tickets)
