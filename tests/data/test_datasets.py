import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from fedsim.data.federation import Target
from fedsim.data.partitioning.split import federate
from fedsim.data.torch_datasets.datasets import from_datasets
from fedsim.errors import InputError

X = torch.arange(12.0).reshape(4, 3)
Y = torch.tensor([0, 2, 1, 0])
GOOD = TensorDataset(X, Y)


def divide(clients, test=None, test_fraction=0.0, seed=0, **options):
    return federate(
        from_datasets(clients, test, seed, **options),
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
    assert (federation.train.sizes + federation.test.sizes).tolist() == [0, 4, 0]


def test_a_test_set_is_kept_whole_and_may_add_classes():
    federation = divide([GOOD], TensorDataset(-X, Y + 1), test_fraction=0.5)
    assert federation.train.sizes.tolist() == [4]
    assert torch.equal(federation.test.examples.x[np.sort(federation.test.rows)], -X)
    assert federation.target.classes == ("0", "1", "2", "3")


def test_dict_inputs_and_labels_for_tokens():
    ids = torch.tensor([[5, 1, 0], [2, 7, 3]])
    labels = ids.masked_fill(ids == 0, -100)
    pairs = [({"ids": i, "mask": i > 0}, y) for i, y in zip(ids, labels, strict=True)]
    dicts = [{"mask": x["mask"], "labels": y.tolist(), "ids": x["ids"]} for x, y in pairs]
    federation = divide([pairs, dicts])
    x, y = federation.train.read(federation.train.rows_of(1))
    assert torch.equal(x["ids"], ids) and torch.equal(x["mask"], ids > 0) and torch.equal(y, labels)
    assert federation.target == Target("tokens", 8)
    assert divide([pairs], num_classes=50).target == Target("tokens", 50)
    with pytest.raises(InputError, match=r"num_classes is 7, but there is a label 7"):
        divide([pairs], num_classes=7)


def test_float_labels_are_numbers(caplog):
    federation = divide([[(x, np.float64(y) / 4) for x, y in GOOD]])
    assert federation.target == Target("number", 1)
    torch.testing.assert_close(federation.train.examples.y, Y[:, None] / 4)
    assert not caplog.records
    assert divide([TensorDataset(X, X)]).target == Target("number", 3)
    assert "though they are whole" in caplog.text


def test_clients_by_name_keep_their_own_test_rows():
    test = {"b": TensorDataset(-X[:3], Y[:3]), "stranger": GOOD, "a": TensorDataset(X[:1], Y[:1])}
    federation = divide({"a": GOOD, "b": GOOD}, test, validation=GOOD)
    assert federation.client_names == ("a", "b")
    assert torch.equal(federation.test.read(federation.test.rows_of(1))[0], -X[:3])
    assert (federation.test.sizes.tolist(), len(federation.test.rows)) == ([1, 3], 8)
    assert federation.validation.sizes.sum() == 4
    assert federation.separate == {"test", "validation"}


def test_weights_follow_their_rows():
    train = divide([GOOD, GOOD], GOOD, weights=[[0, 1, 2, 3], np.arange(4.0) + 4]).train
    assert train.weights[train.rows_of(1)].tolist() == [4, 5, 6, 7]
    train = divide({"a": GOOD, "b": GOOD}, weights={"b": Y, "a": Y + 1}).train
    assert train.weights.tolist() == [1, 3, 2, 1, 0, 2, 1, 0]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([Y], "each of the 2 clients"),
        ([Y, Y[:3]], "client 1: there are 4 rows"),
        ([Y, [1, 1, -1, 1]], "client 1, row 2: the weight is negative"),
        ([[1, np.nan, 1, 1], Y], "client 0, row 1"),
        ([[1, 1, 1, 1e300], Y], "client 0, row 3"),
        ([Y, ["a"] * 4], "not numbers"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(InputError, match=message):
        divide([GOOD, GOOD], weights=weights)


@pytest.mark.parametrize("kind", [TensorDataset, row_by_row])
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, Y.float(), "row 0: the label is a float, but the first is an integer"),
        (X, with_row_2(Y, -1), "row 2: the label is negative"),
        (X, with_row_2(Y, 10**12), "row 2: the label is 1,000,000 or more"),
        (X, torch.eye(4).long(), r"row 0: the label has shape \(4,\)"),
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
        ([X], None, "Client 0 is a Tensor, not a data set"),
        ([DataLoader(GOOD)], None, "Client 0 is a DataLoader"),
        ([TensorDataset(X, torch.eye(4).long())], None, "one-hot"),
        ([TensorDataset(X, torch.ones(4, 2, 0).long())], None, r"of shape \(2, 0\)"),
        ([TensorDataset(X, torch.full((4, 2), -100))], None, "nothing to learn"),
        ([TensorDataset(X, Y / 0)], None, "row 0: the label is NaN or infinite"),
        ([[({"a": 1}, 0), ({"b": 1}, 0)]], None, "row 1: the item has input 'b'"),
        ([TensorDataset(X, Y, Y)], None, "not a pair"),
        ([[{"x": X[0], "y": 0}]], None, "not a pair"),
        ([[(X[0], 0), (X[1], "cat")]], None, "Client 0, row 1: the label is a str"),
        ([Subset(GOOD, [0, 9])], None, "Client 0, row 1: cannot be read .IndexError"),
    ],
)
def test_unusable_data_sets(clients, test, message):
    with pytest.raises(InputError, match=message):
        divide(clients, test)
