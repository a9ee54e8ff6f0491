"""A model's forward pass over lanes, with rules standing in for chosen torch functions."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch._C._functorch import _add_batch_dim, _remove_batch_dim
from torch._functorch.pyfunctorch import (
    retrieve_current_functorch_interpreter,
    temporarily_pop_interpreter_stack,
)
from torch._functorch.vmap import lazy_load_decompositions, vmap_increment_nesting
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fedsim.inputs import Inputs, each_input, first_input
from fedsim.kernels import uncompiled
from fedsim.vmap.swapping import swapped

# rule(lanes, *arguments of the torch function) -> its result, or NotImplemented to leave it to vmap
Rule = Callable[..., Any]
Rules = Mapping[Callable[..., Any], Rule]


def forward(
    model: nn.Module,
    parameters: Mapping[str, Tensor],
    buffers: Mapping[str, Tensor],
    x: Inputs,
    rules: Rules,
) -> Tensor:
    """`model(x[lane])` for every lane, stacked. Autograd works on the result as usual.

    `parameters` and `buffers` have a leading lane dimension, and `buffers` are updated in place.
    All lanes share whatever the two leave out.
    """
    lanes = Lanes(len(first_input(x)), rules)
    with uncompiled(), _inside_vmap(lanes.count) as level:
        given = {n: _add_batch_dim(t, 0, level) for n, t in {**parameters, **buffers}.items()}
        state, x = dict(given), each_input(lambda t: _add_batch_dim(t, 0, level), x)
        with swapped(model, state), _without_flattening(model), lanes:
            output = model(x)
        if not isinstance(output, Tensor):
            raise TypeError(f"the model returns a {type(output).__name__}, and not a tensor")
        reassigned = {
            name: _remove_batch_dim(state[name], level, lanes.count, 0)
            for name in buffers
            if state[name] is not given[name]
        }
        output = _remove_batch_dim(output, level, lanes.count, 0)
    for name, value in reassigned.items():
        buffers[name].copy_(value.detach())
    return output


@contextmanager
def _inside_vmap(count: int) -> Iterator[int]:
    """What `torch.func.vmap` sets up. Its handling of arguments costs as much as a small step."""
    lazy_load_decompositions()
    # vmap has no rule for the fused attention kernels, and warns of each such function.
    with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop|RNN module weights are not")
        with vmap_increment_nesting(count, "different") as level:
            yield level


@contextmanager
def _without_flattening(model: nn.Module) -> Iterator[None]:
    """For cuDNN, a recurrent layer moves its weights into one block. A lane's have no storage."""
    layers = [vars(module) for module in model.modules() if isinstance(module, nn.RNNBase)]
    for layer in layers:
        layer["flatten_parameters"] = lambda: None
    try:
        yield
    finally:
        for layer in layers:
            del layer["flatten_parameters"]


def refuse_strays(names: Iterable[str], gradients: Iterable[Tensor | None]) -> None:
    """A gradient that reaches the model's own parameter, and no lane's, would be lost."""
    for name, gradient in zip(names, gradients, strict=True):
        if gradient is not None:
            raise RuntimeError(f"the model reaches {name} by a path that cannot be batched")


class Lanes(TorchFunctionMode):
    """Hands torch calls to their rules. Inside a rule, tensors still look like a single lane's."""

    def __init__(self, count: int, rules: Rules) -> None:
        super().__init__()
        self.count = count
        self._rules = rules

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        rule = self._rules.get(func)
        result = NotImplemented if rule is None else rule(self, *args, **kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result

    def stacked(self, function: Callable[..., Any], *tensors: Tensor | None) -> Any:
        """Call `function` once for all lanes: its tensors and results are `[lanes, ...]`."""
        # An autograd.Function with a vmap rule is the public way to do this, but costs half a
        # millisecond a call. These are the steps that it takes.
        level = retrieve_current_functorch_interpreter().level()
        stacks = [t if t is None else _remove_batch_dim(t, level, self.count, 0) for t in tensors]
        with temporarily_pop_interpreter_stack():
            result = function(*stacks)
        if isinstance(result, Tensor):
            return _add_batch_dim(result, 0, level)
        return tuple(_add_batch_dim(part, 0, level) for part in result)
