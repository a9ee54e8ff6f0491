"""A model's forward pass and loss for many copies at once, under vmap.

Rules replace chosen torch functions.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import _are_functorch_transforms_active
from torch._C._functorch import _add_batch_dim, _remove_batch_dim
from torch._functorch.pyfunctorch import (
    retrieve_current_functorch_interpreter,
    temporarily_pop_interpreter_stack,
)
from torch._functorch.vmap import lazy_load_decompositions, vmap_increment_nesting
from torch.func import vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

from fedsim.device_errors import raise_device_error
from fedsim.inputs import Inputs, each_input, first_input
from fedsim.kernels import autocast_type, uncompiled, without_autocast
from fedsim.tensors import sent, widened

# rule(copies, *the torch function's arguments) -> its result, or NotImplemented to leave it to vmap
Rule = Callable[..., Any]
Rules = Mapping[Callable[..., Any], Rule]
# (predictions, labels) -> a loss for each example
Losses = Callable[[Tensor, Tensor], Tensor]

_PRODUCTS = {
    F.linear,
    F.conv1d,
    F.conv2d,
    F.conv3d,
    F.conv_transpose2d,
}  # which autocast would run in half precision


def forward(
    model: nn.Module,
    parameters: Mapping[str, Tensor],
    buffers: Mapping[str, Tensor],
    x: Inputs,
    rules: Rules,
) -> Tensor:
    """`model(x[i])` for every copy i, stacked. Autograd works on the result as usual.

    `parameters` and `buffers` have a leading axis of copies, and `buffers` are updated in place.
    All copies share whatever the two leave out.
    """
    copies = Copies(len(first_input(x)), rules)
    with uncompiled(), _inside_vmap(copies.count) as level:
        given = {n: _add_batch_dim(t, 0, level) for n, t in {**parameters, **buffers}.items()}
        state, x = dict(given), each_input(lambda t: _add_batch_dim(t, 0, level), x)
        with reparametrized(model, state), _without_flattening(model), copies:
            output = model(x)
        if not isinstance(output, Tensor):
            raise TypeError(f"the model returns a {type(output).__name__}, and not a tensor")
        reassigned = {
            name: _remove_batch_dim(state[name], level, copies.count, 0)
            for name in buffers
            if state[name] is not given[name]
        }
        output = _remove_batch_dim(output, level, copies.count, 0)
    for name, value in reassigned.items():
        buffers[name].copy_(value.detach())
    return output


@contextmanager
def vmap_fallbacks() -> Iterator[None]:
    """vmap has no rule for the fused attention kernels, and warns of each such function."""
    with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


@contextmanager
def _inside_vmap(count: int) -> Iterator[int]:
    """What `torch.func.vmap` sets up. Its handling of arguments costs as much as a small step."""
    lazy_load_decompositions()
    with vmap_fallbacks(), vmap_increment_nesting(count, "different") as level:
        warnings.filterwarnings("ignore", "RNN module weights are not")  # until the block ends
        yield level


@contextmanager
def without_value_checks() -> Iterator[None]:
    """Inside vmap, transformers is told that it is being compiled. It then does not look at the
    values of a mask to pick a short cut, which vmap cannot follow.
    """
    if torch.compiler.is_compiling() or not _are_functorch_transforms_active():
        yield
        return
    torch.compiler._is_compiling_flag = True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = False


@contextmanager
def _without_flattening(model: nn.Module) -> Iterator[None]:
    """For cuDNN, a recurrent layer moves its weights into one block. A copy's have no storage."""
    layers = [vars(module) for module in model.modules() if isinstance(module, nn.RNNBase)]
    for layer in layers:
        layer["flatten_parameters"] = lambda: None
    try:
        yield
    finally:
        for layer in layers:
            del layer["flatten_parameters"]


def stack_of(tensor: Tensor, count: int) -> Tensor:
    """Inside `forward`: all copies' values of a tensor, for use outside it."""
    return _remove_batch_dim(tensor, retrieve_current_functorch_interpreter().level(), count, 0)


def refuse_unbatched(names: Iterable[str], gradients: Iterable[Tensor | None]) -> None:
    """A gradient that reaches the model's own parameter, and no copy's, would be lost."""
    for name, gradient in zip(names, gradients, strict=True):
        if gradient is not None:
            raise RuntimeError(f"the model reaches {name} by a path that cannot be batched")


def _declined(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented


class Copies(TorchFunctionMode):
    """Hands torch calls to their rules. Inside a rule, tensors still look like a single copy's."""

    def __init__(self, count: int, rules: Rules) -> None:
        super().__init__()
        self.count = count
        self._rules = rules

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        rule = self._rules.get(func, _declined)
        if not (func in _PRODUCTS and args and (dtype := autocast_type(args[0]))):
            result = rule(self, *args, **kwargs)
            return func(*args, **kwargs) if result is NotImplemented else result
        # vmap passes autocast by. And a rule's backward pass, and the norms that clip, need the
        # weights' own type throughout, so only its result is cast.
        with without_autocast(args[0].device):
            if (result := rule(self, widened(args[0]), *args[1:], **kwargs)) is not NotImplemented:
                return result.to(dtype)
            args, kwargs = tree_map_only(Tensor, lambda t: t.to(dtype), (args, kwargs))
            return func(*args, **kwargs)

    def stacked(self, function: Callable[..., Any], *tensors: Tensor | None) -> Any:
        """Call `function` once for all copies: its tensors and results are `[copies, ...]`."""
        # An autograd.Function with a vmap rule is the public way to do this, but costs half a
        # millisecond a call. These are the steps that it takes.
        level = retrieve_current_functorch_interpreter().level()
        stacks = [t if t is None else _remove_batch_dim(t, level, self.count, 0) for t in tensors]
        with temporarily_pop_interpreter_stack():
            result = function(*stacks)
        if isinstance(result, Tensor):
            return _add_batch_dim(result, 0, level)
        return tuple(_add_batch_dim(part, 0, level) for part in result)


@contextmanager
def reparametrized(model: nn.Module, tensors: dict[str, Tensor]) -> Iterator[None]:
    """Stand `tensors` in for the model's own, tied names together. Afterwards, `tensors` holds
    what the model left in place.

    `torch.func.functional_call` does this too, but leaves its tensor behind in a layer that the
    model holds under two names.
    """
    entries = [
        (f"{path}.{key}" if path else key, table, key, tensor)
        for path, module in model.named_modules()
        for table in (vars(module)["_parameters"], vars(module)["_buffers"])
        for key, tensor in table.items()
    ]
    names = {id(tensor): name for name, _, _, tensor in entries if name in tensors}
    places = [(table, key, t, names[id(t)]) for _, table, key, t in entries if id(t) in names]
    for table, key, _, name in places:
        table[key] = tensors[name]
    try:
        yield
    finally:
        for table, key, original, name in places:
            tensors[name], table[key] = table[key], original


def is_row_wise(criterion: object) -> bool:
    """Known only of torch's own losses, and of ours that say so."""
    is_torchs = type(criterion).__module__ == "torch.nn.modules.loss"
    return is_torchs or getattr(criterion, "_is_row_wise", False)


def stacked_losses(
    losses: Losses, criterion: object, predictions: Tensor, y: Tensor, sizes: np.ndarray
) -> Tensor:
    """`[copies, rows]`, from `[copies, rows, ...]`. `losses` applies `criterion`.

    A loss may look at its whole batch, so it sees one copy at a time. Rows past a copy's size are
    padding. Other copies decide how many, so the loss does not see them.
    """
    if is_row_wise(criterion):
        return losses(predictions.flatten(0, 1), y.flatten(0, 1)).view(y.shape[:2])
    return unpadded_losses(losses, (predictions, y), (), sizes)


def unpadded_losses(
    losses: Callable[..., Tensor], by_row: tuple[Any, ...], others: tuple[Any, ...], sizes: Any
) -> Tensor:
    """`losses(*by_row, *others)` for each copy. Both may nest tensors, and the first has rows."""
    sizes, like = sizes.clip(1), by_row[0]
    if (sizes == (width := like.shape[1])).all():
        return _losses_of_each(losses, (*by_row, *others))
    order, parts = np.argsort(sizes, kind="stable"), []
    distinct, counts = (each.tolist() for each in np.unique(sizes, return_counts=True))
    for size, alike in zip(distinct, sent(order, like.device).split(counts), strict=True):
        rows = tree_map(itemgetter((alike, slice(size))), by_row)
        own = _losses_of_each(losses, (*rows, *tree_map(itemgetter(alike), others)))
        parts.append(F.pad(own, (0, width - size)))
    return torch.cat(parts)[sent(np.argsort(order), like.device)]


def _losses_of_each(losses: Callable[..., Tensor], stacks: tuple[Any, ...]) -> Tensor:
    with uncompiled():
        try:
            return vmap(losses, randomness="different")(*stacks)
        except RuntimeError as error:  # it branches on a value, say
            raise_device_error(error)
        copies = range(len(stacks[0]))
        return torch.stack([losses(*tree_map(itemgetter(each), stacks)) for each in copies])
