"""Cohorts, and rounds in which something goes wrong."""

import ast
import copy
import re
import weakref
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAvg

import fedsim
from fedsim import Learner
from fedsim.rounds.transforms import each_chunk, scaling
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


def test_a_strategy_gets_its_replies_in_the_clients_order_whatever_the_engines():
    senders = []

    class Noting(FedAvg):
        def aggregate_train(self, server_round, replies):
            senders.extend(reply.metadata.src_node_id for reply in replies)
            return super().aggregate_train(server_round, replies)

    rig = Rig(Noting)
    rig.server.backend.transforms = [lambda _, results: reversed(list(results))]
    rig.play(1)
    assert senders == list(range(7))


def test_the_pseudo_gradient_is_what_learner_subtraction_gives():
    rig = Rig()
    start = Learner(copy.deepcopy(rig.model), None, None, "cpu", None)
    rig.play(1)
    mean = Learner(copy.deepcopy(rig.model), None, None, "cpu", None)
    assert torch.equal(rig.server.learner.get_grad_tensor(), (mean - start).get_grad_tensor())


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


@pytest.mark.parametrize("merge", [True, False])
def test_no_chunk_is_held_while_the_next_trains(merge):
    rig, chunks = Rig(engine="loop", merge=merge), []

    def watch(updates):
        assert not any(chunk() for chunk in chunks)
        chunks.append(weakref.ref(fresh := replace(updates)))
        return fresh

    rig.server.backend.transforms = [scaling(np.ones(7)), lambda _, each: each_chunk(watch, each)]
    rig.play(1)
    assert len(chunks) == 7


def sources():
    package = Path(fedsim.__file__).parent
    for path in package.rglob("*.py"):
        yield path.relative_to(package).as_posix(), ast.walk(ast.parse(path.read_bytes()))


def test_outside_deployment_one_module_imports_flowers_messages():
    importers = {
        name
        for name, nodes in sources()
        if not name.startswith("deploy/")
        for node in nodes
        if isinstance(node, ast.ImportFrom) and re.match(r"flwr\.(app|common)", node.module or "")
    }
    assert importers == {"rounds/messages.py"}


def test_only_the_round_asks_a_plan_to_charge():
    calls = {
        (name, ast.unparse(node.value))
        for name, nodes in sources()
        for node in nodes
        if isinstance(node, ast.Attribute) and node.attr == "charge"
    }
    assert calls == {
        ("rounds/server.py", "privacy"),
        ("privacy/mechanism.py", "self.ledger"),
        ("deploy/site/policy.py", "ledger"),  # a site's own, which does not trust the server's
        ("deploy/site/data_ledger.py", "there"),  # which copies lines that are paid for
    }
