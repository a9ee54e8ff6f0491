import numpy as np
import pytest
import torch
from PIL import Image

from fedsim.data.examples import Resident
from fedsim.errors import InputError
from tests.data.loading import all_rows, load, own_rows

PIXELS = np.random.default_rng(0).integers(256, size=(4, 5, 6, 3), dtype=np.uint8)
EXPECTED = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255


def write(folder, files):
    for name, pixels in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name)
    return folder


def test_a_folder_for_each_class(tmp_path, caplog):
    names = ["bus/2.png", "bus/10.PNG", "train/a.bmp", "train/b.png"]
    write(tmp_path, dict(zip(names, PIXELS, strict=True)))
    (tmp_path / "bus/._2.png").write_text("a Mac's note")
    (tmp_path / "tram").mkdir()
    federation = load(tmp_path, clients=2, test_fraction=0.0)
    x, y = all_rows(federation.train)
    assert torch.equal(x, EXPECTED) and y.tolist() == [0, 0, 1, 1]
    assert federation.target.classes == ("bus", "train")
    assert "not part of the data: 'bus/._2.png', 'tram'." in caplog.text


@pytest.mark.parametrize("is_large", [False, True])
def test_a_folder_for_each_client_and_class_with_a_test_set(tmp_path, request, is_large):
    if is_large:
        request.getfixturevalue("all_large")
    names = ["train/a/10/1.png", "train/b/10/1.png", "train/b/9/1.png", "test/b/10/1.png"]
    federation = load(write(tmp_path, dict(zip(names, PIXELS, strict=True))))
    assert (federation.client_names, federation.target.classes) == (("a", "b"), ("9", "10"))
    assert torch.equal(own_rows(federation.train, 1)[0], EXPECTED[[2, 1]])
    x, y = own_rows(federation.test, 1)
    assert torch.equal(x, EXPECTED[3:]) and y.tolist() == [1]
    assert isinstance(federation.train.examples, Resident) != is_large


def test_grey_images_get_three_channels_only_beside_colour(tmp_path):
    grey = write(tmp_path / "grey", {"a/1.png": PIXELS[0, ..., 0], "b/1.png": PIXELS[1, ..., 0]})
    assert torch.equal(all_rows(load(grey, clients=2).train)[0], EXPECTED[:2, :1])
    mixed = load(grey, clients=2, test=write(tmp_path / "colour", {"b/1.png": PIXELS[2]}))
    assert torch.equal(all_rows(mixed.train)[0], EXPECTED[:2, [0, 0, 0]])


def test_other_sizes_are_scaled_and_cut_only_when_asked(tmp_path):
    wide = np.zeros((8, 40, 3), dtype=np.uint8)
    wide[:, 10:30] = 255
    write(tmp_path, {"a/1.png": PIXELS[0], "b/1.png": wide})
    with pytest.raises(InputError, match=r"b/1\.png: it is 40x8 .* 6x5\. Set data\.image_size"):
        load(tmp_path)
    x, _ = all_rows(load(tmp_path, clients=2, image_size=4).train)
    assert torch.equal(x[1], torch.ones(3, 4, 4))


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view
    write(tmp_path, {"a/1.png": PIXELS[0], "b/1.png": PIXELS[0].swapaxes(0, 1)})
    Image.fromarray(PIXELS[0]).save(tmp_path / "a/1.png", exif=exif)
    x, _ = all_rows(load(tmp_path, clients=2).train)
    assert torch.equal(x[0], EXPECTED[0].rot90(-1, (1, 2)))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a/1.png": PIXELS[0], "b/c/1.png": PIXELS[1]}, "c/1.png lies at another depth"),
        ({"1.png": PIXELS[0]}, "no folders to give their classes"),
        ({"a/1.png": PIXELS[0, ..., 0].astype(np.uint16)}, "more than 8 bits"),
        ({"a/1.png": PIXELS[0]}, "every row is of the class 'a'"),
        ({}, "nothing that can be read"),
    ],
)
def test_bad_folders(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, files))


def test_a_damaged_image_is_named(tmp_path):
    path = write(tmp_path, {"a/1.png": PIXELS[0], "b/2.png": PIXELS[1]}) / "b/2.png"
    for content in path.read_bytes()[:70], b"%!PS-Adobe-3.0 EPSF-3.0":
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"b/2\.png: it cannot be read as an image"):
            load(tmp_path)
