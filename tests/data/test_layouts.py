"""Which reader gets a folder that holds more than one kind of file."""

import json

import numpy as np
import pytest
from PIL import Image

from fedsim.errors import InputError
from tests.data.loading import load

TABLE = "a,b\n" + "".join(f"{n},{n % 2}\n" for n in range(12))
LEAF = {"users": ["u"], "user_data": {"u": {"x": [[0.5, 1, 2]] * 4, "y": [0, 1] * 2}}}


def folder_of(folder, names):
    for path in (folder / name for name in names.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".png":
            Image.new("L", (4, 4)).save(path)
        elif path.suffix == ".npz":
            np.savez(path, x=np.eye(4), y=np.arange(4) % 2)
        elif path.suffix == ".json":
            path.write_text(json.dumps(LEAF if path.stem == "leaf" else {"num_samples": 12}))
        else:
            path.write_text(TABLE)
    return folder


@pytest.mark.parametrize(
    ("names", "shape"),
    [
        ("cat/1.png dog/1.png", (1, 4, 4)),
        ("train/a/cat/1.png train/a/dog/1.png test/a/cat/1.png", (1, 4, 4)),
        ("leaf.json", (3,)),
        ("train/leaf.json test/leaf.json", (3,)),
        ("train/a.npz test/a.npz", (4,)),
    ],
)
def test_a_table_beside_other_data_is_left_out(names, shape, tmp_path, caplog):
    assert load(folder_of(tmp_path, f"{names} labels.csv"), clients=1).input_shape == shape
    assert "not part of the data: 'labels.csv'" in caplog.text


@pytest.mark.parametrize("names", ["plots/1.png", "1.png 2.png", "about.json", "cache/x.npz"])
def test_tables_may_have_other_files_beside_them(names, tmp_path):
    federation = load(folder_of(tmp_path, f"a.csv b.csv {names}"), label="b")
    assert (federation.client_names, federation.input_shape) == (("a", "b"), (1,))


@pytest.mark.parametrize("names", ["1.png 2.png", "images/1.png images/2.png"])
def test_images_whose_labels_are_in_a_table_are_refused(names, tmp_path):
    with pytest.raises(InputError, match=r"not read from labels\.csv.*\*\.csv"):
        load(folder_of(tmp_path, f"{names} labels.csv"))


def test_tables_in_a_folder_for_each_split(tmp_path):
    federation = load(folder_of(tmp_path, "train/a.csv train/b.csv test/b.csv"), label="b")
    assert (federation.train.sizes.tolist(), federation.test.sizes.tolist()) == ([12, 12], [0, 12])


@pytest.mark.parametrize(("kind", "keys"), [("csv", {"label": "b"}), ("npz", {})])
def test_a_second_test_set_is_refused(kind, keys, tmp_path):
    folder_of(tmp_path, f"own/a.{kind} own/test.{kind} other.{kind}")
    with pytest.raises(InputError, match="the source has a test set already"):
        load(tmp_path / "own", test=tmp_path / f"other.{kind}", **keys)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("a.npz", {"label": "b"}),
        ("a.npz", {"folder": "/data"}),
        ("a.csv", {"num_classes": 2, "label": "b"}),
        ("a.csv", {"image_size": 8, "label": "b"}),
    ],
)
def test_a_key_of_another_kind_of_source_is_refused(name, keys, tmp_path):
    with pytest.raises(InputError, match=f"data.{next(iter(keys))}: it does not apply"):
        load(folder_of(tmp_path, name) / name, **keys)
