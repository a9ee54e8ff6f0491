import pickle
import tracemalloc

import numpy as np
import pytest
import torch

from fedsim.data.examples import Resident
from fedsim.data.federation import Target
from fedsim.errors import InputError
from tests.data.loading import all_rows, load, own_rows

X = np.random.default_rng(0).normal(size=(20, 3))
Y = np.arange(20) % 4


def save_folder(folder, **arrays):
    folder.mkdir()
    for name, array in arrays.items():
        np.save(folder / name, array)


@pytest.fixture
def npz(tmp_path):
    def write(name="data.npz", save=np.savez, **arrays):
        save(tmp_path / name, **arrays)
        return tmp_path / name

    return write


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, save_folder])
def test_every_way_to_store_arrays_gives_the_same_rows(npz, request, save, is_large):
    if is_large:
        request.getfixturevalue("all_large")
    arrays = {"X": np.asfortranarray(X), "y": Y, "x_test": X[:5].astype(">f4"), "y_test": Y[:5]}
    arrays |= {"clients": np.array([10, 9] * 10), "weights": np.arange(20)}
    federation = load(npz("data" if save is save_folder else "data.npz", save, **arrays))
    assert federation.client_names == ("9", "10")
    x, y = own_rows(federation.train, 0)
    assert torch.equal(x, torch.tensor(X[1::2]).float()) and y.tolist() == Y[1::2].tolist()
    assert federation.train.weights[federation.train.rows_of(0)].tolist() == [*range(1, 20, 2)]
    assert torch.equal(all_rows(federation.test)[0], torch.tensor(X[:5]).float())
    is_mapped = is_large and save is not np.savez_compressed
    assert isinstance(federation.train.examples, Resident) != is_mapped


def test_a_mapped_array_is_not_copied_and_is_checked_as_it_is_read(npz, all_large):
    x = np.ones((4000, 1000), dtype=np.float32)
    x[1234, 5] = np.nan
    path = npz(x=x, y=np.arange(4000) % 2)
    tracemalloc.start()
    train = load(path).train
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    with pytest.raises(InputError, match=r"data\.npz, row 1234: the input holds NaN"):
        train.read(np.array([3, 1234]))


@pytest.mark.parametrize("shape", [(20, 5, 6), (20, 5, 6, 3), (20, 3, 5, 6)])
def test_images_of_bytes_get_channels_first_and_fractions(npz, shape):
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    x, _ = all_rows(
        load(npz(train_images=pixels, train_labels=Y[:, None]), test_fraction=0.0).train
    )
    expected = {5: np.moveaxis(np.atleast_3d(pixels[7]), 2, 0), 3: pixels[7]}[shape[1]]
    np.testing.assert_allclose(x[7], expected / 255, rtol=1e-6)


def test_integers_stay_integers_and_labels_say_what_is_predicted(npz):
    ids = np.arange(60, dtype=np.uint16).reshape(20, 3)
    federation = load(npz(x=ids, y=ids + 1))
    assert federation.train.sample(1)[0].dtype == torch.int64
    assert federation.target == Target("tokens", 61)
    assert load(npz(x=X, y=X[:, :2])).target == Target("number", 2)
    assert load(npz(x=X, y=Y), num_classes=7).target.outputs == 7


def test_named_classes_keep_their_numbers_across_files(npz, caplog):
    names = np.array(["owl", "cat", "dog", "cat"])[Y]
    source, test = npz(x=X, y=names.astype("S"), notes=Y), npz("t.npz", x=X[:1], y=names[:1])
    federation = load(source, validation=test)
    assert federation.target.classes == ("cat", "dog", "owl")
    assert all_rows(federation.validation)[1].tolist() == [2]
    assert "unknown names: 'notes'." in caplog.text
    with pytest.raises(InputError, match=r"lacks: 'Cat', .* training has 'cat', "):
        load(source, test=npz("t.npz", x=X, y=np.char.title(names)))


@pytest.mark.parametrize("is_large", [False, True])
def test_a_rare_class_that_training_lacks_is_left_out(npz, caplog, request, is_large):
    if is_large:
        request.getfixturevalue("all_large")
    names = np.array(["owl", "cat", "dog", "cat"])[Y]
    source, held = npz(x=X, y=names, clients=Y % 2), np.where(np.arange(20), names, "ant")
    federation = load(source, test=npz("t.npz", x=X, y=held, clients=Y % 2))
    assert federation.target.classes == ("cat", "dog", "owl")
    x, y = own_rows(federation.test, 0)
    assert torch.equal(x, torch.tensor(X[2::2]).float()) and y.tolist() == [1, 2] * 4 + [1]
    assert "left out: 1, the first at" in caplog.text and "t.npz, row 0 ('ant')" in caplog.text
    held[1] = "ant"
    with pytest.raises(InputError, match="2 of 20 rows have labels that training lacks"):
        load(source, test=npz("t.npz", x=X, y=held))


def test_files_of_one_name_are_clients_by_their_folders(npz, tmp_path, caplog):
    for site, count in {"north": 8, "far/south": 12}.items():
        (tmp_path / site).mkdir(parents=True)
        npz(f"{site}/data.npz", x=X[:count], y=Y[:count])
        npz(f"{site}/test.npz", x=X[: count // 4], y=Y[: count // 4])
    federation = load(tmp_path / "**/*.npz")
    assert federation.client_names == ("far/south", "north")
    assert (federation.train.sizes.tolist(), federation.test.sizes.tolist()) == ([12, 8], [3, 2])
    assert "do not train" not in caplog.text


def test_a_folder_has_a_file_for_each_client(npz, tmp_path):
    npz("north.npz", x=X[:8], y=Y[:8]), npz("south.npz", x=X[8:], y=Y[8:])
    npz("test.npz", x=X[:3], y=Y[:3])
    federation = load(tmp_path)
    assert federation.client_names == ("north", "south")
    assert (federation.train.sizes.tolist(), len(federation.test.rows)) == ([8, 12], 3)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_is_refused_unopened(npz, tmp_path):
    trap = np.array([Trap(tmp_path / "sprung")] * 20)
    (tmp_path / "bare.npz").write_bytes(pickle.dumps(trap))
    paths = [npz(x=X, y=trap), npz("b.npz", x=X, y=Y, extra=trap), tmp_path / "bare.npz"]
    for path in [*paths, npz("folder", save_folder, x=X, y=trap)]:
        with pytest.raises(InputError, match=f"{path}.*holds a pickle"):
            load(path)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": X, "arr_1": Y}, "no array named x, only 'arr_0', 'arr_1'"),
        ({"x": X, "y": Y, "x_test": X}, "no array named y_test"),
        ({"x_test": X, "y_test": Y}, "no rows to train on"),
        ({"x": X, "x_train": X, "y": Y}, "both x and x_train"),
        ({"x": X, "y": Y[1:]}, "y: it has 19 rows, but x has 20"),
        ({"x": X[:0], "y": Y[:0]}, "x: .* no rows"),
        ({"x": X.astype(str), "y": Y}, "x: it holds <U"),
        ({"x": X, "y": Y, "clients": X[:, 0]}, "fractions or NaN"),
        ({"x": X, "y": Y, "weights": Y - 1}, "row 0: the weight is negative"),
        ({"x": X, "y": Y, "x_test": X[:, :2], "y_test": Y}, r"test set has inputs \(2,\)"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y / 2}, "as floats, but .* as integers"),
    ],
)
def test_bad_arrays(npz, arrays, message):
    with pytest.raises(InputError, match=message):
        load(npz(**arrays))


def test_damaged_files(npz, tmp_path):
    content = npz(x=X, y=Y).read_bytes()
    for damaged in b"", content[:-30], content[:300] + b"x" + content[301:]:
        (tmp_path / "data.npz").write_bytes(damaged)
        with pytest.raises(InputError, match="cannot be read"):
            load(tmp_path / "data.npz")
    file = npz("folder", save_folder, x=X, y=Y) / "x.npy"
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(InputError, match=r"x\.npy: it is truncated"):
        load(file.parent)
    with pytest.raises(InputError, match="there is no file or folder"):
        load(tmp_path / "absent.npz")


def test_paths_given_in_python_start_at_the_working_folder(npz, tmp_path, monkeypatch):
    npz(x=X, y=Y), npz("held.npz", x=X[:3], y=Y[:3])
    monkeypatch.chdir(tmp_path)
    assert len(load("data.npz", test="held.npz").test.rows) == 3
