import hashlib
import io
import os
import pickle
import struct
import tarfile
from dataclasses import replace

import numpy as np
import pytest

from fedsim.data.builtin.cifar import CIFAR10, CIFAR100, PYTHON_VERSIONS, load_cifar
from fedsim.errors import InputError
from tests.data.loading import load

PIXELS = np.random.default_rng(0).integers(256, size=(12, 3, 32, 32), dtype=np.uint8)


def files_of(cifar):
    """A record is its labels, then the red, green and blue planes. Row i has the class i % 10."""
    coarse = [19] * (cifar is CIFAR100)
    records = [bytes([*coarse, row % 10]) + image.tobytes() for row, image in enumerate(PIXELS)]
    size = 10 // (len(cifar.batches) - 1)
    files = {n: b"".join(records[i * size : (i + 1) * size]) for i, n in enumerate(cifar.batches)}
    return files | {cifar.names_file: "".join(f"c{n}\n" for n in range(cifar.classes)).encode()}


def pack(files, prefix, mode="w:gz"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{prefix}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def assert_is_the_tiny_set(source, cifar):
    np.testing.assert_allclose(source.examples.x, PIXELS / 255, rtol=1e-6)
    assert source.examples.y.tolist() == [*range(10), 0, 1]
    assert source.test_rows == 2
    assert source.target.classes == tuple(f"c{n}" for n in range(cifar.classes))


@pytest.mark.parametrize("cifar", [CIFAR10, CIFAR100], ids=["10", "100"])
def test_packed_or_unpacked(cifar, tmp_path, caplog):
    files, archive = files_of(cifar), tmp_path / cifar.archive
    archive.write_bytes(pack(files, "../out"))
    archive.with_name("plain.tar").write_bytes(pack(files, cifar.folder, "w"))
    for place in tmp_path, archive, tmp_path / "plain.tar":
        assert_is_the_tiny_set(load_cifar(cifar, place), cifar)
    assert len(list(tmp_path.iterdir())) == 2 and not (tmp_path.parent / "out").exists()
    assert f"not the published {cifar.name}" in caplog.text and "has 12 images" in caplog.text
    archive.unlink()
    (tmp_path / cifar.folder).mkdir()
    for name, content in files.items():
        (tmp_path / cifar.folder / name).write_bytes(content)
    assert_is_the_tiny_set(load_cifar(cifar, tmp_path / cifar.folder), cifar)
    assert load(cifar.name, folder=tmp_path, clients=2).input_shape == (3, 32, 32)


def as_python_2(value):
    """The opcodes that Python 2 and its numpy wrote, with which the published files were made."""
    if isinstance(value, bytes | str):
        text = value.encode() if isinstance(value, str) else value
        return b"T" + struct.pack("<i", len(text)) + text
    if isinstance(value, int):
        return b"J" + struct.pack("<i", value)
    if isinstance(value, list):
        return b"](" + b"".join(map(as_python_2, value)) + b"e"
    if isinstance(value, dict):
        return b"}(" + b"".join(as_python_2(k) + as_python_2(v) for k, v in value.items()) + b"u"
    return b"".join(
        [
            b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01",
            *map(as_python_2, value.shape),
            b"\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R",
            b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb",
            b"\x88" if np.isfortran(value) else b"\x89",
            as_python_2(value.tobytes("A")) + b"tb",
        ]
    )


def pickled_files_of(cifar, order="C"):
    prefix, version = "fine_" * (cifar is CIFAR100), PYTHON_VERSIONS[cifar.name]
    size = 10 // (len(cifar.batches) - 1)
    contents = {
        version.names_file: {f"{prefix}label_names": [f"c{n}" for n in range(cifar.classes)]}
    }
    for at, name in enumerate(version.batches):
        rows = range(12)[at * size : (at + 1) * size]
        contents[name] = {
            "data": np.asarray(PIXELS[rows].reshape(len(rows), -1), order=order),
            f"{prefix}labels": [row % 10 for row in rows],
            "coarse_labels": [19] * len(rows),
        }
    return {name: b"\x80\x02" + as_python_2(value) + b"." for name, value in contents.items()}


@pytest.mark.filterwarnings("ignore:.*(numpy.core|align)")
@pytest.mark.parametrize(("cifar", "order"), [(CIFAR10, "C"), (CIFAR100, "F")], ids=["10", "100"])
def test_the_python_version_as_torchvision_leaves_it(cifar, order, tmp_path):
    files, version = pickled_files_of(cifar, order), PYTHON_VERSIONS[cifar.name]
    by_torchvision = pickle.loads(files[version.batches[-1]], encoding="latin1")
    np.testing.assert_array_equal(by_torchvision["data"].reshape(-1, 3, 32, 32), PIXELS[10:])
    (archive := tmp_path / version.archive).write_bytes(pack(files, version.folder))
    for place in tmp_path, archive:
        assert_is_the_tiny_set(load_cifar(cifar, place), cifar)
    archive.write_bytes(b"not read, as the files are there")
    (home := tmp_path / version.folder).mkdir()
    for name, content in files.items():
        (home / name).write_bytes(content)
    (home / version.batches[-1]).write_bytes(pickle.dumps(by_torchvision, 4))  # by Python 3
    for place in tmp_path, home:
        assert_is_the_tiny_set(source := load_cifar(cifar, place), cifar)
    assert source.examples.x.is_contiguous()


def test_a_pickle_runs_no_code_and_must_hold_images(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    image = np.zeros((1, 3072), np.uint8)
    faults = {
        r"mkdir', which is not run": {"data": MakesFolder()},
        "not of bytes": {"data": np.array([[None]]), "fine_labels": [0]},
        "for each of its 2 labels": {"data": image, "fine_labels": [0, 1]},
        "no list of whole numbers": {"data": image, "fine_labels": [0.5]},
        "the label -1": {"data": image, "fine_labels": [-1]},
        "not a pickle of plain values": [1],
    }
    for message, batch in faults.items():
        for name in "train", "test":
            (tmp_path / name).write_bytes(pickle.dumps(batch, 4))
        with pytest.raises(InputError, match=message):
            load_cifar(CIFAR100, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_one_download_which_is_checked_each_time(server, tmp_path):
    content = pack(files_of(CIFAR10), CIFAR10.folder)
    url, checksum = f"{server.url}/tiny.tar.gz", hashlib.md5(content).hexdigest()
    cifar, kept = replace(CIFAR10, url=url, checksum=checksum), tmp_path / "cache/cifar10"
    server.files["/tiny.tar.gz"] = content[:-1]
    with pytest.raises(InputError, match="does not have the published checksum"):
        load_cifar(cifar, None)
    assert not list(kept.iterdir())
    server.requests.clear()
    server.files["/tiny.tar.gz"] = content
    for _ in range(2):
        assert_is_the_tiny_set(load_cifar(cifar, None), cifar)
    assert len(server.requests) == 1
    (kept / "tiny.tar.gz").write_bytes(content[:-1])
    with pytest.raises(InputError, match=r"checksum.*Delete it"):
        load_cifar(cifar, None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pack(files_of(CIFAR10), "a")[:-99], "truncated"),
        (b"<html>Moved</html>", "not a valid archive"),
        (pack({"readme.html": b"<p>"}, "a"), "lacks data_batch_1.bin"),
        (pack({"data_batch_1": b"\x80"}, "a"), "data_batch_1 is not a pickle"),
        (pack(files_of(CIFAR10) | {"test_batch.bin": bytes(3074)}, "a"), "not whole records"),
        (pack(files_of(CIFAR10) | {"test_batch.bin": b"\x0a" * 3073}, "a"), "the label 10"),
    ],
    ids=range(6),
)
def test_damaged_archives(tmp_path, content, message):
    with pytest.raises(InputError, match="holds neither"):
        load_cifar(CIFAR10, tmp_path)
    (tmp_path / CIFAR10.archive).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_cifar(CIFAR10, tmp_path)
