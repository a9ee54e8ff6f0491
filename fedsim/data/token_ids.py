"""Checking token ids on the host. On CUDA, one beyond its embedding ends every client's work.

One forward pass shows which of a row's values reach which embedding, so rows can be checked as
they are read. An id that the model computes cannot be followed, and stays unchecked.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from fedsim.data.examples import Block, Examples, Moment, OnDemand, Resident
from fedsim.data.federation import Indices
from fedsim.errors import InputError
from fedsim.inputs import Inputs, first_input, input_tensors

aten = torch.ops.aten
_LOOKUPS = {aten.embedding, aten._embedding_bag, aten._embedding_bag_forward_only}
_REARRANGING = {aten.clone, aten._unsafe_view}  # beside views


def needs_checks(model: nn.Module, x: Inputs) -> bool:
    """A CPU raises an error of its own, which fails one client and no other."""
    has_table = any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in model.modules())
    return has_table and not first_input(x).is_cpu


class Lookups(TorchDispatchMode):
    """Around `model(x)`: checks each lookup before it runs, and finds the `limits` of a row."""

    def __init__(self, x: Inputs) -> None:
        super().__init__()
        tensors = input_tensors(x)
        self.limits = torch.full([sum(t[0].numel() for t in tensors)], math.inf).double()
        places = torch.arange(len(self.limits)).split([t[0].numel() for t in tensors])
        # For a tensor that holds only the inputs' values: the place in its row of each.
        self._places = WeakIdKeyDictionary()
        for tensor, own in zip(tensors, places, strict=True):
            like = torch.empty_like(tensor, dtype=torch.long, device="cpu")
            self._places[tensor] = like.copy_(own.view(tensor.shape[1:]))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, func.overloadpacket
        if kind in _LOOKUPS:
            self._look_up(*args[:2])
        result = func(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and args[0] in self._places:
            places = self._places[args[0]]
            if func._schema.is_mutable:  # the model may bring them into range itself
                self._places.clear()
            elif kind is aten._to_copy:
                self._places[result] = places.clone()
            elif func.is_view or kind in _REARRANGING:
                moved = tree_leaves(func(places, *args[1:], **kwargs))
                self._places.update(zip(tree_leaves(result), moved, strict=True))
        return result

    def _look_up(self, table: Tensor, ids: Tensor) -> None:
        _check(torch.empty(ids.shape, dtype=ids.dtype).copy_(ids), torch.tensor(len(table)))
        if ids in self._places:
            places = self._places[ids].flatten()
            self.limits[places] = self.limits[places].clamp(max=len(table))


def checked(examples: Examples, limits: Tensor) -> Examples:
    """Reading a row with an id beyond its limit raises, as an unreadable row does."""
    if isinstance(examples, Resident):
        extremes = [torch.stack([t.amin(0), t.amax(0)]).cpu() for t in input_tensors(examples.x)]
        if not _beyond(_joined(extremes), limits).any():
            return examples
        host = examples.to(torch.device("cpu"))
        examples = OnDemand(
            lambda rows, _: host.take(torch.from_numpy(rows)),
            *(len(host), examples.y, host.digest(), examples.device),
        )
    assert isinstance(examples, OnDemand)
    unchecked = examples.read

    def read(rows: Indices, moment: Moment | None) -> Block:
        x, y = unchecked(rows, moment)
        _check(_joined(input_tensors(x)), limits)
        return x, y

    return replace(examples, read=read)


def checked_texts(examples: OnDemand, x: Inputs, limits: Tensor) -> Examples:
    """For rows of any length. `limits` are those of `x`, whose least holds for each input."""
    least = [part.min() for part in limits.split([t[0].numel() for t in input_tensors(x)])]

    def read(rows: Indices, moment: Moment | None) -> Block:
        x, y = examples.read(rows, moment)
        for tensor, limit in zip(input_tensors(x), least, strict=True):
            _check(tensor, limit)
        return x, y

    return replace(examples, read=read)


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(len(tensor), -1).double() for tensor in tensors], dim=1)


def _beyond(rows: Tensor, limits: Tensor) -> Tensor:
    """Floats are cut towards zero as they become ids."""
    return limits.isfinite() & ((rows <= -1) | (rows >= limits))


def _check(rows: Tensor, limits: Tensor) -> None:
    if (beyond := _beyond(rows, limits)).any():
        found, limit = (int(each[beyond][0]) for each in (rows, limits.expand_as(rows)))
        raise InputError(
            f"a row has the index {found:,}, but the model's embedding takes 0 to {limit - 1:,}."
        )
