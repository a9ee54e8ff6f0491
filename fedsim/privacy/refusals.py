"""Models for which a mechanism's guarantee would not hold."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedsim.errors import InputError
from fedsim.lanes.probing import draws_random_numbers, probe_copy, without_dropout

_SWAP = "Use nn.GroupNorm or nn.LayerNorm in its place"


def refuse_leaky_layers(model: nn.Module) -> None:
    """Layers through which one example reaches the model without being clipped."""
    for name, module in model.named_modules():
        layer = f"the layer {name!r} ({type(module).__name__})"
        if isinstance(module, _BatchNorm):
            raise InputError(
                f"Sample-level privacy cannot cover {layer}: it mixes examples. {_SWAP}."
            )
        if getattr(module, "track_running_stats", False):
            raise InputError(
                f"Sample-level privacy cannot cover {layer}: it keeps running statistics. "
                f"{_SWAP}, or set track_running_stats=False."
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise InputError(
                f"Sample-level privacy cannot cover {layer}: with max_norm it rewrites the rows "
                "that it looks up. Remove max_norm."
            )


@contextmanager
def holding_state(model: nn.Module) -> Iterator[None]:
    """Refuse, and undo, whatever a forward pass writes into the model's buffers."""
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    try:
        yield
    finally:
        changed = [n for n, b in model.named_buffers() if n not in before or _differ(b, before[n])]
        for name in changed:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, before.get(name))
    if changed:
        raise InputError(
            f"Privacy cannot cover the buffer {changed[0]!r}, which changes in training and is "
            f"neither clipped nor noised. {_SWAP}, or set track_running_stats=False, or remove it."
        )


def _differ(a: Tensor, b: Tensor) -> bool:
    return a.shape != b.shape or not bool(((a == b) | (a.isnan() & b.isnan())).all())


@torch.no_grad()
def refuse_changing_buffers(model: nn.Module, x: Tensor) -> None:
    probe = probe_copy(model, dtype=None)
    with holding_state(probe):
        probe(x.clone())


@torch.no_grad()
def refuse_mixing(model: nn.Module, x: Tensor) -> None:
    """Private training runs each example alone, so such a model would not be the one it tests."""
    probe = probe_copy(model, dtype=None)
    with without_dropout():
        if draws_random_numbers(probe, x):
            return
        together = probe(x.clone())
        alone = torch.cat([probe(row.clone()) for row in x.split(1)])
    if not (together - alone).norm() <= 5e-3 * together.norm():
        raise InputError(
            "Sample-level privacy cannot cover this model: an example's output depends on the "
            'rest of its batch. Normalise within each example, or use level = "client".'
        )
