import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import LambdaLR, MultiStepLR, OneCycleLR, ReduceLROnPlateau
from torch.testing import assert_close

from fedsim import Learner
from fedsim.optim import PrivateOptimizer

BATCH = torch.linspace(-1, 2, 8).view(4, 2), torch.tensor([0, 1, 1, 0])
SCHEDULES = {
    "none": lambda optimizer: None,
    "milestones": lambda optimizer: MultiStepLR(optimizer, np.array([1, 3])),
    "numpy": lambda optimizer: LambdaLR(optimizer, lambda epoch: np.exp(-epoch)),
    "cycle": lambda optimizer: OneCycleLR(optimizer, 0.1, total_steps=10),
    "plateau": lambda optimizer: ReduceLROnPlateau(optimizer, mode="max", patience=2),
}


def build(schedule="none", optimizer=Adam, classes=2):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, classes))
    stepper = optimizer(model.parameters(), lr=0.1)
    criterion = nn.CrossEntropyLoss(reduction="none")
    return Learner(model, criterion, None, "cpu", stepper, None, SCHEDULES[schedule](stepper))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "learner.pt"


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_restored_learner_goes_on_bit_for_bit(path, schedule):
    original, restored = build(schedule), build(schedule)
    for _ in range(2):
        original.fit_batch(BATCH)
    original.save_checkpoint(str(path))
    restored.load_checkpoint(str(path))
    for learner in [original, restored] * 3:
        learner.fit_batch(BATCH)
    assert_close(restored.model.state_dict(), original.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("schedule", ["none", "cycle"])
def test_plain_torch_reads_the_file(path, schedule):
    learner = build(schedule)
    learner.save_checkpoint(path)
    states = torch.load(path, weights_only=True)
    assert_close(states["model_state_dict"], learner.model.state_dict())
    assert states["model_state_dict"]._metadata == learner.model.state_dict()._metadata
    assert states["optimizer_state_dict"] == learner.optimizer.state_dict()
    assert ("scheduler_state_dict" in states) == (schedule != "none")


def test_a_checkpoint_cannot_run_code(path, capsys):
    class Talker:
        def __reduce__(self):
            return print, ("it ran",)

    torch.save({"model_state_dict": Talker()}, path)
    with pytest.raises(ValueError, match="more than tensors"):
        build().load_checkpoint(path)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda _: b"hello", lambda b: b[:100], lambda b: b[:-100]]
)
def test_a_damaged_file_is_named(path, damage):
    build().save_checkpoint(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"learner\.pt is damaged"):
        build().load_checkpoint(path)


def test_a_missing_file_is_not_called_damaged(path):
    with pytest.raises(FileNotFoundError):
        build().load_checkpoint(path)


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ({"classes": 3}, "size mismatch"),
        ({"optimizer": SGD}, "another optimizer than SGD"),
        ({"schedule": "cycle"}, "no scheduler_state_dict"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(path, difference, message):
    build().save_checkpoint(path)
    learner = build(**difference)
    model, optimizer = copy.deepcopy((learner.model.state_dict(), learner.optimizer.state_dict()))
    with pytest.raises(ValueError, match=message):
        learner.load_checkpoint(path)
    assert_close(learner.model.state_dict(), model, rtol=0, atol=0)
    assert learner.optimizer.state_dict() == optimizer


def test_the_state_of_another_kind_of_scheduler_is_refused(path):
    build("plateau").save_checkpoint(path)
    learner = build("milestones")
    before = learner.lr_scheduler.state_dict()
    with pytest.raises(ValueError, match="another scheduler than MultiStepLR: it has no gamma"):
        learner.load_checkpoint(path)
    assert learner.lr_scheduler.state_dict() == before


def test_a_private_optimizer_takes_only_the_state_of_its_own_kind(path):
    same, other = build(), build(optimizer=SGD)
    for learner in (same, other):
        learner.optimizer = PrivateOptimizer(learner.optimizer, clip=1.0, batch_size=4)
    saved = build()
    saved.fit_batch(BATCH)
    saved.save_checkpoint(path)
    same.load_checkpoint(path)
    assert_close(same.optimizer.state_dict()["state"], saved.optimizer.state_dict()["state"])
    with pytest.raises(ValueError, match="another optimizer than SGD"):
        other.load_checkpoint(path)


def test_a_newer_format_is_refused(path):
    build().save_checkpoint(path)
    torch.save(torch.load(path) | {"format": 2}, path)
    with pytest.raises(ValueError, match="Upgrade fedsim"):
        build().load_checkpoint(path)


def test_a_failed_save_keeps_the_last_checkpoint(path, monkeypatch):
    def fill_the_disk(states, file):
        file.write(b"half")
        raise OSError("No space left on device")

    build().save_checkpoint(path)
    saved = path.read_bytes()
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        build().save_checkpoint(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [saved]


def test_zeroed_weights_are_noticed_and_change_nothing(path):
    saved, learner = build(), build()
    saved.fit_batch(BATCH)
    saved.save_checkpoint(path)
    weights = next(saved.model.parameters()).detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes(len(weights))))
    before = learner.get_param_tensor()
    with pytest.raises(ValueError, match=r"learner\.pt is damaged"):
        learner.load_checkpoint(path)
    assert torch.equal(learner.get_param_tensor(), before)


def test_a_file_that_torch_wrote_without_checksums_loads(path):
    torch.serialization.set_crc32_options(False)
    try:
        build().save_checkpoint(path)
    finally:
        torch.serialization.set_crc32_options(True)
    build().load_checkpoint(path)
