"""A model's forward pass over lanes, with rules standing in for chosen torch functions."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fedsim.lanes.swapping import swapped

# rule(lanes, *arguments of the torch function) -> its result, or NotImplemented to leave it to vmap
Rule = Callable[..., Any]
Rules = Mapping[Callable[..., Any], Rule]


def forward(
    model: nn.Module,
    parameters: Mapping[str, Tensor],
    buffers: Mapping[str, Tensor],
    x: Tensor,
    rules: Rules,
) -> Tensor:
    """`model(x[lane])` for every lane, stacked. Autograd works on the result as usual.

    `parameters` and `buffers` have a leading lane dimension, and `buffers` are updated in place.
    All lanes share whatever the two leave out.
    """

    def one_lane(
        index: Tensor, parameters: dict[str, Tensor], buffers: dict[str, Tensor], x: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        state = parameters | buffers
        with swapped(model, state), Lanes(index, rules):
            output = model(x)
        return output, {name: state[name] for name in buffers if state[name] is not buffers[name]}

    indices = torch.arange(len(x), device=x.device)
    # vmap has no rule for the fused attention kernels, and warns of each such function.
    with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        output, reassigned = vmap(one_lane, randomness="different")(
            indices, dict(parameters), dict(buffers), x
        )
    for name, value in reassigned.items():
        buffers[name].copy_(value.detach())
    return output


class Lanes(TorchFunctionMode):
    """Hands torch calls to their rules. Inside a rule, tensors still look like a single lane's."""

    def __init__(self, index: Tensor, rules: Rules) -> None:
        super().__init__()
        self._index = index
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
        return _Stacked.apply(function, self._index, *tensors)


class _Stacked(torch.autograd.Function):
    """The public way out of vmap: a Function whose batching rule sees the real tensors."""

    @staticmethod
    def forward(*args: Any) -> Any:
        raise AssertionError("The lane index is always batched, so vmap() below is what runs.")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Any, int]:
        def lanes_first(tensor: Tensor | None, dim: int | None) -> Tensor | None:
            if tensor is None or dim == 0:
                return tensor
            if dim is None:
                return tensor.expand(info.batch_size, *tensor.shape)
            return tensor.movedim(dim, 0)

        function, _, *tensors = args
        return function(*map(lanes_first, tensors, in_dims[2:])), 0
