"""Folders of images beside their masks or targets."""

import numpy as np
import pytest
import torch
from PIL import Image

from fedsim.data.examples import Resident
from fedsim.errors import InputError
from tests.data.loading import all_rows, load, own_rows

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(256, size=(4, 6, 8, 3), dtype=np.uint8)
MASKS = RNG.integers(3, size=(4, 6, 8), dtype=np.uint8)
PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0, *[224] * 759]


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path)


def write(folder, masks, name="masks/{}.png"):
    for at, mask in enumerate(masks):
        save(folder / f"images/{at}.png", PIXELS[at])
        save(folder / name.format(at), mask)
    return folder


def with_palette(mask, palette=PALETTE):
    image = Image.fromarray(mask)
    image.putpalette(palette)
    return image


def read(folder, **settings):
    federation = load(folder, clients=1, test_fraction=0.0, **settings)
    return all_rows(federation.train)[1], federation


@pytest.mark.parametrize(
    ("form", "name"),
    [
        (Image.fromarray, "masks/{}.png"),
        (with_palette, "SegmentationClass/{}.png"),
        (lambda mask: Image.fromarray(mask).convert("RGBA"), "Labels/{}_mask.png"),
        (lambda mask: Image.fromarray(mask.astype(np.uint16)), "annotations/{}.tif"),
    ],
)
def test_masks_as_they_are_saved(tmp_path, form, name):
    masks = MASKS.copy()
    masks[:, 0] = 255
    y, federation = read(write(tmp_path, map(form, masks), name))
    assert y.dtype == torch.int64
    assert y.tolist() == np.where(masks == 255, -100, masks.astype(int)).tolist()
    assert (federation.target.kind, federation.target.outputs) == ("pixels", 3)


@pytest.mark.parametrize(
    "layout",
    ["{split}/{client}/{role}", "{role}/{split}/{client}", "{client}/{split}/{role}"],
)
@pytest.mark.parametrize("is_large", [False, True])
def test_splits_and_clients_lie_above_or_below(tmp_path, request, layout, is_large):
    if is_large:
        request.getfixturevalue("all_large")
    places = [("train", "a"), ("train", "b"), ("train", "b"), ("test", "b")]
    for at, (split, client) in enumerate(places):
        for role, pixels in {"images": PIXELS[at], "masks": MASKS[at]}.items():
            folder = layout.format(split=split, client=client, role=role)
            save(tmp_path / folder / f"{at // 2}.png", pixels)
    federation = load(tmp_path)
    assert federation.client_names == ("a", "b")
    assert isinstance(federation.train.examples, Resident) != is_large
    for part, rows in (federation.train, [1, 2]), (federation.test, [3]):
        x, y = own_rows(part, 1)
        assert torch.equal(x, torch.from_numpy(PIXELS[rows]).permute(0, 3, 1, 2) / 255)
        assert torch.equal(y, torch.from_numpy(MASKS[rows]).long())


def test_a_mask_is_cut_like_its_image_and_never_blended(tmp_path):
    stripes = np.repeat([[9, 9, 0, 0, 2, 2, 9, 9]], 4, axis=0).astype(np.uint8)
    for at in range(2):
        save(tmp_path / f"images/{at}.png", stripes * 20 + at)
        save(tmp_path / f"masks/{at}.png", stripes)
    y, _ = read(tmp_path, image_size=8)
    assert y[0].tolist() == [[0] * 4 + [2] * 4] * 8


def test_a_photo_and_its_mask_are_both_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    write(tmp_path, MASKS[:1].transpose(0, 2, 1))
    Image.fromarray(PIXELS[0]).save(tmp_path / "images/0.png", exif=exif)
    y, federation = read(tmp_path)
    assert federation.input_shape == (3, 8, 6) and y[0].tolist() == MASKS[0].T.tolist()


@pytest.mark.parametrize(
    ("shades", "settings", "numbers"),
    [
        ([0, 255, 255], {"mask_values": [0, 255]}, [0, 1, 1]),
        ([1, 2, 3], {"mask_values": [2, 1], "ignore_values": [3]}, [1, 0, -100]),
        ([0, 128, 255], {"mask_values": [0, 128]}, [0, 1, -100]),
        ([0, 1, 2], {"ignore_values": [0]}, [-100, 1, 2]),
        ([0, 1, 200], {"num_classes": 201}, [0, 1, 200]),
    ],
)
def test_pixel_values_and_their_classes(tmp_path, shades, settings, numbers):
    y, federation = read(write(tmp_path, np.uint8(shades)[MASKS]), **settings)
    assert y.tolist() == np.array(numbers)[MASKS].tolist()
    is_counted = not settings.keys() & {"mask_values", "num_classes"}
    assert bool(federation.inferred) == is_counted


def test_255_is_a_class_among_more(tmp_path):
    mask = np.arange(300, dtype=np.uint16).reshape(15, 20)
    save(tmp_path / "images/a.png", mask.astype(np.uint8))
    save(tmp_path / "masks/a.png", mask)
    assert read(tmp_path)[0][0].tolist() == mask.tolist()


def test_a_black_and_white_jpeg(tmp_path):
    square = np.zeros((40, 40), dtype=np.uint8)
    square[11:29, 5:22] = 255
    save(tmp_path / "images/a.jpg", square)
    save(tmp_path / "masks/a.jpg", Image.fromarray(square).convert("RGB"))
    assert len(np.unique(Image.open(tmp_path / "masks/a.jpg"))) > 2
    assert read(tmp_path, mask_values=[0, 255])[0][0].tolist() == (square // 255).tolist()


def test_files_without_a_partner_are_reported(tmp_path, caplog):
    write(tmp_path, MASKS)
    (tmp_path / "masks/1.png").rename(tmp_path / "masks/7.png")
    assert read(tmp_path)[0].tolist() == MASKS[[0, 2, 3]].tolist()
    assert "Images with no mask, left out: 1" in caplog.text and "images/1.png" in caplog.text
    assert "Masks with no image, left out: 1" in caplog.text


@pytest.mark.parametrize(
    ("masks", "name", "settings", "message"),
    [
        (MASKS // 2 * 255, "masks/{}.png", {}, r"mask_values = \[0, 255\]"),
        (MASKS // 2 * 255, "masks/{}.png", {"num_classes": 2}, r"mask_values = \[0, 255\]"),
        (MASKS * 100, "masks/{}.png", {}, r"mask_values = \[0, 100, 200\]"),
        (MASKS, "masks/{}.png", {"mask_values": [0, 1]}, r"0\.png has pixels of the value 2"),
        (MASKS, "masks/{}.png", {"num_classes": 2}, "value 2, which data.num_classes"),
        (MASKS, "masks/{}.png", {"mask_values": [0, 1], "ignore_values": [1]}, "there twice"),
        (MASKS, "masks/{}.png", {"ignore_values": [0, 1, 2]}, "every pixel"),
        (MASKS, "masks/{}.jpg", {}, "JPEG blurs"),
        (MASKS, "masks/x{}.png", {}, "no image has a mask of the same name"),
        (MASKS[:, :5], "masks/{}.png", {"image_size": 4}, "8x5 pixels, but its image is 8x6"),
        (PIXELS, "masks/{}.png", {}, r"masks/0\.png: it is in colour"),
        (PIXELS, "targets/{}.png", {"mask_values": [0, 1]}, "only to folders of masks"),
        (
            [with_palette(MASKS[0]), with_palette(MASKS[1], PALETTE[3:])],
            *("masks/{}.png", {}, "with one palette"),
        ),
    ],
)
def test_refusals(tmp_path, masks, name, settings, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path, masks, name), **settings)


@pytest.mark.parametrize("is_large", [False, True])
def test_an_image_as_the_target(tmp_path, request, is_large):
    if is_large:
        request.getfixturevalue("all_large")
    grey = PIXELS[..., 0].repeat(2, axis=1)
    y, federation = read(write(tmp_path, grey, "targets/{}.png"))
    assert torch.equal(y, torch.from_numpy(grey)[:, None] / 255)
    assert (federation.target.kind, federation.target.outputs) == ("image", 12 * 8)


def test_white_in_a_file_of_one_bit(tmp_path):
    is_white = MASKS > 0
    assert read(write(tmp_path / "bits", is_white))[0].tolist() == is_white.tolist()
    mixed = write(tmp_path / "mixed", [is_white[0], *(is_white[1:] * np.uint8(255))])
    with pytest.raises(InputError, match=r"mask_values = \[0, 255\]"):
        read(mixed)
    assert read(mixed, mask_values=[0, 255])[0].tolist() == is_white.tolist()
