"""Whole batched runs on a device: no wait while a cohort trains, and the result is a CPU's."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import fedsim
from tests.devices.pretend_device import DEVICE, STEP, pretend_device
from tests.rounds.rig import with_batch_norm
from tests.support import CLASSES, GPU, datasets

pytestmark = pytest.mark.usefixtures("no_report")

SIZES = [12, 12, 9, 5, 2, 2]  # the last two never share a chunk with the first
BASE = {"rounds": 2, "device": "cpu", "engine": "batched", "client": {"batch_size": 6}}
LOOP = {"engine": "loop"}


def private(level, **more):
    return {"privacy": {"level": level, "noise_multiplier": 0.5, "clip": 0.1, **more}}


CASES = {
    "mean": {},
    "each": {"server.strategy": "FedMedian"},
    "hostile": {"faults": {"hostile": 0.3, "attack": "scale", "scale": -2.0}},
    "idle": {"faults": {"hostile": 0.9, "attack": "scale", "scale": 0.0}},
    "flipped": {"faults": {"hostile": 0.3, "attack": "flip"}},
    "scaffold": {"client.method": "SCAFFOLD"},
    "fedper": {"client.method": "FedPer"},
    "fedem": {"client.method": {"name": "FedEM", "components": 2}},
    **{name: {"client.method": name} for name in ("FedNova", "FedDyn", "MOON", "Ditto", "FedRep")},
    "adamw": {"client.optimizer": "torch.optim.AdamW"},
    "top-k": {"client.compression": {"name": "top-k", "share": 0.1}},
    "buffer": {"server.buffer": 5, "faults.slowness": 1.0},
    "sample": private("sample"),
    "client": private("client", clip="adaptive", count_noise=1.0),
    "local": private("local"),
    "local each": private("local") | {"server.strategy": "FedMedian"},
}


def wide():
    """Its middle weight is stored as factors, and the others whole."""
    layers = nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, CLASSES)
    return nn.Sequential(*layers)


def convolutional():
    layers = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 10)
    return nn.Sequential(*layers)


def play(folder, settings, events=None, **objects):
    """The run, and the steps and waits of its second round."""
    ends = []
    run = fedsim.simulate(
        fedsim.Experiment(**BASE).updated(settings),
        out=folder,
        verbose=False,
        on_round=lambda _: ends.append(len(events or ())),
        **objects,
    )
    return run, (events or [])[ends[0] : ends[1]]


def on_device(folder, settings, **objects):
    with pretend_device() as events:
        return play(folder, settings, events, **objects)


def waits_in_training(events):
    steps = [place for place, event in enumerate(events) if event == STEP]
    assert len(steps) > 1
    return [event for event in events[steps[0] : steps[-1]] if event != STEP]


def check(folder, settings, **objects):
    run, events = on_device(folder / "device", settings, **objects)
    assert waits_in_training(events) == []
    expected, _ = play(folder / "host", settings, **objects)
    assert (run.summary["device"], expected.summary["device"]) == ("meta", "cpu")
    torch.testing.assert_close(run.state_dict(), expected.state_dict(), atol=1e-6, rtol=1e-5)
    tables = (each.rounds.drop(columns="seconds") for each in (run, expected))
    np.testing.assert_allclose(*tables, rtol=1e-4)
    np.testing.assert_allclose(run.statistics, expected.statistics, rtol=1e-3, atol=1e-6)
    return run


@pytest.mark.parametrize("case", CASES)
def test_no_wait_while_a_cohort_trains(case, tmp_path):
    check(tmp_path, CASES[case], model=wide, clients=datasets(SIZES))


@pytest.mark.parametrize("settings", [{}, CASES["each"], {"client.method": "FedBN"}])
def test_nor_for_buffers(settings, tmp_path):
    check(tmp_path, settings, model=with_batch_norm, clients=datasets(SIZES))


def test_nor_for_rows_that_are_made_on_demand(tmp_path):
    data = {"source": "synthetic", "clients": 1001, "synthetic": {"rows": 20}}
    check(tmp_path, {"data": data, "model.name": "linear", "server.clients_per_round": 3})


def test_nor_for_convolutions_on_augmented_images(tmp_path):
    data = {"source": "digits", "clients": 100, "augment": ["crop", "flip"]}
    check(tmp_path, {"data": data, "server.clients_per_round": 3}, model=convolutional)


def test_a_loss_takes_its_tensors_to_the_device(tmp_path):
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]), reduction="none")
    check(tmp_path, {}, model=wide, clients=datasets(SIZES), loss=loss)
    assert loss.weight.is_cpu


@pytest.mark.parametrize("case", ["each", "fedem"])
def test_a_full_queue_of_copies_costs_waits_and_changes_nothing(case, tmp_path, monkeypatch):
    objects = {"model": wide, "clients": datasets(SIZES)}
    monkeypatch.setattr("fedsim.rounds.aggregators._MOST_ON_A_DEVICE", 0)
    expected, fewer = on_device(tmp_path / "roomy", CASES[case], **objects)
    assert waits_in_training(fewer) == []
    monkeypatch.setattr("fedsim.tensors._MOST_QUEUED", 0)
    run, events = on_device(tmp_path / "tight", CASES[case], **objects)
    assert len(events) > len(fewer)
    torch.testing.assert_close(run.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_states_that_outgrow_the_device_move_to_the_host(tmp_path):
    objects = {"model": wide, "clients": datasets([2] * 400)}  # a state takes 5,516 bytes
    settings = CASES["scaffold"] | {"server.clients_per_round": 150, "chunk_megabytes": 1}
    run, events = on_device(tmp_path / "device", settings, **objects)
    assert any("states.py" in event for event in events)
    expected, _ = play(tmp_path / "host", settings, **objects)
    torch.testing.assert_close(run.state_dict(), expected.state_dict(), atol=1e-6, rtol=1e-5)


def test_nor_for_quantisation(tmp_path):
    settings = {"client.compression": "quantize"}
    _, events = on_device(tmp_path, settings, model=wide, clients=datasets(SIZES))
    assert waits_in_training(events) == []


def test_nor_for_secure_noise(tmp_path):
    settings = private("sample", secure=True) | {"data.num_classes": CLASSES}
    _, events = on_device(tmp_path, settings, model=wide, clients=datasets(SIZES))
    assert waits_in_training(events) == []


class Fragile(nn.Module):
    """An input of zero gives a finite loss, and a gradient that is not."""

    def __init__(self):
        super().__init__()
        self.body = wide()

    def forward(self, x):
        y = self.body(x)
        return y + (y * x[:, :1]).square().sqrt()


@pytest.mark.parametrize("case", ["mean", "each", "hostile", "idle", "client"])
def test_a_client_that_is_not_finite_is_left_out_with_no_wait(case, tmp_path, monkeypatch):
    monkeypatch.setattr("fedsim.clients.selection.verified", lambda e: replace(e, may_pad=True))
    clients = datasets([12, 12, 6, 6, 2, 2])
    for spoilt in clients[0], clients[2]:  # with one step, the loss stays finite
        spoilt.tensors[0].zero_()
    run = check(tmp_path, CASES[case], model=Fragile, clients=clients)
    assert all(math.isfinite(value.sum()) for value in run.state_dict().values())
    if case != "client":  # where they count as zero
        assert run.rounds["failed"].tolist() == [1 if case == "idle" else 2] * 2
        loop, _ = play(tmp_path / "loop", CASES[case] | LOOP, model=Fragile, clients=clients)
        torch.testing.assert_close(run.state_dict(), loop.state_dict())


@pytest.mark.parametrize(
    "case", ["mean", "each", "scaffold", "fedper", "top-k", "sample", "client", "local"]
)
def test_a_rounds_waits_do_not_grow_with_its_clients_steps_or_chunks(case, tmp_path):
    def counts(name, sizes):
        settings = CASES[case] | {"rounds": 3, "data.test_fraction": 0}
        _, events = on_device(tmp_path / name, settings, model=wide, clients=datasets(sizes))
        return events.count(STEP), len(events) - events.count(STEP)

    (few_steps, few), (more_steps, more) = counts("few", [6, 6]), counts("more", [*SIZES, 20])
    assert more_steps > 2 * few_steps
    assert 0 < more == few


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_real_cuda_gives_the_cpus_run(case, tmp_path):
    """Without noise, since each device draws its own."""
    settings = CASES[case] | ({"privacy.noise_multiplier": 0.0} if "privacy" in CASES[case] else {})
    objects = {"model": wide, "clients": datasets(SIZES)}
    on_cuda, _ = play(tmp_path / "cuda", settings | {"device": GPU}, **objects)
    on_cpu, _ = play(tmp_path / "cpu", settings, **objects)
    torch.testing.assert_close(on_cuda.state_dict(), on_cpu.state_dict(), atol=1e-5, rtol=0)


def test_the_pretend_device_notices_what_cuda_would():
    with pretend_device() as events:
        values = torch.arange(3.0).to(DEVICE, non_blocking=True) * 2
        copy = values.to("cpu", non_blocking=True)
        assert copy.isnan().all() and events == []
        reads = values.sum().item(), values.tolist(), values.nonzero(), values[values > 1]
        writes = values.new_tensor([1]), torch.ones(2).to(DEVICE), values[torch.tensor([0, 1])]
        assert len(events) == len(reads) + len(writes)
        assert reads[1] == copy.tolist() == [0, 2, 4]
        with pytest.raises(RuntimeError, match="same device"):
            values + torch.ones(3)
        with pytest.raises(RuntimeError, match="same device"):
            torch.tensor(1.0).add_(values.sum())
