"""Which of its kernels torch may use. Its switches are global, so each is put back afterwards."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.utils.deterministic

HALF = (torch.bfloat16, torch.float16)

_backends: Any = torch.backends
# From torch 2.9 each kind of operation has a precision too, which must agree with the old switches.
_BY_OPERATION: Sequence[Any] = (
    (
        *(_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn),
        *(_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
    )
    if hasattr(_backends, "fp32_precision")
    else ()
)


@contextmanager
def using_kernels(choice: str, device: torch.device) -> Iterator[None]:
    """`choice` is the experiment's `kernels`. Only CUDA has one to make."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(float32_products(tf32=choice == "fastest"))
            if choice == "repeatable":
                stack.enter_context(_deterministic())
        yield


@contextmanager
def float32_products(tf32: bool = False) -> Iterator[None]:
    """TF32 keeps 10 bits of each factor, where float32 has 23. A CPU may be set to keep 7."""
    before = _old_switches(), [each.fp32_precision for each in _BY_OPERATION]
    precision = "tf32" if tf32 else "ieee"
    _set_precision(("high" if tf32 else "highest", tf32), [precision] * len(_BY_OPERATION))
    try:
        yield
    finally:
        _set_precision(*before)


def _is_autocasting(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def autocast_type(input: torch.Tensor) -> torch.dtype | None:
    """The type in which autocast would now take a product of `input`, if it would cast it."""
    is_cast = input.dtype != torch.float64 and _is_autocasting(input.device)
    return torch.get_autocast_dtype(input.device.type) if is_cast else None


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if _is_autocasting(device) else nullcontext()


def uncompiled() -> AbstractContextManager[Any]:
    """A compiled model runs as it is written. Its compiled code would pass our rules by."""
    is_possible = "torch._dynamo" in sys.modules and not torch.compiler.is_compiling()
    return torch.compiler.set_stance("force_eager") if is_possible else nullcontext()


def _old_switches() -> tuple[str, bool]:
    """torch refuses to read one that the user has overruled by operation. It is then unchanged."""
    try:
        matmul = torch.get_float32_matmul_precision()
    except RuntimeError:
        matmul = "highest"
    try:
        return matmul, _backends.cudnn.allow_tf32
    except RuntimeError:
        return matmul, True


def _set_precision(old: tuple[str, bool], by_operation: Sequence[str]) -> None:
    torch.set_float32_matmul_precision(old[0])
    _backends.cudnn.allow_tf32 = old[1]
    for each, precision in zip(_BY_OPERATION, by_operation, strict=True):
        each.fp32_precision = precision


@contextmanager
def _deterministic() -> Iterator[None]:
    """An operation with no deterministic kernel gets a warning, unless the user asked for more."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # older cuBLAS varies without it
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=only_warned or not was_on)
    try:
        with (
            _switched(_backends.cudnn, "benchmark", False),  # which picks kernels by their timing
            _switched(torch.utils.deterministic, "fill_uninitialized_memory", False),
        ):
            yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


@contextmanager
def _switched(owner: Any, name: str, value: bool) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
