"""Splitting a model into a frozen, deterministic prefix and the rest, with torch.fx.

A module's layers do not tell what its `forward` does, so each step is tried on a few rows, and the
two parts together are then compared with the whole.
"""

import random
import warnings
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_map_only

from fedsim.inputs import Inputs, cloned, each_input, first_input, input_tensors, pick
from fedsim.kernels import float32_products, uncompiled
from fedsim.learning.state import copy_trainable, trainable
from fedsim.randomness import seeded_globals, stream, torch_generators
from fedsim.tensors import raw_bytes
from fedsim.vmap.inspection import trace, trial_copy

_WORTH = 4  # times its input and output, that a prefix without parameters must allocate
_SOME_ROWS = (2, 0, 3)
Forward = Callable[[Any, Inputs], Tensor]


@dataclass(frozen=True)
class Split:
    prefix: nn.Module  # from inputs to features
    forwards: dict[bool, Forward]  # from features to outputs, by `training`
    work_bytes: int  # that the prefix allocates for one row

    def rest(self, model: nn.Module) -> nn.Module:
        """A view of `model` that takes features. It has the same parameters, buffers and names."""
        forwards = self.forwards
        return _with_forward(model, lambda self, x: forwards[self.training](self, x))


def split_model(model: nn.Module, x: Inputs, may_read_buffers: bool) -> Split | None:
    """None if no prefix is worth caching. May raise if the model cannot be traced.

    `x` has four rows or more.
    """
    if _is_patched(model) or _has_hooks(torch.nn.modules.module, "_global"):
        return None
    with warnings.catch_warnings(action="ignore"), float32_products(), uncompiled():
        trial = trial_copy(model, dtype=None)
        barred = _written_buffers(trial, x) if may_read_buffers else list(trial.buffers())
        graphs = {mode: _graph(trial.train(mode), x) for mode in (True, False)}
        some = torch.tensor(_SOME_ROWS, device=first_input(x).device)
        values = _frozen_values(trial.train(), graphs[True], x, barred)
        others = _frozen_values(trial.eval(), graphs[False], pick(x, some), barred)
        fixed = _alike(graphs, values.keys() & others.keys())
        # With other company and in the other mode, a feature's rows are the same.
        cacheable = {
            name
            for name in fixed
            if isinstance(value := values[name], Tensor)
            and value.shape[:1] == first_input(x).shape[:1]
            and _agree(others[name], value[some])
        }
        rests = {mode: _rest_nodes(graph, fixed, cacheable) for mode, graph in graphs.items()}
        used = {n.name for rest in rests.values() for node in rest for n in node.all_input_nodes}
        if not (features := sorted(used & cacheable)):
            return None

        prefix = fx.GraphModule(copy_trainable(model).eval(), _prefix(graphs[False], features))
        found = trace(prefix, x)
        ends = found.input_bytes + sum(values[name][0].nbytes for name in features)
        if not list(prefix.parameters()) and found.example_bytes <= _WORTH * ends:
            return None
        forwards = {mode: _forward(trial, nodes, features) for mode, nodes in rests.items()}
        split = Split(prefix, forwards, found.example_bytes)
        # Large values too, on which a clamp or a guard may act.
        large = each_input(lambda t: 1000 * t if t.is_floating_point() else t, x)
        holds = (
            _is_row_wise(prefix, each) and _equals_whole(split, trial, each) for each in (x, large)
        )
        return split if all(holds) else None


@torch.no_grad()
def _written_buffers(model: nn.Module, x: Inputs) -> list[Tensor]:
    """By any part of a training step. What reads one is not frozen, wherever it stands."""
    before = {name: (b, b._version, b.clone()) for name, b in model.named_buffers()}
    model.train()(cloned(x))

    def is_written(buffer: Tensor, old: Tensor, version: int, values: Tensor) -> bool:
        return buffer is not old or buffer._version != version or not buffer.equal(values)

    return [
        b for name, b in model.named_buffers() if name not in before or is_written(b, *before[name])
    ]


@torch.no_grad()
def _is_row_wise(prefix: nn.Module, x: Inputs) -> bool:
    rows = torch.arange(len(first_input(x)), device=first_input(x).device).split(1)
    alone = zip(*(input_tensors(prefix(pick(x, row))) for row in rows), strict=True)
    return all(map(_agree, map(torch.cat, alone), input_tensors(prefix(cloned(x)))))


class _Tracer(fx.Tracer):
    """Opens only what the cut may lie in, so a frozen backbone of any kind is one node."""

    proxy_buffer_attributes = True

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        is_mixed = len({p.requires_grad for p in module.parameters()}) == 2
        is_opened = is_mixed or type(module) is nn.Sequential
        return not is_opened or _is_patched(module) or super().is_leaf_module(module, name)


def _graph(model: nn.Module, x: Inputs) -> fx.Graph:
    before, whole = _state(model, x), type(model).forward
    graph = _Tracer().trace(_with_forward(model, lambda self, x: whole(self, x)))
    if _state(model, x) != before:
        raise RuntimeError("its forward pass does something that a trace does not record")
    return graph


def _with_forward(model: nn.Module, forward: Forward) -> nn.Module:
    view: nn.Module = object.__new__(
        type(type(model).__name__, (type(model),), {"forward": forward})
    )
    object.__setattr__(view, "__dict__", vars(model))
    return view


def _has_hooks(owner: object, start: str = "") -> bool:
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return any(getattr(owner, f"{start}_{kind}_hooks") for kind in kinds)


def _is_patched(module: nn.Module) -> bool:
    return _has_hooks(module) or "forward" in vars(module)


def _state(model: nn.Module, x: Inputs) -> list[Any]:
    """What a pure function leaves as it was: generators, tensors and plain attributes."""
    numpy_state: Any = np.random.get_state()
    generators = torch_generators(first_input(x).device)
    return [
        (random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]),
        [bytes(raw_bytes(generator.get_state())) for generator in generators],
        [parameter._version for parameter in model.parameters()],
        [zlib.crc32(raw_bytes(buffer)) for buffer in model.buffers()],
        [
            (name, repr(v) if isinstance(v, int | float) else len(v) if type(v) is list else id(v))
            for module in model.modules()
            for name, v in vars(module).items()
        ],
    ]


@torch.no_grad()
def _frozen_values(
    model: nn.Module, graph: fx.Graph, x: Inputs, barred_buffers: list[Tensor]
) -> dict[str, Any]:
    """By name, the value of each node that is a pure function of the input and frozen tensors."""
    barred = {id(tensor) for tensor in (*trainable(model).values(), *barred_buffers)}
    values: dict[str, Any] = {}
    for node in graph.nodes:
        sources = node.all_input_nodes
        if node.op == "output" or any(source.name not in values for source in sources):
            continue
        target = attrgetter(node.target)(model) if node.op in ("get_attr", "call_module") else None
        if isinstance(target, nn.Module) and (
            any(id(tensor) in barred for tensor in (*target.parameters(), *target.buffers()))
            or any(map(_has_hooks, target.modules()))
        ):
            continue
        if node.op in ("placeholder", "get_attr"):
            if id(target) not in barred:
                values[node.name] = x if node.op == "placeholder" else target
            continue
        given = {n: tree_map_only(Tensor, Tensor.clone, values[n.name]) for n in sources}
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        before = _state(model, x)
        if node.op == "call_method":
            value = getattr(args[0], node.target)(*args[1:], **kwargs)
        else:
            value = (node.target if target is None else target)(*args, **kwargs)
        # ReLU(inplace=True) may overwrite a value that nothing else reads.
        kept = (n for n in sources if len(n.users) > 1 or n.op == "get_attr" or not node.users)
        is_intact = (_agree(given[n], values[n.name]) for n in kept if torch.is_tensor(given[n]))
        if _state(model, x) == before and all(is_intact):
            values[node.name] = value
    return values


def _alike(graphs: dict[bool, fx.Graph], names: Collection[str]) -> set[str]:
    """Those of `names` that training and scoring compute by the same steps."""
    in_eval, alike = {node.name: node for node in graphs[False].nodes}, set[str]()
    for node in graphs[True].nodes:
        if node.name in names and all(source.name in alike for source in node.all_input_nodes):
            a, b = ((n.target, repr((n.args, n.kwargs))) for n in (node, in_eval[node.name]))
            alike |= {node.name} if a == b else set()
    return alike


def _rest_nodes(graph: fx.Graph, fixed: set[str], cacheable: set[str]) -> list[fx.Node]:
    """They also repeat any fixed step whose value has no rows to cache, such as `x.size(0)`."""
    rest: dict[fx.Node, None] = {}
    for node in reversed(graph.nodes):
        is_needed = node.name not in cacheable and any(user in rest for user in node.users)
        if is_needed or node.name not in fixed:
            rest[node] = None
    return list(reversed(rest))


def _prefix(whole: fx.Graph, features: list[str]) -> fx.Graph:
    needed: set[fx.Node] = set()
    for node in reversed(whole.nodes):
        if node.name in features or node.op == "placeholder" or needed & node.users.keys():
            needed.add(node)
    graph, made = fx.Graph(), dict[str, fx.Node]()
    for node in filter(needed.__contains__, whole.nodes):
        made[node.name] = graph.node_copy(node, lambda source: made[source.name])
    graph.output({n: made[n] for n in features} if len(features) > 1 else made[features[0]])
    return graph


def _forward(model: nn.Module, nodes: list[fx.Node], features: list[str]) -> Forward:
    if any(node.op == "placeholder" for node in nodes):
        raise RuntimeError("the trained part needs the whole dict of inputs")
    graph = fx.Graph()
    x: Any = fx.Proxy(graph.placeholder("x"))
    made = {name: (x[name] if len(features) > 1 else x).node for name in features}
    for node in nodes:
        made[node.name] = graph.node_copy(node, lambda source: made[source.name])
    # The generated code finds layers by their names, so it runs on any copy of the model.
    return type(fx.GraphModule(model, graph)).forward


@torch.enable_grad()
def _equals_whole(split: Split, trial: nn.Module, x: Inputs) -> bool:
    """In gradients too, since a trace does not record `torch.no_grad()`."""

    def outcome(model: nn.Module, x: Inputs) -> list[Tensor]:
        with seeded_globals(stream(0, "trial"), first_input(x).device):
            output, parameters = model(x), list(trainable(model).values())
            slopes = torch.autograd.grad(
                output, parameters, torch.randn_like(output), materialize_grads=True
            )
        return [output.detach(), torch.cat([slope.to_dense().flatten() for slope in slopes])]

    features = cloned(split.prefix(cloned(x)))
    for mode in (False, True):
        expected = outcome(trial.train(mode), cloned(x))
        if not all(map(_agree, outcome(split.rest(trial), cloned(features)), expected)):
            return False
    return True


def _agree(found: Any, expected: Tensor) -> bool:
    if not torch.is_tensor(found) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if not (expected.is_floating_point() and expected.numel()):
        return found.equal(expected)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    tolerance = torch.finfo(expected.dtype).eps ** 0.5 * scale
    return torch.allclose(found, expected, rtol=0, atol=tolerance, equal_nan=True)
