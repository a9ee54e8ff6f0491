"""The one way from state to disk: safetensors files with checksums. Loading runs no code.

`save_state` stores a nested state dict for fedsim to resume from. `save_tensors` stores named
tensors that other tools can load too.
"""

import json
import zlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedsim.errors import refuse_newer
from fedsim.files import create_durably, reading, write_atomically
from fedsim.tensors import raw_bytes

FORMAT = 2

State = dict[Any, Any]
Migration = Callable[[dict[str, Any], dict[str, Tensor]], State]  # from a header and tensors
Node = Any  # JSON: a scalar, a dict of nodes, or [kind, content]

_KEY = "fedsim"
_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_SMALL = 2**16  # values in a tensor


def save_state(path: Path, state: State, durably: bool = False) -> None:
    """`state` holds scalars, tensors and numpy arrays, in dicts, lists and tuples."""
    encoder = _Encoder()
    tree = json.dumps(encoder.encode(state), separators=(",", ":"))
    blocks = encoder.blocks()
    header = json.dumps({"format": FORMAT, "checksum": _state_checksum(tree, blocks)})
    # As numpy's bytes, since safetensors refuses some of torch's types, and shared memory.
    arrays = {name: np.asarray(raw_bytes(block)) for name, block in blocks.items()}
    write = create_durably if durably else write_atomically
    write(path, safetensors.numpy.save(arrays, {_KEY: header, "state": tree}))


def load_state(path: Path, from_format_1: Migration | None = None) -> State:
    """What `save_state` was given, with every tensor on the CPU."""
    with reading(path, SafetensorError), safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        header = json.loads(metadata[_KEY]) if _KEY in metadata else metadata
        if "format" not in header:
            raise ValueError("it does not state its format")
        refuse_newer(path, int(header["format"]), FORMAT)
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if int(header["format"]) == 1 and from_format_1:
            return from_format_1(header, tensors)
        _verify(_state_checksum(metadata["state"], tensors) == header["checksum"])
        blocks = {n: block.view(getattr(torch, n.split("/")[0])) for n, block in tensors.items()}
        return _decode(json.loads(metadata["state"]), blocks)


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """They are on the CPU, and share no memory."""
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    # One key, as safetensors writes several in any order, and equal models should be equal files.
    header = json.dumps({"checksums": {n: _tensor_checksum(t) for n, t in tensors.items()}})
    write_atomically(path, safetensors.torch.save(tensors, {_KEY: header}))


def load_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """Those whose names start with `prefix`, without it, in the order in which they were saved.

    A file from an earlier release, or from another tool, has no checksums and is read by name.
    """
    with reading(path, SafetensorError), safe_open(path, "pt") as file:
        names, metadata = sorted(file.keys()), file.metadata() or {}
        checksums = json.loads(metadata[_KEY])["checksums"] if _KEY in metadata else {}
        _verify(not checksums or sorted(checksums) == names)
        own = {n: file.get_tensor(n).clone() for n in checksums or names if n.startswith(prefix)}
        _verify(not checksums or all(_tensor_checksum(own[n]) == checksums[n] for n in own))
        return {name.removeprefix(prefix): tensor for name, tensor in own.items()}


class _Encoder:
    """Splits a state into a JSON tree and blocks of values, each of one dtype.

    Small tensors share a block, as safetensors is slow with thousands of entries. A large one is
    a block of its own, so that it is not copied.
    """

    def __init__(self) -> None:
        self._tensors: dict[str, list[Tensor]] = defaultdict(list)
        self._lengths: Counter[str] = Counter()

    def encode(self, value: Any) -> Node:
        if isinstance(value, Tensor):
            if value.layout != torch.strided:
                return ["sparse", self._place(value.to_dense())]
            return ["tensor", self._place(value)]
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, np.generic):
            return self.encode(value.item())
        if isinstance(value, np.ndarray):
            return ["array", self._place(torch.from_numpy(value.copy()))]
        if type(value) is dict and all(type(key) is str for key in value):
            return {key: self.encode(item) for key, item in value.items()}
        if (kind := type(value).__name__) in _MAPPINGS:
            return [kind, [[self.encode(key), self.encode(item)] for key, item in value.items()]]
        if kind in _SEQUENCES:
            return [kind, [self.encode(item) for item in value]]
        raise TypeError(f"a {kind} cannot be saved")

    def blocks(self) -> dict[str, Tensor]:
        return {n: torch.cat(t) if len(t) > 1 else t[0] for n, t in self._tensors.items()}

    def _place(self, tensor: Tensor) -> Node:
        values, block = tensor.detach().cpu().ravel(), str(tensor.dtype).removeprefix("torch.")
        if values.numel() > _SMALL:
            block += f"/{len(self._tensors)}"
        start = self._lengths[block]
        self._tensors[block].append(values)
        self._lengths[block] += values.numel()
        return [block, start, tensor.shape]


def _decode(node: Node, blocks: dict[str, Tensor]) -> Any:
    if isinstance(node, dict):
        return {key: _decode(item, blocks) for key, item in node.items()}
    if not isinstance(node, list):
        return node
    kind, content = node
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_decode(item, blocks) for item in content)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({_decode(k, blocks): _decode(item, blocks) for k, item in content})
    block, start, shape = content
    tensor = blocks[block][start : start + prod(shape)].reshape(shape)
    if tensor.numel() <= _SMALL:
        tensor = tensor.clone()  # a view would keep its whole block alive
    if kind == "sparse":
        return tensor.to_sparse()
    return tensor.numpy() if kind == "array" else tensor


def _state_checksum(tree: str, blocks: Mapping[str, Tensor]) -> int:
    checksum = zlib.crc32(tree.encode())
    for name in sorted(blocks):
        checksum = zlib.crc32(raw_bytes(blocks[name]), zlib.crc32(name.encode(), checksum))
    return checksum


def _tensor_checksum(tensor: Tensor) -> int:
    layout = f"{tensor.dtype} {list(tensor.shape)}"
    return zlib.crc32(raw_bytes(tensor), zlib.crc32(layout.encode()))


def _verify(is_intact: bool) -> None:
    if not is_intact:
        raise ValueError("it does not match its checksum")
