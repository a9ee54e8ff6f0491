import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from fedsim.data.torch_datasets.datasets import from_datasets
from fedsim.errors import InputError
from tests.data.loading import load


class Counted(Dataset):
    """Row i is ([i, -i], i % 3)."""

    def __init__(self, size, **attributes):
        self.size, self.reads = size, 0
        vars(self).update(attributes)

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        self.reads += 1
        return torch.tensor([row, -row], dtype=torch.float32), row % 3


class Jittered(Counted):
    def __getitem__(self, row):
        return torch.tensor([torch.rand(()), random.random(), np.random.rand()]), row % 3


def test_a_lazy_data_set_is_only_sampled(caplog):
    caplog.set_level("INFO")
    dataset = Counted(50_000)
    federation = load(dataset)
    assert dataset.reads < 1100
    assert "from a sample of 1,000 of 50,000 rows" in caplog.text
    assert federation.target.outputs == 3
    x, y = federation.train.read(np.array([40_001, 7, 40_001]))
    assert (x[:, 0].tolist(), y.tolist()) == ([40_001, 7, 40_001], [2, 1, 2])
    assert federation.train.read(np.zeros(0, dtype=np.int64))[0].shape == (0, 2)
    assert federation.widened().train.sample(2)[0].dtype == torch.float64


def test_listed_labels_serve_for_skew_through_subsets():
    dataset = Counted(3000, targets=[row % 3 for row in range(3000)])
    halves = ConcatDataset([Subset(dataset, range(start, 3000, 2)) for start in (1, 0)])
    train = load(halves, partition="shards", clients=3, shards_per_client=1).train
    assert dataset.reads < 20
    assert [len(train.read(train.rows_of(c))[1].unique()) for c in range(3)] == [1, 1, 1]


def test_listed_labels_that_are_not_the_yielded_ones_go_unused(caplog):
    with pytest.raises(InputError, match="would mean reading every row"):
        load(Counted(3000, labels=np.arange(3000) % 3 + 1), partition="dirichlet")
    assert "not what it yields" in caplog.text


def test_a_label_that_the_sample_missed_is_named_with_the_cure():
    class Rare(Counted):
        def __getitem__(self, row):
            return super().__getitem__(row)[0], 3 if row == 77 else row % 3

    clients, rows = [Counted(10), Rare(90_000)], np.array([5, 87])
    with pytest.raises(InputError, match=r"Client 1, row 77: .*data\.num_classes"):
        load(clients).train.read(rows)
    assert load(clients, num_classes=4).train.read(rows)[1].tolist() == [2, 3]


def test_random_transforms_follow_the_seed_the_row_and_the_moment():
    states = torch.get_rng_state(), random.getstate()
    first, again, other = (load([Jittered(4)] * 2, seed=seed).train for seed in (0, 0, 1))
    rows, moment = torch.arange(8), (0, 1, 0)
    x = first.batch(rows, moment)[0]
    assert len(x.unique()) == x.numel()
    assert torch.equal(again.batch(rows[[5, 2]], moment)[0], x[[5, 2]])
    assert (other.batch(rows, moment)[0] != x).all()
    assert (first.batch(rows, (0, 1, 1))[0] != x).all()
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]


def test_plain_clients_beside_a_lazy_test_set():
    plain = TensorDataset(torch.full((4, 2), 0.5), torch.tensor([1, 1, 0, 0]))
    examples = from_datasets([plain], Counted(6), seed=0).examples
    x, y = examples.take(torch.tensor([9, 0, 6, 3, 4]))
    assert (x[:, 0].tolist(), y.tolist()) == ([5, 0.5, 2, 0.5, 0], [2, 1, 2, 0, 0])


def test_the_fingerprint_follows_the_size_and_the_sample():
    prints = [load([dataset]).fingerprint for dataset in (Counted(50), Counted(51), Jittered(50))]
    assert len(set(prints)) == 3
    assert load([Jittered(50)]).fingerprint == prints[2]
