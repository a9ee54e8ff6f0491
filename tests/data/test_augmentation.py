import itertools

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import fedsim
from fedsim.data.augmentation import CropAndFlip
from fedsim.errors import InputError
from tests.data.loading import load

MOMENT = (2**255 + 1, 3, 7)
IMAGE = torch.arange(1.0, 2 * 16 * 20 + 1).view(2, 16, 20)


def choices(augment, rows, moment):
    """Which of the 5 x 5 shifts and 2 flips of IMAGE each result is."""
    padded = np.pad(IMAGE, [(0, 0), (2, 2), (2, 2)])
    known = {
        padded[:, top : top + 16, left : left + 20][..., ::step].tobytes(): (top, left, step)
        for top, left, step in itertools.product(range(5), range(5), (1, -1))
    }
    images = augment(IMAGE.expand(len(rows), -1, -1, -1), rows, moment)
    return [known[image.numpy().tobytes()] for image in images]


def test_every_shift_and_flip_is_as_likely_and_moments_are_independent():
    rows, (seed, round, step) = torch.arange(5000), MOMENT
    drawn = choices(CropAndFlip(True, True), rows, MOMENT)
    counts = np.unique(drawn, axis=0, return_counts=True)[1]
    assert len(counts) == 50 and chisquare(counts).pvalue > 0.001
    others = [(seed + 2**200, round, step), (seed, round + 1, step), (seed, round, step + 1)]
    for other in [drawn[1:], *(choices(CropAndFlip(True, True), rows, m) for m in others)]:
        assert sum(a == b for a, b in zip(drawn, other, strict=False)) == pytest.approx(100, abs=35)


def test_a_rows_result_does_not_depend_on_its_batch():
    both = CropAndFlip(True, True)
    whole = choices(both, torch.arange(9), MOMENT)
    assert choices(both, torch.tensor([8, 2]), MOMENT) == [whole[8], whole[2]]
    assert choices(both, torch.arange(0), MOMENT) == []


def test_each_alone():
    rows = torch.arange(300)
    assert set(choices(CropAndFlip(False, True), rows, MOMENT)) == {(2, 2, 1), (2, 2, -1)}
    assert {step for *_, step in choices(CropAndFlip(True, False), rows, MOMENT)} == {1}


def test_no_value_is_read_on_the_host():
    x, rows = torch.empty(4, 3, 8, 8, device="meta"), torch.arange(4, device="meta")
    assert CropAndFlip(True, True)(x, rows, MOMENT).shape == x.shape


def test_only_images_in_training():
    federation = load("digits", augment=["crop"], validation_fraction=0.1)
    assert federation.train.augment == CropAndFlip(crop=True, flip=False)
    assert federation.test.augment is federation.validation.augment is None
    with pytest.raises(InputError, match=r"data\.augment: it needs images"):
        load("synthetic", augment=["flip"])


class Noisy(Dataset):
    def __init__(self, plain):
        self.plain = plain

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, row):
        x, y = self.plain[row]
        return x + torch.randn_like(x), y


@pytest.mark.parametrize("privacy", [None, {"level": "sample", "noise_multiplier": 0.5}])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_the_engines_agree(tmp_path, monkeypatch, privacy, is_lazy):
    monkeypatch.setattr("fedsim.results.report.write_report", lambda run: None)
    plain = [TensorDataset(torch.rand(n, 1, 8, 8), torch.arange(n) % 3) for n in (14, 9, 5)]

    def weights(engine, augment):
        settings = {"rounds": 2, "device": "cpu", "engine": engine, "data.augment": augment}
        settings |= {"client.batch_size": 2, "client.epochs": 2, "privacy": privacy}
        run = fedsim.simulate(
            fedsim.Experiment().updated(settings),
            model=lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 3)).double(),
            clients=list(map(Noisy, plain)) if is_lazy else plain,
            out=tmp_path / f"{engine} {augment}",
            verbose=False,
        )
        return run.state_dict()["1.weight"]

    expected = weights("loop", ["crop", "flip"])
    torch.testing.assert_close(weights("batched", ["crop", "flip"]), expected, atol=1e-12, rtol=0)
    assert (weights("loop", None) - expected).abs().max() > 1e-3
