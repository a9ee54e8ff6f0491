"""Whole runs with bytes, compression, samplers, a clock or a buffer."""

import copy
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.utils.data import TensorDataset

from fedsim.errors import InputError, RunError
from fedsim.extend import Method, Training
from fedsim.learning.flat import flatten
from fedsim.randomness import stream
from fedsim.results.report.costs import costs_section
from fedsim.rounds.samplers import UniformSampler
from fedsim.storage import load_state
from tests.rounds.rig import with_batch_norm
from tests.support import CLASSES, CRITERION, datasets, small_mlp

CODE = Path(__file__).with_name("own_parts.py")
MODEL_BYTES = 4 * (6 * 16 + 16 + 16 * CLASSES + CLASSES)
SIZES = [20, 13, 9, 30, 20, 7, 11, 16]
ALL_TRAIN = {"data.test_fraction": 0.0}
TOP_K = {"client.compression": {"name": "top-k", "share": 0.1}}
QUANTIZE = {"client.compression": {"name": "quantize", "bits": 2}}
BUFFER = {"server.clients_per_round": 4, "server.buffer": 2, "faults.slowness": 1.0}
DEADLINE = {"server.clients_per_round": 4, "faults": {"slowness": 1.0, "deadline": 1.5}}
CHOICE = {"server.clients_per_round": 2, "server.sampler": "power-of-choice"}
READS = {"name": f"{CODE}:Reading"}
ROTATING = {"server.sampler": f"{CODE}:Rotating"}


def private(level, **more):
    return {"privacy": {"level": level, "noise_multiplier": 1.0, "clip": 0.1, **more}}


def linear():
    """It starts alike in every run and test."""
    model = nn.Linear(6, CLASSES).double()
    nn.utils.vector_to_parameters(torch.linspace(-1, 1, 21).double(), model.parameters())
    return model


def durations(population, slowness=1.0):
    return np.exp(slowness * stream(0, "speeds").standard_normal(population))


def loss_of(model, data):
    x, y = data.tensors
    return CRITERION(model(x.double()), y).mean()


def assert_same(one, other, tolerance):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), atol=tolerance, rtol=0)
    tables = (run.rounds.drop(columns="seconds") for run in (one, other))
    pd.testing.assert_frame_equal(*tables, atol=tolerance, rtol=0)


CASES = {
    "top-k": TOP_K | {"client.method": "SCAFFOLD", "server.clients_per_round": 5},
    "quantize": QUANTIZE | {"server.strategy": "FedMedian", "client.method": "FedPer"},
    "top-k, sample": TOP_K | private("sample"),
    "top-k, client": TOP_K | private("client") | DEADLINE,
    "quantize, local": QUANTIZE | private("local"),
    "power of choice": CHOICE | {"client.method": "FedPer"},
    "own sampler": ROTATING | DEADLINE | {"server.strategy": "FedAvgM"},
    "buffer": BUFFER | TOP_K | {"server.strategy": "FedAdam", "faults.dropout": 0.2},
    "buffer of models": BUFFER | {"server.strategy": "Krum", "client.method": "FedPer"},
    "buffer, sample": BUFFER | private("sample"),
    "buffer, local": BUFFER | private("local"),
}


@pytest.mark.parametrize("case", CASES)
def test_both_engines_and_a_resumed_run_agree(quick, case):
    def model():
        return (small_mlp() if "privacy" in CASES[case] else with_batch_norm()).double()

    def interrupt(round):
        if round.number == 3:
            raise KeyboardInterrupt

    settings = CASES[case] | {"engine": "batched", "client.batch_size": 8, "rounds": 5}
    objects = {"model": model, "clients": datasets(SIZES)}
    whole = quick(settings, out="whole", **objects)
    assert_same(quick(settings | {"engine": "loop"}, out="loop", **objects), whole, 1e-6)
    with pytest.raises(KeyboardInterrupt):
        quick(settings, on_round=interrupt, **objects)
    assert_same(quick(settings, resume=True, **objects), whole, 0)


# Bytes


def test_bytes_follow_those_who_are_picked_and_those_who_reply(quick):
    rounds = quick({"faults.dropout": 0.4, "client.method": "SCAFFOLD"}).rounds
    assert rounds.dropped.any() and rounds.simulated_seconds.isna().all()
    assert (rounds.bytes_down == 5 * 2 * MODEL_BYTES).all()
    assert (rounds.bytes_up == rounds.clients * 2 * MODEL_BYTES).all()


def test_secret_cohorts_show_in_neither_bytes_nor_time(quick):
    settings = private("client") | {"server.clients_per_round": 2, "faults.slowness": 1.0}
    rounds = quick(settings | {"rounds": 12}).rounds
    assert rounds.clients.nunique() > 2
    assert {*rounds.bytes_up, *rounds.bytes_down} == {2 * MODEL_BYTES}
    public = [UniformSampler(0, 5, 2).draw(round).clients for round in range(1, 13)]
    np.testing.assert_allclose(rounds.simulated_seconds, durations(5)[public].max(axis=1).cumsum())


def test_an_empty_client_is_written_to_only_at_the_local_level(quick):
    for name, settings, count in ("plain", {}, 2), ("local", private("local"), 3):
        rounds = quick(settings | {"rounds": 1}, out=name, clients=datasets([9, 0, 9])).rounds
        assert rounds.bytes_up[0] == rounds.bytes_down[0] == count * MODEL_BYTES


def test_a_baseline_sends_nothing(quick):
    rounds = quick(BUFFER | TOP_K | {"baseline": "pooled", "rounds": 1}).rounds
    assert rounds[["bytes_up", "bytes_down", "simulated_seconds"]].isna().all(axis=None)


# Compression


def test_top_k_with_share_1_changes_nothing(quick):
    whole = {"client.compression": {"name": "top-k", "share": 1}}
    runs = quick({"engine": "loop"}, out="plain"), quick(whole | {"engine": "loop"})
    torch.testing.assert_close(*(run.state_dict() for run in runs), atol=0, rtol=0)


def test_a_users_compressor_is_counted_by_its_tensors(quick):
    plain, half = quick(out="plain"), quick({"client.compression": f"{CODE}:Half"})
    assert (half.rounds.bytes_up == plain.rounds.bytes_up / 2).all()
    assert half.rounds.train_loss.tolist() != plain.rounds.train_loss.tolist()
    torch.testing.assert_close(half.state_dict(), plain.state_dict(), atol=2e-3, rtol=0)


def test_the_client_level_clips_whatever_is_decoded(quick):
    settings = private("client", noise_multiplier=0.0) | {"client.compression": f"{CODE}:Amplifier"}
    rounds = quick(settings | {"rounds": 3}, clients=datasets([9])).rounds
    assert rounds.pseudo_gradient_norm.tolist() == pytest.approx([0.1] * 3, rel=1e-4)


@pytest.mark.parametrize("level", ["sample", "local"])
def test_at_the_other_levels_it_only_processes_the_noised_update(quick, level):
    def update(name, settings):
        settings = settings | private(level) | {"rounds": 1}
        run = quick(settings, out=name, clients=datasets([9]), model=linear)
        return run, flatten(run.state_dict().values()) - flatten(linear().parameters())

    (plain, noised), (run, sparse) = update("plain", {}), update("run", TOP_K)
    torch.testing.assert_close(sparse, noised * (noised.abs() >= noised.abs().topk(2).values[-1]))
    kept = load_state(run.path / "checkpoint/state.safetensors")["clients"]["each"][0]
    torch.testing.assert_close(kept["compression"]["residual"], noised - sparse)
    assert run.summary["epsilon"] == plain.summary["epsilon"]


# Samplers


def test_uniform_is_the_default(quick):
    settings = {"server.clients_per_round": 2}
    assert_same(quick(settings | {"server.sampler": "uniform"}), quick(settings, out="default"), 0)


def test_power_of_choice_takes_the_highest_losses(quick):
    clients, model, expected = datasets(SIZES), linear(), np.zeros(len(SIZES), int)

    def note(round):
        if round is None or round.number < 6:
            now = round.learner.model if round else model
            expected[np.argsort([loss_of(now, data).item() for data in clients])[-2:]] += 1

    note(None)
    settings = CHOICE | ALL_TRAIN | {"server.sampler.candidates": 8, "client.optimizer.lr": 0.5}
    run = quick(settings, clients=clients, model=linear, on_round=note)
    assert run.clients.rounds.tolist() == expected[expected > 0].tolist()
    assert run.clients.client.tolist() == list(map(str, np.flatnonzero(expected)))
    assert np.count_nonzero(expected) > 2
    assert (run.rounds.bytes_down == 4 * run.rounds.bytes_up).all()


@pytest.mark.parametrize(("what", "turns"), [("trained", [2] * 5), ("examples", [5, 5])])
def test_a_sampler_reads_the_pool(quick, what, turns):
    sampler = {"name": f"{CODE}:Reading", "what": what}
    run = quick({"server": {"sampler": sampler, "clients_per_round": 2}, "rounds": 5} | ALL_TRAIN)
    assert run.clients.rounds.tolist() == turns


def test_a_sampler_can_take_the_fastest_if_there_is_a_clock(quick):
    settings = {"server.sampler": READS | {"what": "seconds"}, "server.clients_per_round": 1}
    run = quick(settings | {"faults.slowness": 1.0}, out="timed")
    assert run.rounds.simulated_seconds.max() == pytest.approx(6 * durations(5).min())
    with pytest.raises(InputError, match="there is no clock"):
        quick(settings)


@pytest.mark.parametrize("strategy", ["FedAvg", "FedAdam"])
def test_an_empty_cohort_leaves_the_model_alone(quick, strategy):
    sampler = {"name": f"{CODE}:Fixed", "clients": []}
    run = quick({"server": {"sampler": sampler, "strategy": strategy}, "faults.slowness": 1.0})
    assert not run.rounds[["pseudo_gradient_norm", "bytes_down", "dropped"]].any(axis=None)


@pytest.mark.parametrize(
    ("clients", "fault"),
    [
        ([0, 0], "at most once"),
        ([-1], "from 0 to 4, not -1"),
        ([0.5], "clients' numbers"),
        (3, "a list"),
    ],
)
def test_a_cohort_that_makes_no_sense_ends_the_run(quick, clients, fault):
    with pytest.raises(RunError, match=f"Fixed failed in round 1: .*{fault}"):
        quick({"server.sampler": {"name": f"{CODE}:Fixed", "clients": clients}})


def test_flower_is_not_left_waiting_for_nodes(quick):
    with pytest.raises(RunError, match="would wait for 2 nodes, and the round has 1"):
        sampler = {"name": f"{CODE}:Fixed", "clients": [1]}
        quick({"server.sampler": sampler}, strategy=type("Own", (FedAvg,), {}))


@pytest.mark.parametrize(("level", "settings"), [("sample", ROTATING), ("local", BUFFER)])
def test_noise_is_calibrated_for_the_turns_that_are_taken(quick, level, settings, caplog):
    settings = settings | {"privacy": {"level": level, "epsilon": 2.0}, "rounds": 8} | ALL_TRAIN
    run = quick(settings, clients=datasets([8] * 5))
    assert run.summary["status"] == "finished" and "sit out" not in caplog.text
    assert run.clients.epsilon.between(1.9, 2).all()
    entries = list(map(json.loads, (run.path / "ledger.jsonl").read_text().splitlines()[1:]))
    assert [len(e["accounts"]) * MODEL_BYTES for e in entries] == run.rounds.bytes_down.tolist()


# Time


@pytest.mark.parametrize(("work", "median"), [({"epochs": 2}, 2), ({"steps": 5}, 0.5)])
def test_a_round_lasts_until_its_slowest_client_is_done(quick, work, median):
    settings = {"client": work, "server.clients_per_round": 2}
    run = quick(settings | {"faults.slowness": 1.0})
    cohorts = [UniformSampler(0, 5, 2).draw(round).clients for round in range(1, 7)]
    expected = median * durations(5)[cohorts].max(axis=1).cumsum()
    np.testing.assert_allclose(run.rounds.simulated_seconds, expected)
    assert run.rounds.train_loss.equals(quick(settings, out="untimed").rounds.train_loss)


def test_a_late_client_is_lost_and_not_charged(quick):
    deadline = float(np.median(durations(5)))
    run = quick({"faults": {"slowness": 1.0, "deadline": deadline}} | private("sample"))
    np.testing.assert_allclose(run.rounds.simulated_seconds, deadline * run.rounds["round"])
    assert (run.rounds.dropped == 2).all() and not run.rounds.failed.any()
    assert (run.clients.epsilon > 0).tolist() == (durations(5) <= deadline).tolist()


def test_a_buffer_as_large_as_the_cohort_is_fedavg_with_equal_weights(quick):
    settings = {"server.clients_per_round": 3}
    equal = quick(
        settings | {"server.strategy": {"name": "FedTrimmedAvg", "beta": 0.0}}, out="sync"
    )
    run = quick(settings | {"server.buffer": 3})
    torch.testing.assert_close(run.state_dict(), equal.state_dict())
    assert run.rounds.examples.equals(equal.rounds.examples)
    assert run.rounds.simulated_seconds.tolist() == [1, 2, 3, 4, 5, 6]
    assert not run.rounds.staleness.any()


def test_fedbuff_is_the_papers(quick):
    """Everyone trains at once, so there is no draw to repeat."""
    clients, times, model = datasets(SIZES), durations(8), linear()

    def start(client, now, version):
        own = copy.deepcopy(model)
        loss_of(own, clients[client]).backward()
        return (
            now + times[client],
            client,
            version,
            -0.05 * flatten(p.grad for p in own.parameters()),
        )

    flying, clock = [start(client, 0, 0) for client in range(8)], []
    for version in range(12):
        flying.sort(key=lambda each: each[0])
        buffer, flying = flying[:3], flying[3:]
        step = sum(update / math.sqrt(1 + version - then) for _, _, then, update in buffer) / 3
        nn.utils.vector_to_parameters(flatten(model.parameters()) + step, model.parameters())
        clock.append(buffer[-1][0])
        flying += [start(client, clock[-1], version + 1) for _, client, _, _ in buffer]

    settings = {"server.buffer": 3, "faults.slowness": 1.0, "client.batch_size": 30, "rounds": 12}
    run = quick(settings | ALL_TRAIN, clients=clients, model=linear)
    torch.testing.assert_close(run.state_dict(), model.state_dict())
    np.testing.assert_allclose(run.rounds.simulated_seconds, clock)
    assert run.rounds.staleness.max() > 1


def test_a_round_that_is_cut_short_leaves_the_updates_in_flight_as_they_were(quick):
    class Once:
        is_armed = False

        def on_round_end(self, context):
            if context.round == 4 and Once.is_armed:
                Once.is_armed = False
                raise KeyboardInterrupt

    objects = {"clients": datasets([6] * 30), "callbacks": [Once()]}
    whole, Once.is_armed = quick(BUFFER, out="whole", **objects), True
    with pytest.raises(KeyboardInterrupt):
        quick(BUFFER, **objects)
    assert_same(quick(BUFFER, resume=True, **objects), whole, 0)
    saved = load_state(whole.path / "checkpoint/state.safetensors")["server"]["buffer"]
    assert saved["tables"]["update", ""].nbytes == (4 + 2) * MODEL_BYTES


def test_a_buffered_update_that_is_not_finite_is_set_aside_when_it_arrives(quick):
    clients = datasets([8] * 5)
    clients[2] = TensorDataset(clients[2].tensors[0] * 1e38, clients[2].tensors[1])
    run = quick(BUFFER | ALL_TRAIN | {"rounds": 12}, clients=clients, model=lambda: nn.Linear(6, 3))
    assert run.rounds.failed.any() and (run.rounds.clients + run.rounds.failed == 2).all()


def test_a_methods_numbers_travel_with_their_update(quick):
    class Dated(Method):
        def fit(self, client):
            client.metrics["started"] = client.round
            return (yield Training(client.received))

    rounds = quick(BUFFER | TOP_K, method=Dated()).rounds
    (started,) = (rounds[column] for column in rounds if column.endswith("started"))
    assert rounds.staleness.any()
    np.testing.assert_allclose(started, rounds["round"] - rounds.staleness)


def test_a_strategy_may_skip_a_buffered_round(quick):
    class Skipping(FedAvg):
        def configure_train(self, round, *rest):
            return super().configure_train(round, *rest) if round % 2 else []

    rounds = quick(BUFFER | {"rounds": 30}, strategy=Skipping, clients=datasets([4] * 30)).rounds
    assert rounds.clients[::2].any() and not rounds.clients[1::2].any()


def test_the_report_plots_the_score_against_bytes_and_time(quick):
    run = quick(BUFFER | TOP_K | {"server.evaluate_every": 2})
    section = costs_section(run.rounds)
    scored = run.rounds.test_accuracy.notna()
    costs = 2 * 16 * 8 * run.rounds["round"], run.rounds.simulated_seconds
    for chart, cost in zip(section.charts, costs, strict=True):
        chart.draw(axes := chart.frame.axes())
        expected = np.column_stack([cost, run.rounds.test_accuracy])[scored]
        np.testing.assert_array_equal(axes.lines[0].get_xydata(), expected)
    assert section.notes[0].startswith("Clients sent 1.5 kB,")


# Refusals

SECURE = private("client", secure=True) | {"data.num_classes": CLASSES}
REFUSED = [
    ({"client.compression": "topk"}, "Did you mean 'top-k'"),
    ({"client.compression": {"name": "top-k", "share": 0}}, "share should be above 0"),
    ({"client.compression": {"name": "quantize", "bits": 9}}, "from 1 to 8, not 9"),
    ({"client.compression": {"name": "top-k", "error_feedback": "no"}}, "true or false"),
    ({"client.compression": f"{CODE}:Rotating"}, "Rotating has no method encode"),
    ({"client.compression": f"{CODE}:Unnamed"}, "trial.*should return a dict"),
    ({"server.sampler": f"{CODE}:Half"}, "Half has no method draw"),
    ({"server.sampler": {"name": "uniform", "candidates": 3}}, "no such option"),
    (CHOICE | {"server.sampler.candidates": 6}, "from the 2 clients in a round to the 5"),
    ({"faults.deadline": 0.5}, "no client can meet 0.5 s"),
    ({"server.buffer": 6}, "6 is more than the 5 clients"),
    (CHOICE | {"server.buffer": 2}, "a buffer starts idle clients at random"),
    (BUFFER | {"client.method": "SCAFFOLD"}, "keeps a state at the server"),
    (BUFFER | {"server.strategy": "Bulyan"}, "needs 3 clients in a round"),
    *((CHOICE | private(each), "reads clients' losses") for each in ("sample", "client", "local")),
    ({"server.sampler": READS | {"what": "losses"}} | private("sample"), "pool.losses"),
    ({"server.sampler": READS | {"what": "trained"}} | private("sample"), "pool.trained"),
    ({"server.sampler": READS | {"what": "examples"}} | private("local"), "pool.examples"),
    (ROTATING | private("client"), "server.sampler: client-level privacy needs a secret"),
    (BUFFER | private("client"), "server.buffer: client-level privacy needs a secret"),
    (DEADLINE | SECURE, "who else is late"),
    *(
        ({"client.on_error": "stop"} | private(each), "must not decide")
        for each in ("client", "local")
    ),
]


@pytest.mark.parametrize(("settings", "reason"), REFUSED)
def test_refusals(quick, settings, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        quick(settings)
    assert not (tmp_path / "run").exists()
