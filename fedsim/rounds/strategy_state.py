"""A strategy's memory as JSON and tensors, so that a checkpoint needs no pickle.

A strategy with `state_dict` and `load_state_dict` says itself what to keep. Of any other, we keep
the attributes. So too of a sampler. Restoring starts from a newly made strategy, which supplies
whatever is code.
"""

import enum
import inspect
import logging
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from flwr.serverapp.strategy import Strategy
from torch import Tensor

from fedsim.rounds.messages import Array, ArrayRecord, ConfigRecord, MetricRecord

Node = Any  # a JSON scalar, or [kind, content]

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, type] = {
    kind.__name__: kind
    for kind in (dict, OrderedDict, defaultdict, Counter, ArrayRecord, ConfigRecord, MetricRecord)
}
_CONSTANTS = (
    type,
    partial,
    enum.Enum,
    logging.Logger,
    PurePath,
    np.dtype,
    torch.dtype,
    torch.device,
)
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
}


class CannotRestore(Exception):
    """The message names the attribute."""


@dataclass
class SavedStrategy:
    tree: Node = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    unsaved: list[str] = field(default_factory=list)  # attributes of types that we cannot keep

    @classmethod
    def of(cls, strategy: object, name: str = "strategy") -> "SavedStrategy":
        saved = cls()
        saved.tree = saved._encode(strategy, name, ())
        return saved

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "SavedStrategy":
        return cls(state["tree"], state["tensors"], state["unsaved"])

    def state_dict(self) -> dict[str, Any]:
        return {"tree": self.tree, "tensors": self.tensors, "unsaved": self.unsaved}

    def restore(self, strategy: object, name: str = "strategy") -> None:
        if self.unsaved:
            raise CannotRestore(", ".join(self.unsaved))
        self._decode(self.tree, strategy, name)

    def _encode(self, value: Any, where: str, parents: tuple[int, ...]) -> Node:
        def inner(item: Any, suffix: str = "") -> Node:
            return self._encode(item, where + suffix, (*parents, id(value)))

        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if id(value) in parents or inspect.isroutine(value) or isinstance(value, _CONSTANTS):
            return ["as made", None]
        if kind is bytes:
            return ["bytes", value.hex()]
        if kind is Array:
            return ["Array", inner(value.numpy())]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            name = self._keep(torch.from_numpy(np.array(value, order="C")))
            return ["ndarray" if isinstance(value, np.ndarray) else "number", name]
        if isinstance(value, Tensor):
            copy = value.detach().to("cpu", copy=True).contiguous()
            return ["tensor", [self._keep(copy), str(value.device)]]
        if kind in _SEQUENCES.values():
            return [kind.__name__, [inner(item, "[]") for item in value]]
        if kind in _MAPPINGS.values():
            return [kind.__name__, [[inner(k), inner(v, "[]")] for k, v in value.items()]]
        if kind in _GENERATORS:
            return ["generator", inner(_GENERATORS[kind][0](value))]
        if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            return ["state_dict", inner(value.state_dict())]
        if isinstance(value, Strategy) or (not parents and hasattr(value, "__dict__")):
            return ["attributes", {name: inner(v, f".{name}") for name, v in vars(value).items()}]
        self.unsaved.append(f"{where} (a {kind.__name__})")
        return None

    def _keep(self, tensor: Tensor) -> str:
        name = str(len(self.tensors))
        self.tensors[name] = tensor
        return name

    def _decode(self, node: Node, made: Any, where: str) -> Any:
        """`made` is what the new strategy has in this place."""
        if not isinstance(node, list):
            return node
        kind, content = node
        if kind == "bytes":
            return bytes.fromhex(content)
        if kind == "Array":
            return Array(self._decode(content, None, where))
        if kind in ("ndarray", "number"):
            array = self.tensors[content].numpy().copy()
            return array if kind == "ndarray" else array[()]
        if kind == "tensor":
            tensor = self.tensors[content[0]].to(content[1], copy=True)
            if isinstance(made, Tensor) and made.shape == tensor.shape:
                made.detach().copy_(tensor)  # an optimiser may hold this very tensor
                return made
            return tensor
        if kind in _SEQUENCES:
            twins = list(made) if isinstance(made, list | tuple) else []
            twins += [None] * len(content)
            items = [self._decode(*pair, where) for pair in zip(content, twins, strict=False)]
            return deque(items, made.maxlen) if type(made) is deque else _SEQUENCES[kind](items)
        if kind in _MAPPINGS and (kind != "defaultdict" or type(made) is defaultdict):
            known = made if isinstance(made, dict) else {}
            pairs = [(self._decode(key, None, where), value) for key, value in content]
            entries = {key: self._decode(value, known.get(key), where) for key, value in pairs}
            if kind == "defaultdict":
                return defaultdict(made.default_factory, entries)
            return _MAPPINGS[kind](entries)
        if made is None:  # the rest are restored in place
            raise CannotRestore(where)
        if kind == "generator":
            _GENERATORS[type(made)][1](made, self._decode(content, None, where))
        elif kind == "state_dict":
            made.load_state_dict(self._decode(content, None, where))
        elif kind == "attributes":
            for name, value in content.items():
                current = getattr(made, name, None)
                vars(made)[name] = self._decode(value, current, f"{where}.{name}")  # even if frozen
        return made
