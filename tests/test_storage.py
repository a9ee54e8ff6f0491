"""State comes back as it was saved, and no damage to its file goes unnoticed."""

from collections import Counter, OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch

from fedsim.errors import InputError
from fedsim.files import AppendLog
from fedsim.storage import load_state, load_tensors, save_state, save_tensors

DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64, torch.complex128]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    else:
        assert repr(found) == repr(expected)


def damaged_copies(content):
    """With each byte zeroed, each byte's lowest bit flipped, and cut at each length."""
    for at, byte in enumerate(content):
        yield from (content[:at] + bytes([b]) + content[at + 1 :] for b in {0, byte ^ 1} - {byte})
        yield content[:at]


def test_a_state_comes_back_with_its_types_values_and_order(path):
    large, grid = torch.rand(300, 300), torch.rand(3, 4)
    state = {
        "scalars": [None, True, 2**70, 0.1, float("nan"), -float("inf"), "é\0\ud800", "tensor"],
        "nests": ((), [], {}, ["list", []], {3: "a", (1, 2): "b"}, Counter([5, 5])),
        "ordered": OrderedDict(z=1, a=2),
        "dtypes": [torch.arange(n).to(dtype) for dtype in DTYPES for n in (3, 2)],
        "shapes": [torch.tensor(1.5), torch.zeros(0, 3), grid.T, grid[:1, 2], grid.to_sparse()],
        "alone": [torch.zeros(0, dtype=torch.int16), torch.arange(6, dtype=torch.int32)[::2][:1]],
        "shared": [large, large, large.T],
        "arrays": [np.arange(6).reshape(2, 3)[::-1], np.array(0.5), *np.eye(2, dtype=np.uint32)],
    }
    save_state(path, state)
    assert_same(load_state(path), state)


def test_what_cannot_be_saved_leaves_the_file_as_it_was(path):
    save_state(path, {"a": np.int64(1)})
    with pytest.raises(TypeError, match="a set cannot be saved"):
        save_state(path, {"a": {1}})
    assert load_state(path) == {"a": 1}


def test_many_small_tensors_are_one_entry_and_come_back_apart(path):
    save_state(path, {client: torch.full([2], float(client)) for client in range(1000)})
    assert len(safetensors.torch.load_file(path)) == 1
    last = load_state(path)[999]
    assert (last.tolist(), last.untyped_storage().nbytes()) == ([999, 999], 8)


def test_any_damage_to_a_state_is_named(path):
    save_state(path, {"round": 3, "model": torch.rand(4), "steps": np.array([1, 2])})
    for content in damaged_copies(path.read_bytes()):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"state\.safetensors (is damaged|has format 3)"):
            load_state(path)


def test_damage_to_named_tensors_is_named_or_left_them_as_they_were(path):
    tensors = {"z": torch.rand(2, 3), "a": torch.tensor(7)}
    save_tensors(path, tensors)
    for content in damaged_copies(path.read_bytes()):
        path.write_bytes(content)
        try:
            found = load_tensors(path)
        except InputError as error:
            assert "state.safetensors is damaged" in str(error)
        else:  # the metadata's key was hit, so it reads as another tool's file
            assert b'"fedsim"' not in content or b"__metadata__" not in content
            torch.testing.assert_close(found, tensors, rtol=0, atol=0)


def test_named_tensors_keep_their_order_and_other_tools_read_them(path):
    tensors = {"1/z": torch.rand(2, 3).T, "10/a": torch.zeros(0), "1/b": torch.ones(1).bfloat16()}
    save_tensors(path, tensors)
    assert_same(load_tensors(path), tensors)
    assert list(load_tensors(path, "1/")) == ["z", "b"]
    torch.testing.assert_close(plain := safetensors.torch.load(path.read_bytes()), tensors)
    safetensors.torch.save_file(plain, path)
    assert list(load_tensors(path)) == ["1/b", "1/z", "10/a"]


def test_a_log_writes_over_a_torn_line(path):
    path.write_bytes(b"one\ntwo\nthr")
    log = AppendLog(path)
    assert log.read() == (b"one\ntwo\n", b"thr")
    log.append(b"3\n")
    assert path.read_bytes() == b"one\ntwo\n3\n"
    log.cut(4)
    assert path.read_bytes() == b"one\n"
