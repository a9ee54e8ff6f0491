"""Sites that fail, lag, lie or restart, and a server that does."""

import itertools
import time
from types import SimpleNamespace

import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message

from fedsim.deploy import protocol
from fedsim.deploy.flower_internals import NODE_UNAVAILABLE
from fedsim.errors import InputError
from tests.deploy.post import CODE, experiment
from tests.deploy.test_agreement import assert_same_model


def in_round(message):
    is_training = message.metadata.message_type == "train"
    return protocol.facts(message.content)["round"] if is_training else None


def with_parameters(change):
    def spoil(reply):
        values = torch.from_numpy(reply.content["arrays"]["parameters"].numpy())
        reply.content["arrays"] = ArrayRecord({"parameters": Array(change(values))})

    return spoil


def with_count(count):
    return lambda reply: reply.content["metrics"].update({"num-examples": count})


def garbled(reply):
    reply.content["arrays"]["parameters"].data = b"rubbish"


def gone(message):
    """As the SuperLink words it: in its own name."""
    reply = Message(Error(NODE_UNAVAILABLE, "no heartbeat"), reply_to=message)
    reply.metadata.__dict__["_src_node_id"] = 1
    return reply


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (with_parameters(lambda values: values * torch.nan), "its update or loss is not finite"),
        (with_parameters(lambda values: values[1:]), "its reply is malformed: expected one array"),
        (with_count(10**12), "it counts 1,000,000,000,000 examples, and joined with 21"),
        (with_count(-1), "its reply is malformed: num-examples is -1"),
        (garbled, "its reply is malformed"),
    ],
)
def test_a_bad_reply_is_set_aside_by_name(spoil, reason, post, caplog):
    federation = post({"rounds": 1})

    def meddle(name, message, reply):
        if name == "elm" and in_round(message):
            spoil(reply)
        return reply

    federation.meddle = meddle
    run = federation.deploy()
    assert f"Round 1 goes on without client elm: {reason}" in caplog.text
    assert run.rounds[["clients", "failed", "examples"]].values.tolist() == [[2, 1, 58]]


def test_a_site_speaks_for_itself_alone(post, simulate):
    federation = post()

    def meddle(name, message, reply):
        if in_round(message):
            reply.content["merged"] = ConfigRecord({"clients": [0, 1, 2, 77]})
        return reply

    federation.meddle = meddle
    run = federation.deploy()
    assert run.clients["rounds"].tolist() == [2, 2, 2]
    assert_same_model(run, simulate(experiment()))


def test_an_absurd_count_cannot_be_declared_either(post):
    with pytest.raises(InputError, match=r"oak: its count .* deploy.max_examples, 30"):
        post({"deploy.max_examples": 30}).deploy()


def test_bad_scores_are_set_aside(post, caplog):
    federation = post({"rounds": 1})

    def meddle(name, message, reply):
        if name == "ash" and message.metadata.message_type == "evaluate":
            told = protocol.facts(reply.content)
            reply.content = protocol.with_facts(test=told["test"] | {"loss": [float("nan")]})
        return reply

    federation.meddle = meddle
    run = federation.deploy()
    assert "ash: its reply is malformed: its scores are not finite" in caplog.text
    assert (run.summary["status"], run.summary["test_examples"]) == ("finished", 17)


def hurry(federation, monkeypatch):
    """Whenever the server is left waiting for nothing, its clock jumps past the time limit."""
    pull, idle_polls, jumps = federation.pull_messages, itertools.count(1), []

    def pull_messages(tickets):
        if not (replies := pull(tickets)) and next(idle_polls) % 6 == 0:
            jumps.append(1000)
        return replies

    clock = SimpleNamespace(monotonic=lambda: sum(jumps), sleep=time.sleep)
    monkeypatch.setattr("fedsim.deploy.server.messenger.time", clock)
    federation.pull_messages = pull_messages


def test_a_slow_site_misses_its_round_and_keeps_no_trace_of_it(post, caplog, monkeypatch):
    """SCAFFOLD's state must be that of a site which never trained in that round."""
    federation = post({"rounds": 3, "client.method": "SCAFFOLD"})
    hurry(federation, monkeypatch)
    federation.meddle = lambda name, message, reply: (
        None if (name, in_round(message)) == ("oak", 2) else reply
    )
    slow = federation.deploy()
    assert "Round 2 goes on without client oak: it did not reply within 120 s" in caplog.text

    federation.meddle = lambda name, message, reply: reply
    federation.get_nodes = without_oak_in_round_two(federation)
    absent = federation.deploy(out="absent")
    assert slow.rounds["clients"].tolist() == absent.rounds["clients"].tolist() == [3, 2, 3]
    assert_same_model(slow, absent)


def without_oak_in_round_two(federation):
    everyone, table = federation.get_nodes, federation.home / "absent" / "rounds.csv"

    def get_nodes():
        is_second = table.exists() and len(table.read_text().splitlines()) == 2
        return [node for node in everyone() if not (is_second and node.name == "oak")]

    return get_nodes


def test_unregistered_nodes_say_who_they_are_and_may_return_as_others(post, caplog):
    federation = post({"rounds": 3, "deploy.min_replies": 3})
    federation.registered = {}
    federation.nodes[5] = None  # on the same SuperLink, but no site of ours

    def restart(name, message, reply):
        if (name, in_round(message)) != ("elm", 2):
            return reply
        federation.nodes[7] = federation.nodes.pop(899)
        return gone(message)

    federation.meddle = restart
    run = federation.deploy()
    assert "client elm: it lost its connection" in caplog.text
    assert "fewer than deploy.min_replies, 3, gave a sound reply" in caplog.text
    assert run.rounds["clients"].tolist() == [3, 0, 3]


def test_a_resumed_run_is_the_unbroken_one(post, simulate):
    settings = {"rounds": 3, "client.method": "SCAFFOLD", "server.strategy": "FedAvgM"}
    federation = post(settings | {"server.strategy.server_momentum": 0.5})

    def interrupt(name, message, reply):
        if (name, in_round(message)) == ("elm", 3):  # two sites have trained in vain
            raise KeyboardInterrupt
        return reply

    federation.meddle, unchanged = interrupt, federation.meddle
    with pytest.raises(KeyboardInterrupt):
        federation.deploy()
    federation.meddle = unchanged
    assert_same_model(federation.deploy(resume=True), simulate(federation.experiment))


def test_error_text_stays_at_the_site(post, caplog):
    federation = post({"model": f"{CODE}:Indiscreet", "rounds": 1, "client.batch_size": 14})
    federation.deploy()
    (failure,) = [reply.error for _, _, reply in federation.sent if reply.has_error()]
    assert failure.reason == "it failed, and its own log says why"
    assert [r.name for r in caplog.records if "Bloggs" in r.message] == [
        "fedsim.deploy.site.worker"
    ]
    assert "Bloggs" in (federation.site("elm") / "logs" / "errors.log").read_text()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"faults.dropout": 0.1}, "faults: only a simulation"),
        ({"baseline": "pooled"}, "baseline: it has no federation"),
        ({"engine": "batched"}, "engine: a site trains one client"),
        ({"client.sample_weights": "weights.npy"}, "one file cannot list"),
        ({"deploy.min_replies": 4}, "4 is more than the 3"),
        ({"privacy": {"level": "client", "epsilon": 1}, "deploy.min_replies": 2}, "every round"),
        ({"privacy": {"level": "local", "epsilon": 1}, "client.method": "SCAFFOLD"}, "second mess"),
        ({"privacy": {"level": "sample", "epsilon": 1}, "model": f"{CODE}:normalised"}, "Norm"),
    ],
)
def test_what_cannot_be_deployed_is_refused_before_anything_is_written(
    settings, reason, post, tmp_path
):
    with pytest.raises(InputError, match=reason):
        post(settings)
    assert not (tmp_path / "deployment").exists()
