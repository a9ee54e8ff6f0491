import random

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from fedsim.data.datasets import stack_datasets
from fedsim.data.split import federate
from fedsim.errors import InputError

X = torch.arange(12.0).reshape(4, 3)
Y = torch.tensor([0, 2, 1, 0])
GOOD = TensorDataset(X, Y)


def divide(clients, test=None, test_fraction=0.0, seed=0):
    return federate(
        stack_datasets(clients, test, seed),
        **{"clients": 0, "partition": "natural", "alpha": 1, "shards_per_client": 1},
        test_fraction=test_fraction,
        validation_fraction=0.0,
        seed=seed,
        device=torch.device("cpu"),
    )


def row_by_row(x, y):
    return Subset(TensorDataset(x, y), range(len(x)))


def with_row_2(tensor, value):
    return tensor.index_fill(0, torch.tensor(2), value)


class ReusedBuffer(IterableDataset):
    def __iter__(self):
        buffer = torch.empty(3)
        return ((buffer.copy_(x), y) for x, y in zip(X, Y, strict=True))


class Jittered(TensorDataset):
    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + torch.rand(3) + random.random() + np.random.rand(), y


def test_every_kind_of_data_set_gives_its_client_the_same_rows():
    flipped = [(x.flip(0).numpy()[::-1], np.uint8(y)) for x, y in zip(X, Y, strict=True)]
    lists = list(zip(X.tolist(), Y.tolist(), strict=True))
    column = TensorDataset(X, Y[:, None].int())
    train = divide([GOOD, row_by_row(X, Y), ReusedBuffer(), flipped, lists, column]).train
    for client in range(6):
        assert torch.equal(train.examples.x[train.rows_of(client)], X)
        assert torch.equal(train.examples.y[train.rows_of(client)], Y)
    assert train.examples.y.dtype == torch.int64


@pytest.mark.parametrize("kind", [TensorDataset, row_by_row])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.uint8])
def test_inputs_keep_their_type(kind, dtype):
    assert divide([kind(X.to(dtype), Y)]).train.examples.x.dtype == dtype


def test_empty_clients_keep_their_place():
    empty = TensorDataset(torch.empty(0), torch.empty(0))
    federation = divide([[], GOOD, empty], test_fraction=0.5)
    assert federation.train.sizes.tolist() == federation.test.sizes.tolist() == [0, 2, 0]


def test_a_test_set_is_kept_whole_and_may_add_classes():
    federation = divide([GOOD], TensorDataset(-X, Y + 1), test_fraction=0.5)
    assert federation.train.sizes.tolist() == [4]
    assert torch.equal(federation.test.examples.x[np.sort(federation.test.rows)], -X)
    assert federation.target.classes == ("0", "1", "2", "3")


def test_random_transforms_repeat_with_the_seed_and_differ_between_clients():
    state = torch.get_rng_state()
    first, again, other = (
        divide([Jittered(X, Y)] * 2, seed=seed).train.examples.x for seed in (0, 0, 1)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not torch.equal(first[:4], first[4:])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("kind", [TensorDataset, row_by_row])
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, Y.float(), "row 0: the label is torch.float32"),
        (X, with_row_2(Y, -1), "row 2: the label is negative"),
        (X, with_row_2(Y, 10**12), "row 2: the label is 1,000,000 or more"),
        (X, torch.eye(4).long(), "row 0: .*one-hot"),
        (X[:, :2], Y, r"row 0: the input has shape \(2,\).*\(3,\)"),
        (X.double(), Y, "row 0: the input is torch.float64"),
        (with_row_2(X, torch.nan), Y, "row 2: .*NaN"),
        (with_row_2(X, -torch.inf), Y, "row 2: .*infinity"),
    ],
)
def test_a_bad_row_is_named(kind, x, y, message):
    with pytest.raises(InputError, match=f"Client 1, {message}"):
        divide([GOOD, kind(x, y)])
    with pytest.raises(InputError, match=f"The test set, {message}"):
        divide([GOOD], kind(x, y))


@pytest.mark.parametrize(
    ("clients", "test", "message"),
    [
        ([], None, "No client has any rows"),
        ([[], []], GOOD, "No client has any rows"),
        ([GOOD], [], "test set has no rows"),
        (GOOD, None, "Pass a list"),
        ([TensorDataset(X, Y, Y)], None, "not a pair"),
        ([[{"x": X[0], "y": 0}]], None, "not a pair"),
        ([[(X[0], 0), (X[1], "cat")]], None, "Client 0, row 1: the label is a str"),
        ([Subset(GOOD, [0, 9])], None, "Client 0, row 1: cannot be read .IndexError"),
    ],
)
def test_unusable_data_sets(clients, test, message):
    with pytest.raises(InputError, match=message):
        divide(clients, test)
