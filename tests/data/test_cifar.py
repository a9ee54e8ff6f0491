import hashlib
import io
import tarfile
from dataclasses import replace

import numpy as np
import pytest

from fedsim.data.builtin.cifar import CIFAR10, CIFAR100, load_cifar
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
        (pack({"data_batch_1": b"\x80"}, "a"), "lacks data_batch_1.bin"),
        (pack(files_of(CIFAR10) | {"test_batch.bin": bytes(3074)}, "a"), "not whole records"),
        (pack(files_of(CIFAR10) | {"test_batch.bin": b"\x0a" * 3073}, "a"), "the label 10"),
    ],
    ids=range(5),
)
def test_damaged_archives(tmp_path, content, message):
    with pytest.raises(InputError, match="holds neither"):
        load_cifar(CIFAR10, tmp_path)
    (tmp_path / CIFAR10.archive).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_cifar(CIFAR10, tmp_path)
