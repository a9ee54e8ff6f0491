"""The quick matrix products and patches, against torch's own."""

import platform

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fedsim.dpsgd.ghost_hooks import Window
from fedsim.vmap import matmul


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    monkeypatch.setattr(matmul, "_USES_ONEDNN", matmul._HAS_ONEDNN)


@pytest.mark.parametrize("stack", [(), (1,), (3,)])
@pytest.mark.parametrize("rows", [5, 128, 333])
def test_products_and_their_gradient(stack, rows):
    x, matrix = torch.randn(*stack, rows, 300), torch.randn(*stack, 120, 300).mT
    found = matmul.matmul(x.requires_grad_(), matrix)
    close = {"atol": 2e-4, "rtol": 0, "check_dtype": False}
    torch.testing.assert_close(found, x.double() @ matrix.double(), **close)
    upstream = torch.randn_like(found)
    (gradient,) = torch.autograd.grad(found, x, upstream)
    torch.testing.assert_close(gradient, upstream.double() @ matrix.double().mT, **close)
    outer = matmul.summed_outer(upstream, x.detach())
    torch.testing.assert_close(outer, upstream.double().mT @ x.double(), **close)


def test_onednn_is_found_and_sees_few_shapes():
    counts = {matmul._fast_rows(torch.empty(n, 300), 300) for n in range(1, 8192)}
    assert len(counts - {0}) == (28 if platform.machine() in ("x86_64", "AMD64") else 0)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(pairs(1, 4), pairs(1, 3), pairs(0, 2), pairs(1, 2), st.sampled_from([1, 3, 9]))
def test_patches_and_their_gradient_give_the_convolution(kernel, stride, padding, gap, channels):
    x = torch.randn(2, channels, 9, 8, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(4, channels, *kernel, dtype=torch.float64)
    expected = F.conv2d(x, weight, None, stride, padding, gap)
    patches = Window(kernel, stride, padding, gap).patches(x)
    found = (patches @ weight.movedim(1, -1).flatten(1).T).movedim(-1, 1)
    torch.testing.assert_close(found, expected)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, upstream) for y in (found, expected)))
