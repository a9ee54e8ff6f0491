"""CUDA tensors without a card: a CUDA build of torch works out their shapes, types and strides.

torch then picks its kernels as it would on a card, cuDNN's included, and raises where it would. The
tensors have no values, so this says nothing of results. What needs a driver is stood in for:
autograd's engine, pinned memory, generators, and cuDNN's recurrent kernels.
"""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from graphlib import TopologicalSorter

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fedsim.data.examples import Resident
from fedsim.vmap.rules import RECURRENT

aten = torch.ops.aten
CUDA, HOST = torch.device("cuda", 0), torch.device("cpu")


def fake(tensor):
    return torch.empty_like(tensor, device=CUDA)


def make_fake(model):
    """`model.to` would swap each tensor's contents, which a fake one does not allow."""
    moved = {p: nn.Parameter(fake(p), p.requires_grad) for p in model.parameters()}
    moved |= {buffer: fake(buffer) for buffer in model.buffers()}
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            table.update({name: moved.get(tensor) for name, tensor in table.items()})


def fake_data(data):
    examples = Resident(fake(data.examples.x), fake(data.examples.y))
    return replace(data, examples=examples, weights=fake(data.weights))


def _gradients(output, inputs, allow_unused):
    """`torch.autograd.grad`, by calling each node's backward formula in turn."""
    earlier, nodes = {}, [output.grad_fn]
    for node in nodes:
        if node not in earlier:
            earlier[node] = [before for before, _ in node.next_functions if before]
            nodes += earlier[node]
    found = {(output.grad_fn, 0): torch.ones_like(output)}
    for node in reversed([*TopologicalSorter(earlier).static_order()]):
        given = [found.get((node, place)) for place in range(len(node._input_metadata))]
        if not earlier[node] or all(gradient is None for gradient in given):
            continue
        with torch.no_grad():
            results = node.apply(*given) if isinstance(node, BackwardCFunction) else node(*given)
        results = [results] if torch.is_tensor(results) else results
        if isinstance(node, BackwardCFunction):  # it also answers for what is not a tensor
            needed = (r for r, needs in zip(results, node.needs_input_grad, strict=True) if needs)
            results = [next(needed) if before else None for before, _ in node.next_functions]
        for edge, gradient in zip(node.next_functions, results, strict=True):
            if edge[0] and gradient is not None:
                gradient = gradient.sum_to_size(edge[0]._input_metadata[edge[1]].shape)
                found[edge] = found[edge] + gradient if edge in found else gradient
    return [found.get(get_gradient_edge(tensor)[:2]) for tensor in inputs]


def _gru_cell(input_gates, hidden_gates, hidden, *biases):
    return torch.empty_like(hidden), hidden.new_empty(len(hidden), 5 * hidden.shape[1])


def _gru_cell_backward(gradient, workspace, has_bias):
    gates = gradient.new_empty(len(gradient), 3 * gradient.shape[1])
    return gates, gates, torch.empty_like(gradient), *[gates[0] if has_bias else None] * 2


_WITHOUT_A_FAKE = {
    aten._thnn_fused_gru_cell.default: _gru_cell,
    aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
}


class _RealHost(TorchDispatchMode):
    """What stays on the host has values, as the engine expects."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_fake = FakeTensor in types or (kwargs.get("device") or HOST) != HOST
        try:
            with nullcontext() if is_fake else unset_fake_temporarily():
                return _WITHOUT_A_FAKE.get(func, func)(*args, **kwargs)
        except ValueError as error:  # as a real tensor's `view` has it
            raise RuntimeError(str(error)) from error


class _NativeRecurrence(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_allowed = torch.backends.cudnn.enabled and func not in RECURRENT
        with torch.backends.cudnn.flags(enabled=is_allowed):
            return func(*args, **(kwargs or {}))


@contextmanager
def fake_cuda():
    with pytest.MonkeyPatch.context() as patch, FakeTensorMode(allow_non_fake_inputs=True):
        patch.setattr(torch.autograd, "grad", _gradients)
        patch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        patch.setattr("fedsim.dpsgd.noise.torch_streams", lambda each, _: [None for _ in each])
        with _RealHost(), _NativeRecurrence():
            yield
