"""Convolution, pooling and normalisation, with the lanes side by side in an image's channels.

Activations stay channels-last from one rule to the next, so nothing is copied between layers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsim.vmap.program import Lanes, Rules


def conv2d(
    lanes: Lanes,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if input.ndim != 4 or isinstance(weight, nn.Parameter):  # a weight that all lanes share
        return NotImplemented

    def all_lanes(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return convolve(x, weight, bias, (stride, padding, dilation), groups)

    return lanes.stacked(all_lanes, input, weight, bias)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple[Any, Any, Any], groups: int
) -> Tensor:
    """Each lane's own convolution, as one grouped one. `geometry` is stride, padding, dilation."""
    y = F.conv2d(_side_by_side(x), weight.flatten(0, 1), None, *geometry, groups * len(x))
    if bias is not None:  # oneDNN takes longer over its gradient than over the weight's
        y += bias.reshape(-1, 1, 1)
    return _apart(y, len(x))


def _pool(
    pool: Callable[..., Tensor], lanes: Lanes, input: Tensor, *args: Any, **kw: Any
) -> Tensor:
    if input.ndim != 4:
        return NotImplemented

    def all_lanes(x: Tensor) -> Tensor:
        y = pool(_side_by_side(x), *args, **kw)
        if y.requires_grad:  # or a gradient from `flatten` has the larger tensors reordered
            y.register_hook(_channels_last)
        return _apart(y, len(x))

    return lanes.stacked(all_lanes, input)


def _channels_last(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous(memory_format=torch.channels_last)


def batch_norm(
    lanes: Lanes,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """One call for all lanes. Under vmap, cuDNN's fails on channels-last input."""
    if input.ndim != 4:
        return NotImplemented

    def all_lanes(x: Tensor, *stacks: Tensor | None) -> Tensor:
        join = Tensor.view if training else Tensor.reshape  # training updates these in place
        mean, var = (t if t is None else join(t, [-1]) for t in stacks[:2])
        weight, bias = (t if t is None else t.flatten() for t in stacks[2:])
        y = F.batch_norm(_side_by_side(x), mean, var, weight, bias, training, momentum, eps)
        return _apart(y, len(x))

    return lanes.stacked(all_lanes, input, running_mean, running_var, weight, bias)


def group_norm(lanes: Lanes, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """vmap's own rule fails on channels-last input."""
    return F.group_norm(lanes.stacked(Tensor.contiguous, input), *args, **kwargs)


def view(lanes: Lanes, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`x.view(-1, n)` counts on the usual memory order, which the rules above do not keep."""
    try:
        return input.view(*args, **kwargs)
    except RuntimeError:
        return input.reshape(*args, *kwargs.values())


def _side_by_side(x: Tensor) -> Tensor:
    """`[lanes, B, C, H, W]` as channels-last `[B, lanes * C, H, W]`."""
    x = x.permute(1, 3, 4, 0, 2)
    # Flattened first, so that even a single channel gets the strides that mean channels-last.
    return x.flatten().view(*x.shape[:3], -1).permute(0, 3, 1, 2)


def _apart(x: Tensor, count: int) -> Tensor:
    return x.unflatten(1, (count, -1)).transpose(0, 1)


POOLS = (F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d)

RULES: Rules = {
    F.conv2d: conv2d,
    F.batch_norm: batch_norm,
    F.group_norm: group_norm,
    Tensor.view: view,
    **{pool: partial(_pool, pool) for pool in POOLS},
}
