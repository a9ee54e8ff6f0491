"""Embeddings and recurrent layers, which vmap gets wrong or refuses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from fedsim.vmap.program import Lanes, Rules


def embedding(
    lanes: Lanes,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """vmap joins the lanes' tables into one, which loses `padding_idx` and the bounds check."""
    if isinstance(weight, nn.Parameter):  # a table that all lanes share
        return NotImplemented
    if max_norm is not None or scale_grad_by_freq:
        raise NotImplementedError("an embedding with max_norm or scale_grad_by_freq")
    return holding_padding(lanes.stacked(look_up, input, weight), input, padding_idx, len(weight))


def look_up(ids: Tensor, tables: Tensor) -> Tensor:
    """Each lane's `ids` in its own table."""
    rows = ids.reshape(len(ids), -1, 1).long().expand(-1, -1, tables.shape[2])
    return tables.gather(1, rows).view(*ids.shape, -1)


def holding_padding(vectors: Tensor, ids: Tensor, padding_idx: int | None, size: int) -> Tensor:
    """No gradient reaches the padding token's vector."""
    if padding_idx is None:
        return vectors
    return torch.where((ids == padding_idx % size).unsqueeze(-1), vectors.detach(), vectors)


def lane_by_lane(function: Callable[..., Any], lanes: Lanes, *args: Any, **kwargs: Any) -> Any:
    """Right for any function without side effects, and no faster than a loop."""
    leaves, structure = tree_flatten((args, kwargs))

    def one_lane(tensors: tuple[Tensor, ...]) -> Any:
        own = iter(tensors)
        filled = [next(own) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(filled, structure)
        return function(*args, **kwargs)

    def all_lanes(*stacks: Tensor) -> Any:
        results = [one_lane(tensors) for tensors in zip(*stacks, strict=True)]
        if isinstance(results[0], Tensor):
            return torch.stack(results)
        return tuple(torch.stack(parts) for parts in zip(*results, strict=True))

    return lanes.stacked(all_lanes, *(leaf for leaf in leaves if isinstance(leaf, Tensor)))


LANE_BY_LANE = (
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
    *(torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell),
)

RULES: Rules = {
    F.embedding: embedding,
    **{function: partial(lane_by_lane, function) for function in LANE_BY_LANE},
}
