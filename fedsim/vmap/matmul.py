"""Matrix products over many rows, by oneDNN where that pays.

On a CPU, `torch.mm` uses MKL, which runs at half oneDNN's speed on AMD's Zen 5. Without AVX-512
they are level, and oneDNN's copies only cost time. It compiles and keeps a kernel for each shape,
so it gets only row counts from a short list, and `torch.mm` gets the few rows that are left over.
The choice follows from the processor and the shapes alone.
"""

from typing import Any

import torch
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_USES_ONEDNN = _HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"
_LEAST_ROWS, _LEAST_WORK = 64, 2**22  # multiplications; below, a call costs more than it saves


def matmul(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix`, for matrices or equally long stacks of them. `matrix` is a constant."""
    if not (count := _fast_rows(rows, matrix.shape[-1])):
        return rows @ matrix
    if rows.requires_grad and torch.is_grad_enabled():
        return _Matmul.apply(rows, matrix)
    if rows.ndim == 3:
        return _stacked([matmul(*pair) for pair in zip(rows, matrix, strict=True)])
    most = _linear(rows[:count], matrix.T)
    return most if count == len(rows) else torch.cat([most, rows[count:] @ matrix])


def summed_outer(left: Tensor, right: Tensor) -> Tensor:
    """`left.mT @ right`: the sum of the rows' outer products. Neither may need a gradient."""
    if not (count := _fast_rows(left, right.shape[-1])):
        return left.mT @ right
    if left.ndim == 3:
        return _stacked([summed_outer(*pair) for pair in zip(left, right, strict=True)])
    most = _linear(left[:count].T, right[:count].T)
    return most if count == len(left) else most.addmm_(left[count:].T, right[count:])


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(matrix)
        return matmul(rows, matrix)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return matmul(gradients[0], ctx.saved_tensors[0].mT), None


def _fast_rows(rows: Tensor, other_width: int) -> int:
    """Their number, cut to its three leading bits. Zero if oneDNN is not to be used."""
    count, width = rows.shape[-2:]
    applies = _USES_ONEDNN and rows.is_cpu and rows.dtype == torch.float32
    if not applies or count < _LEAST_ROWS or count * width * other_width < _LEAST_WORK:
        return 0
    spare = count.bit_length() - 3
    return count >> spare << spare if torch.backends.mkldnn.enabled else 0


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def _stacked(parts: list[Tensor]) -> Tensor:
    return parts[0][None] if len(parts) == 1 else torch.stack(parts)
