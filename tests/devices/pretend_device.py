"""An accelerator for machines with none: meta tensors, whose values a CPU works out in secret.

As under CUDA, operands must share a device, a queued copy to the host holds rubbish until
the next wait, and every wait is noted. It says nothing about CUDA's own kernels, or about speed.
Unlike CUDA, moving a model to the meta device unties its weights.
"""

import inspect
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fedsim.randomness import torch_streams

aten = torch.ops.aten
DEVICE, HOST = torch.device("meta"), torch.device("cpu")
STEP = "step"

_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_JOINING = {aten.stack.default, aten.cat.default}
_INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default}


def _over(storage, like):
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def _tensors(arguments):
    """They nest no deeper than a list, and torch's pytree would take most of the time."""
    nested = (each if isinstance(each, list | tuple) else (each,) for each in arguments)
    return [leaf for leaves in nested for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _values(argument):
    if isinstance(argument, list | tuple):
        return [_values(each) for each in argument]
    if isinstance(argument, torch.Tensor) and argument.is_meta:
        return _over(argument.untyped_storage().values, argument)
    return HOST if isinstance(argument, torch.device) else argument


def _hidden(tensor):
    if isinstance(tensor, list | tuple):
        return type(tensor)(map(_hidden, tensor))
    if not isinstance(tensor, torch.Tensor):
        return tensor
    storage = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device=DEVICE)
    storage.values = tensor.untyped_storage()
    return _over(storage, tensor)


class _Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events = []  # STEP for a training step, and for a wait the line that caused it
        self._queued = []

    def wait(self, *_):
        frame = inspect.currentframe()
        while frame and "/fedsim/" not in frame.f_code.co_filename:
            frame = frame.f_back
        self.events.append(f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "a wait")
        with _disable_current_modes():
            while self._queued:
                torch.Tensor.copy_(*self._queued.pop())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = _tensors((*args, *kwargs.values()))
        source = DEVICE if any(tensor.is_meta for tensor in tensors) else HOST
        target = args[0].device if func is aten.copy_.default else kwargs.get("device") or source
        if DEVICE not in (source, target) or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)

        is_copy = func in (aten._to_copy.default, aten.copy_.default)
        is_queued = is_copy and (kwargs.get("non_blocking") or args[2:] == (True,))
        if self._waits(func, args, tensors, target, is_copy) and not is_queued:
            self.wait()
        if func is aten._log_softmax_backward_data.default:
            self.events.append(STEP)
        result = func(*_values(args), **{name: _values(each) for name, each in kwargs.items()})
        if func._schema.is_mutable and func.__name__.split(".")[0].endswith("_"):
            return result if result is None else args[0]
        if "out" in kwargs:
            return kwargs["out"]
        if target == HOST and is_queued:
            self._queued.append((result, result.clone()))
            result.fill_(float("nan") if result.is_floating_point() else 99)
        return result if target == HOST else _hidden(result)

    @staticmethod
    def _waits(func, args, tensors, target, is_copy):
        if is_copy:
            return any(tensor.device != target for tensor in tensors)
        # A scalar on the host may be an operand, but is never written to or joined.
        strict = tensors if func in _JOINING else tensors[:1] * func._schema.is_mutable
        is_mixed = any(not t.is_meta for t in (*strict, *(t for t in tensors if t.ndim)))
        if func in _INDEXING and args[0].is_meta:  # indices may come from the host
            return is_mixed or any(t is not None and t.dtype == torch.bool for t in args[1])
        if is_mixed:
            raise RuntimeError(f"{func} expected all tensors to be on the same device")
        return bool(_READS & set(func.tags))


class _Constructors(TorchFunctionMode):
    """These make an empty meta tensor without dispatching anything."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor:
            like, func, args = args[0], torch.tensor, args[1:]
            kwargs = {"dtype": like.dtype, "device": like.device} | kwargs
        is_sent = kwargs.get("device") in (DEVICE, "meta") and not any(map(torch.is_tensor, args))
        if func in (torch.tensor, torch.as_tensor) and is_sent:
            return func(*args, **kwargs | {"device": HOST}).to(DEVICE)
        return func(*args, **kwargs)


@contextmanager
def pretend_device():
    """Every run in the block is on `DEVICE`. Yields the list of its steps and waits."""
    operations = _Operations()
    with pytest.MonkeyPatch.context() as patch, operations, _Constructors():
        patch.setattr("fedsim.preparation.clients.find_device", lambda name: DEVICE)
        for module in "dpsgd.noise", "rounds.compression":
            patch.setattr(f"fedsim.{module}.torch_streams", lambda s, _: torch_streams(s, HOST))
        patch.setattr("torch.accelerator.synchronize", operations.wait)
        yield operations.events
