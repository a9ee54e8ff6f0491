"""Layer rules: replacements for the torch functions for which vmap is slow, wrong or missing.

Convolution, pooling and normalisation put the copies side by side in an image's channels. Their
activations stay channels-last from one rule to the next, so nothing is moved between layers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from fedsim.vmap.program import Copies, Rule, Rules
from fedsim.vmap.recurrent import CELLS, recurrent


def conv2d(
    copies: Copies,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if input.ndim != 4 or isinstance(weight, nn.Parameter):  # a weight that all copies share
        return NotImplemented

    def all_copies(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return convolve(x, weight, bias, (stride, padding, dilation), groups)

    return copies.stacked(all_copies, input, weight, bias)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple[Any, Any, Any], groups: int
) -> Tensor:
    """Each copy's own convolution, as one grouped one. `geometry` is stride, padding, dilation."""
    y = F.conv2d(_side_by_side(x), weight.flatten(0, 1), None, *geometry, groups * len(x))
    if bias is not None:  # oneDNN takes longer over its gradient than over the weight's
        y += bias.reshape(-1, 1, 1)
    return _apart(y, len(x))


def _pool(
    pool: Callable[..., Tensor], copies: Copies, input: Tensor, *args: Any, **kw: Any
) -> Tensor:
    if input.ndim != 4:
        return NotImplemented

    def all_copies(x: Tensor) -> Tensor:
        y = pool(_side_by_side(x), *args, **kw)
        if y.requires_grad:  # or a gradient from `flatten` has the larger tensors reordered
            y.register_hook(_channels_last)
        return _apart(y, len(x))

    return copies.stacked(all_copies, input)


def _channels_last(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous(memory_format=torch.channels_last)


def batch_norm(
    copies: Copies,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """One call for all copies. Under vmap, cuDNN's fails on channels-last input."""
    if input.ndim != 4:
        return NotImplemented

    def all_copies(x: Tensor, *stacks: Tensor | None) -> Tensor:
        join = Tensor.view if training else Tensor.reshape  # training updates these in place
        mean, var = (t if t is None else join(t, [-1]) for t in stacks[:2])
        weight, bias = (t if t is None else t.flatten() for t in stacks[2:])
        y = F.batch_norm(_side_by_side(x), mean, var, weight, bias, training, momentum, eps)
        return _apart(y, len(x))

    return copies.stacked(all_copies, input, running_mean, running_var, weight, bias)


def group_norm(copies: Copies, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """vmap's own rule fails on channels-last input."""
    return F.group_norm(copies.stacked(Tensor.contiguous, input), *args, **kwargs)


def view(copies: Copies, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`x.view(-1, n)` counts on the usual memory order, which the rules above do not keep."""
    try:
        return input.view(*args, **kwargs)
    except RuntimeError:
        return input.reshape(*args, *kwargs.values())


def _side_by_side(x: Tensor) -> Tensor:
    """`[copies, B, C, H, W]` as channels-last `[B, copies * C, H, W]`."""
    x = x.permute(1, 3, 4, 0, 2)
    # Flattened first, so that even a single channel gets the strides that mean channels-last.
    return x.flatten().view(*x.shape[:3], -1).permute(0, 3, 1, 2)


def _apart(x: Tensor, count: int) -> Tensor:
    return x.unflatten(1, (count, -1)).transpose(0, 1)


def embedding(
    copies: Copies,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """vmap joins the copies' tables into one, which loses `padding_idx` and the bounds check."""
    if isinstance(weight, nn.Parameter):  # a table that all copies share
        return NotImplemented
    if max_norm is not None or scale_grad_by_freq:
        raise NotImplementedError("an embedding with max_norm or scale_grad_by_freq")
    return holding_padding(copies.stacked(look_up, input, weight), input, padding_idx, len(weight))


def look_up(ids: Tensor, tables: Tensor) -> Tensor:
    """Each copy's `ids` in its own table."""
    rows = ids.reshape(len(ids), -1, 1).long().expand(-1, -1, tables.shape[2])
    return tables.gather(1, rows).view(*ids.shape, -1)


def holding_padding(vectors: Tensor, ids: Tensor, padding_idx: int | None, size: int) -> Tensor:
    """No gradient reaches the padding token's vector."""
    if padding_idx is None:
        return vectors
    return torch.where((ids == padding_idx % size).unsqueeze(-1), vectors.detach(), vectors)


def one_by_one(function: Callable[..., Any], copies: Copies, *args: Any, **kwargs: Any) -> Any:
    """Right for any function without side effects, and no faster than a loop."""
    leaves, structure = tree_flatten((args, kwargs))

    def one_copy(tensors: tuple[Tensor, ...]) -> Any:
        own = iter(tensors)
        filled = [next(own) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(filled, structure)
        return function(*args, **kwargs)

    def all_copies(*stacks: Tensor) -> Any:
        results = [one_copy(tensors) for tensors in zip(*stacks, strict=True)]
        if isinstance(results[0], Tensor):
            return torch.stack(results)
        return tuple(torch.stack(parts) for parts in zip(*results, strict=True))

    return copies.stacked(all_copies, *(leaf for leaf in leaves if isinstance(leaf, Tensor)))


def _recurrent(function: Callable[..., Any], copies: Copies, *args: Any, **kwargs: Any) -> Any:
    cell = None if kwargs else CELLS.get(function)
    result = recurrent(cell, copies, *args) if cell else NotImplemented
    return one_by_one(function, copies, *args, **kwargs) if result is NotImplemented else result


POOLS = (F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d)
RECURRENT: tuple[Callable[..., Any], ...] = (
    *CELLS,
    *(torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell),
)

RULES: Rules = {
    F.conv2d: conv2d,
    F.batch_norm: batch_norm,
    F.group_norm: group_norm,
    Tensor.view: view,
    F.embedding: embedding,
    **{pool: partial(_pool, pool) for pool in POOLS},
    **{function: partial(_recurrent, function) for function in RECURRENT},
}
# Per-example clipping never uses these: a rule that mixed its copies would void the guarantee.
USER_RULES: dict[Callable[..., Any], Rule] = {}


def layer_rule(function: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """A decorator: the batched engine calls `rule(lanes, *arguments)` in place of `function`.

    The rule sees tensors as one client does. `lanes.stacked(f, *tensors)` calls `f` once, with a
    leading axis of clients on each tensor and on its result. Return `NotImplemented` to decline.
    """

    def register(rule: Rule) -> Rule:
        USER_RULES[function] = rule
        return rule

    return register
