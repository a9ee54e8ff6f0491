"""Sensitivity, as in test_sensitivity.py, for padded text, half precision and further tasks."""

import pytest
import torch
from torch import nn

from fedsim.errors import InputError
from tests.privacy.test_sensitivity import ENGINES, LEVELS, clipped_sum, moved  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_report")


class Unmasked(nn.Module):
    """It ignores its mask, so any padding changes its output."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 2)

    def forward(self, input_ids, attention_mask):
        return self.table(input_ids).sum(dim=1) * torch.cos(torch.tensor(input_ids.shape[1] * 1.0))


def text(length):
    ids = torch.randint(1, 20, [length])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": int(ids[0]) % 2}


@pytest.mark.parametrize(("level", "most"), [("sample", 1), ("client", 2), ("local", 2)])
@pytest.mark.parametrize("first_lengths", [(3, 4, 5), (4,)], ids=["ragged", "alike"])
def test_a_long_text_pads_no_other(clipped_sum, first_lengths, level, most):  # noqa: F811
    clients = [[text(first_lengths[n % len(first_lengths)]) for n in range(15)] for _ in range(6)]
    others = [[[text(length), *clients[0]], *clients[1:]] for length in (19, 28, 41)]

    def measure(clients, engine="auto"):
        return clipped_sum(level, engine, lambda _: ({}, {"clients": clients, "model": Unmasked}))

    base = measure(clients)  # one of the three may be held out
    assert 0.01 < max((measure(other) - base).norm() for other in others) <= most + 0.01
    with pytest.raises(InputError, match="no text may be padded to the length of another's"):
        measure(others[0], "batched")


class Stretching(Unmasked):
    """As dynamic rotary embeddings do, it keeps a number and a buffer for the longest text."""

    def __init__(self):
        super().__init__()
        self.longest = 8
        self.register_buffer("scale", torch.ones(()), persistent=False)

    def forward(self, input_ids, attention_mask):
        if input_ids.shape[1] > self.longest:
            self.longest, self.scale = input_ids.shape[1], -self.scale
        return self.table(input_ids).sum(dim=1) * self.scale * (1 if self.longest == 8 else -1)


@pytest.mark.parametrize(("level", "most"), [("sample", 1), ("client", 2)])
def test_a_long_text_leaves_no_trace_in_the_model(clipped_sum, level, most):  # noqa: F811
    clients = [[text(3 + n % 3) for n in range(15)] for _ in range(6)]
    # Not among the first client's rows, on which the model is tried and would be refused.
    others = [[clients[0], [text(length), *clients[1]], *clients[2:]] for length in (19, 28, 41)]

    def measure(clients):
        return clipped_sum(level, "auto", lambda _: ({}, {"clients": clients, "model": Stretching}))

    base = measure(clients)
    assert 0.01 < max((measure(other) - base).norm() for other in others) <= most + 0.01


def test_nor_does_it_among_hostile_clients(clipped_sum):  # noqa: F811
    objects = {"clients": [[text(3), text(4)]] * 4, "model": Unmasked}
    with pytest.raises(InputError, match="no text may be padded"):
        faults = {"faults": {"hostile": 0.5, "attack": "flip"}, "data.test_fraction": 0}
        clipped_sum("sample", "batched", lambda _: ({"validation_fraction": 0}, objects), faults)


class Mixed(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x)


def mixed():
    layers = nn.Conv2d(1, 3, 2), nn.Flatten(), nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 2)
    return Mixed(*layers)


def on_half_backbone():
    model = nn.Sequential(*mixed())
    model[0].requires_grad_(False).bfloat16()
    return model


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("model", [mixed, on_half_backbone])
def test_half_precision_keeps_the_bound(clipped_sum, model, level, engine):  # noqa: F811
    x, y = torch.rand(6, 8, 1, 3, 3), torch.arange(48).view(6, 8) % 2
    other, flipped = x.clone(), y.clone()
    other[3, 5] *= 1e4
    flipped[3, 5] = 0
    assert 0.01 < moved(clipped_sum, level, engine, (x, y), (other, flipped), model=model) <= 2.01


@pytest.mark.parametrize("engine", ENGINES)
def test_a_mask_that_counts_no_pixel_changes_the_weight_of_no_other(clipped_sum, engine):  # noqa: F811
    x, y = torch.rand(3, 8, 1, 3, 3), torch.randint(3, (3, 8, 3, 3))
    other = y.clone()
    other[1, 5] = 255
    settings, model = {"data.num_classes": 3}, lambda: nn.Conv2d(1, 3, 1)
    found = moved(clipped_sum, "sample", engine, (x, y), (x, other), settings, model=model)
    assert found == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("engine", ENGINES)
def test_with_the_task_set_a_soft_label_changes_the_loss_of_no_other(clipped_sum, engine):  # noqa: F811
    x, y = torch.rand(3, 20, 6), torch.randint(2, (3, 20, 4)).float()
    other = y.clone()
    other[1, 5] = 0.5
    found = moved(clipped_sum, "sample", engine, (x, y), (x, other), {"data.task": "multi-label"})
    assert 0.05 < found <= 2.01
