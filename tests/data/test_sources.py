import gzip
import hashlib
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pooch
import pytest
import torch
from sklearn.datasets import load_digits

from fedsim.data.builtin import download, mnist, sources
from fedsim.data.builtin.sources import load_source
from fedsim.errors import InputError

PIXELS = np.random.default_rng(0).integers(256, size=(9, 4, 5), dtype=np.uint8)
LABELS = np.arange(9, dtype=np.uint8) % 3


def encode(array):
    return struct.pack(f">xxBB{array.ndim}I", 8, array.ndim, *array.shape) + array.tobytes()


FILES = {
    "train-images-idx3-ubyte": encode(PIXELS[:6]),
    "train-labels-idx1-ubyte": encode(LABELS[:6]),
    "t10k-images-idx3-ubyte": encode(PIXELS[6:]),
    "t10k-labels-idx1-ubyte": encode(LABELS[6:]),
}
IMAGES, _, TEST_IMAGES, TEST_LABELS = FILES
PACKED = gzip.compress(FILES[IMAGES])


def write_files(folder):
    folder.mkdir(parents=True)
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    return folder


def assert_is_the_tiny_set(source):
    assert source.examples.x.dtype == torch.float32
    np.testing.assert_allclose(source.examples.x, PIXELS[:, None] / 255, rtol=1e-6)
    assert source.examples.y.dtype == torch.int64
    assert source.examples.y.tolist() == LABELS.tolist()
    assert (source.train_rows, source.test_rows) == (6, 3)


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "own")


@pytest.fixture
def host(server, tmp_path, monkeypatch):
    """The server publishes the source "tiny", which the cache and the system lack."""
    server.files |= {f"/{name}.gz": gzip.compress(content) for name, content in FILES.items()}
    server.cache, server.system = tmp_path / "cache/tiny", tmp_path / "system/tiny"
    checksums = tuple(hashlib.md5(content).hexdigest() for content in FILES.values())
    tiny = mnist.Published("tiny", server.url, checksums, ("a", "b", "c"))
    monkeypatch.setitem(sources.SOURCES, "tiny", partial(mnist.load_published, tiny))
    monkeypatch.setattr(mnist, "SYSTEM_FOLDER", server.system.parent)
    return server


def test_digits():
    source = load_source("digits")
    assert source.examples.x.shape == (1797, 1, 8, 8)
    assert (source.examples.x.min(), source.examples.x.max(), source.test_rows) == (0, 1, 0)
    assert source.target.classes == tuple("0123456789")


def test_the_real_fashion_mnist(fashion_mnist, caplog):
    source = load_source("fashion-mnist", fashion_mnist)
    assert source.examples.x.shape == (70_000, 1, 28, 28)
    assert source.examples.y[:60_000].bincount().tolist() == [6000] * 10
    assert source.examples.x[:60_000].mean().item() == pytest.approx(0.2860, abs=1e-4)
    assert source.target.classes[source.examples.y[0]] == "Ankle boot"
    assert not caplog.records


def test_a_folder_as_the_source_with_files_packed_or_not(folder):
    (folder / IMAGES).unlink()
    (folder / f"{IMAGES}.gz").write_bytes(PACKED)
    (folder / TEST_LABELS).rename(folder / f"{TEST_LABELS}.gz")  # as a browser leaves it
    source = load_source(str(folder))
    assert_is_the_tiny_set(source)
    assert source.target.classes == ("0", "1", "2")


def test_other_data_under_a_published_name_is_used_with_a_warning(folder, caplog):
    source = load_source("fashion-mnist", folder)
    assert_is_the_tiny_set(source)
    assert source.target.classes == ("0", "1", "2")
    assert "not the published fashion-mnist" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (IMAGES, b"", "truncated"),
        (IMAGES, FILES[IMAGES][:-1], "truncated"),
        (IMAGES, PACKED[:-20], "truncated"),
        (IMAGES, PACKED[:-8] + bytes(8), "corrupt"),
        (IMAGES, PACKED[:10] + b"\xff" * 40, "corrupt"),
        (IMAGES, FILES[IMAGES] + b"x", "corrupt"),
        (IMAGES, b"<html>Please sign in</html>", "not a 3-dimensional IDX file"),
        (IMAGES, encode(PIXELS[:0]), "no data"),
        (TEST_LABELS, encode(LABELS), "9 labels for the 3 images"),
        (TEST_IMAGES, encode(PIXELS[6:, :2]), r"size \(2, 5\)"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_damaged_file_is_named_with_cause_and_cure(folder, name, content, cause):
    (folder / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} .*{cause}.*Replace it"):
        load_source(str(folder))


def test_settings_that_cannot_be_meant(folder):
    with pytest.raises(InputError, match="Did you mean 'fashion-mnist'"):
        load_source("fashion_mnist")
    for source in "digits", str(folder):
        with pytest.raises(InputError, match=r"Remove data\.folder"):
            load_source(source, folder)


def test_a_named_folder_is_never_made_up_for_by_a_download(host, folder):
    (folder / TEST_LABELS).unlink()
    with pytest.raises(InputError, match=f"lacks {TEST_LABELS}"):
        load_source("tiny", folder)
    with pytest.raises(InputError, match="not a folder"):
        load_source("tiny", folder / "absent")
    assert not host.requests


def test_the_system_package_is_preferred_and_checked(host):
    write_files(host.system)
    assert_is_the_tiny_set(load_source("tiny"))
    (host.system / IMAGES).write_bytes(encode(PIXELS[1:7]))
    with pytest.raises(InputError, match=f"{IMAGES} does not have the checksum.*Reinstall"):
        load_source("tiny")
    assert not host.requests


def test_files_are_downloaded_once_even_by_runs_that_start_together(host, caplog, monkeypatch):
    monkeypatch.setattr(pooch.get_logger(), "handlers", [caplog.handler])  # in place of stderr
    with ThreadPoolExecutor() as pool:
        loaded = list(pool.map(load_source, ["tiny"] * 3))
    for source in [*loaded, load_source("tiny")]:
        assert_is_the_tiny_set(source)
        assert source.target.classes == ("a", "b", "c")
    assert sorted(host.requests) == sorted(host.files)
    assert f"Downloading file '{IMAGES}.gz'" in caplog.text


def test_a_failed_download_is_tried_again_after_a_pause(host):
    host.refusals = download.RETRIES
    assert_is_the_tiny_set(load_source("tiny"))
    assert host.requests[:3] == [f"/{IMAGES}.gz"] * 3 and len(host.pauses) == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "404"), (PACKED[:-20], "truncated"), (gzip.compress(b"other"), "checksum")],
    ids=["absent", "cut short", "altered"],
)
def test_a_bad_download_leaves_nothing_and_can_be_repeated(host, content, cause):
    del host.files[f"/{IMAGES}.gz"]
    if content:
        host.files[f"/{IMAGES}.gz"] = content
    with pytest.raises(InputError, match=rf"{IMAGES}.*{cause}.*data\.folder"):
        load_source("tiny")
    assert not list(host.cache.iterdir()) and len(host.requests) == 1 + download.RETRIES
    host.files[f"/{IMAGES}.gz"] = PACKED
    assert_is_the_tiny_set(load_source("tiny"))


def test_a_silent_host_times_out(host, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.05)
    host.answering.clear()
    with pytest.raises(InputError, match="timed out"):
        load_source("tiny")


def test_the_cure_for_a_damaged_cache_works(host):
    load_source("tiny")
    (host.cache / f"{IMAGES}.gz").write_bytes(PACKED[:30])
    with pytest.raises(InputError, match=r"truncated.*Delete it"):
        load_source("tiny")
    (host.cache / f"{IMAGES}.gz").unlink()
    assert_is_the_tiny_set(load_source("tiny"))
    assert host.requests[4:] == [f"/{IMAGES}.gz"]


def test_a_cache_that_cannot_be_written(host):
    host.cache.parent.write_text("a file in the way")
    with pytest.raises(InputError, match="Cannot save tiny"):
        load_source("tiny")


def test_the_digits_are_scikit_learns():
    examples, (pixels, labels) = load_source("digits", None).examples, load_digits(return_X_y=True)
    assert (16 * examples.x).flatten(1).tolist() == pixels.tolist()
    assert examples.y.tolist() == labels.tolist()
