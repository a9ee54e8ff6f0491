import json

import numpy as np
import pytest
import torch

from fedsim.data.federation import Target
from fedsim.data.files.leaf import ALPHABET
from fedsim.errors import InputError
from tests.data.loading import load, own_rows


def write(path, **users):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = {name: {"x": x, "y": y} for name, (x, y) in users.items()}
    sizes = [len(y) for _, y in users.values()]
    path.write_text(json.dumps({"users": list(users), "num_samples": sizes, "user_data": data}))
    return path


def test_the_real_file(shared_data, caplog):
    caplog.set_level("INFO")
    path = shared_data / "leaf/synthetic_1_1_test.json"
    federation, content = load(path, test_fraction=0.0), json.loads(path.read_text())
    assert "1,084 rows of 30 clients; inputs 60 float32; 10 classes" in caplog.text
    assert list(federation.client_names) == content["users"]
    for client, name in enumerate(federation.client_names):
        x, y = own_rows(federation.train, client)
        np.testing.assert_allclose(x, content["user_data"][name]["x"], rtol=1e-6)
        assert y.tolist() == content["user_data"][name]["y"]


def test_train_and_test_folders_of_several_files(tmp_path, caplog):
    write(tmp_path / "train/part_10.json", c=([[5.0]], [0]), a=([[2.0]], [1]))
    write(tmp_path / "train/part_9.json", a=([[1.0]], [0]), b=([], []))
    write(tmp_path / "test/part.json", c=([[6.0], [7.0]], [0, 2]), z=([[9.0]], [1]))
    (tmp_path / "raw_data").mkdir()
    named = load(tmp_path / "train", test=tmp_path / "test/part.json")
    for federation in (
        load(tmp_path),
        named,
        load(tmp_path / "train/*.json", test=tmp_path / "test"),
    ):
        assert federation.client_names == ("a", "b", "c")
        assert own_rows(federation.train, 0)[0].tolist() == [[1], [2]]
        assert own_rows(federation.test, 2)[0].tolist() == [[6], [7]]
        assert (federation.test.sizes.tolist(), len(federation.test.rows)) == ([0, 0, 2], 3)
    assert "as not part of the data: 'raw_data'." in caplog.text
    assert f"do not train, scored only overall: {tmp_path}/test/part.json ('z')" in caplog.text


def test_flat_femnist_rows_become_images(tmp_path):
    pixels = np.random.default_rng(0).random((2, 784))
    train = load(write(tmp_path / "a.json", a=(pixels.tolist(), [0, 61])), test_fraction=0.0).train
    np.testing.assert_allclose(own_rows(train, 0)[0], pixels.reshape(2, 1, 28, 28), rtol=1e-6)


def test_characters_are_numbered_by_leafs_alphabet(tmp_path, caplog):
    path = write(tmp_path / "a.json", lear=(["To b", "caf\u00e9"], ["e", "\n"]))
    federation = load(path, test_fraction=0.0)
    x, y = own_rows(federation.train, 0)
    assert x.dtype == torch.int64
    assert ["".join(ALPHABET[n] for n in row) for row in x] == ["To b", "caf "]
    assert [federation.target.classes[n] for n in y] == ["e", "newline"]
    assert federation.target.outputs == 80
    assert "user 'lear', row 1: characters outside" in caplog.text and "'\u00e9'" in caplog.text
    assert load(write(path, lear=(["To b"], ["o be"]))).target == Target("tokens", 80)


def test_labels_may_be_names_or_numbers(tmp_path):
    path, x = tmp_path / "a.json", [[0.5], [1.5]]
    assert load(write(path, a=(x, ["dog", "cat"]))).target.classes == ("cat", "dog")
    assert load(write(path, a=(x, [1.0, 2.5]))).target == Target("number", 1)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([[1.0], [1.0, 2.0]], [0, 1], "user 'a', row 1: x is 2 x number, but the first is 1 x"),
        ([[1.0], ["?"]], [0, 1], "row 1: x is 1 x text"),
        ([[1.0], [None]], [0, 1], "row 1: x is empty, ragged or null"),
        ([[1.0], [float("nan")]], [0, 1], "row 1: the input holds NaN"),
        ([[1.0], [1e300]], [0, 1], "row 1: the input holds NaN or infinity"),
        ([[1.0], [2.0]], [0, "cat"], "row 1: y is text"),
        ([[1.0], [2.0]], [0, -1], "row 1: the label is negative"),
        ([[1.0], [2.0]], [0], "lists of one length"),
        (["ab", "abc"], [0, 1], "row 1: the text has 3 characters"),
        (["1.jpg", "2.jpg"], [0, 1], "a file's name"),
        ([["17", "a tweet"]], [0], "x is words"),
        ([], [], "has no rows"),
    ],
)
def test_bad_rows(tmp_path, x, y, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path / "a.json", a=(x, y)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cannot be read as JSON"),
        ("[" * 100_000, "cannot be read as JSON"),
        ("[1]", "not in LEAF's format"),
        ('{"users": ["a"], "user_data": {}}', "only one of users and user_data has 'a'"),
    ],
    ids=range(4),
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "a.json")


@pytest.mark.parametrize(("extra", "warns"), [(79, False), (78, True)])
def test_shakespeares_test_set_counts_the_windows_that_it_leaves_out(
    tmp_path, caplog, extra, warns
):
    line = "Now is the winter of our discontent made glorious summer by this sun of York; " * 2
    x, y = [line[at : at + 80] for at in range(5)], list(line[80:85])
    path = write(tmp_path / "a.json", richard=(x, y), anne=(x[:3], y[:3]))
    content = json.loads(path.read_text()) | {"num_samples": [5 + extra, 3 + extra]}
    path.write_text(json.dumps(content))
    assert load(path, test_fraction=0.0).train.sizes.tolist() == [5, 3]
    assert ("num_samples" in caplog.text) == warns
