"""The rule for LSTM, GRU and plain recurrent layers: one batched product for each time step.

vmap has no rule for torch's fused kernels. Autograd alone would also write every copy's gradient
of the hidden weights at every time step. Here that is one product, after the last.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fedsim.vmap.program import Copies

States = tuple[Tensor, ...]  # the hidden state, and an LSTM's cell; each [copies, batch, width]
Cell = Callable[[Tensor, Tensor, States], States]  # from the input's and the hidden state's terms

_IN_CACHE = 2**19  # bytes of one copy's hidden weights


def _lstm(_: Tensor, gates: Tensor, states: States) -> States:
    enter, forget, new, leave = gates.chunk(4, dim=2)
    cell = torch.addcmul(forget.sigmoid() * states[1], enter.sigmoid(), new.contiguous().tanh())
    return leave.sigmoid() * cell.tanh(), cell


def _gru(of_input: Tensor, of_hidden: Tensor, states: States) -> States:
    widths = [2 * states[0].shape[2], states[0].shape[2]]
    (gates, new), (more_gates, more_new) = (t.split(widths, dim=2) for t in (of_input, of_hidden))
    reset, keep = (gates + more_gates).sigmoid().chunk(2, dim=2)
    return (torch.lerp(torch.addcmul(new, reset, more_new).tanh(), states[0], keep),)


CELLS: dict[Callable[..., Any], Cell] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda _, total, __: (total.tanh(),),
    torch.rnn_relu: lambda _, total, __: (total.relu(),),
}


def recurrent(cell: Cell, copies: Copies, input: Tensor, hx: Any, weights: Any, *flags: Any) -> Any:
    """The arguments are `torch.lstm`'s. It declines packed sequences, projections and dropout."""
    if not isinstance(weights, list | tuple) or len(flags) != 6 or not isinstance(flags[0], bool):
        return NotImplemented
    has_biases, layers, dropout, is_training, is_bidirectional, batch_first = flags
    directions, each = 1 + is_bidirectional, 2 + 2 * has_biases
    if len(weights) != layers * directions * each or (dropout and is_training and layers > 1):
        return NotImplemented
    if input.is_cpu and weights[1].numel() * weights[1].element_size() > _IN_CACHE:
        return NotImplemented  # one at a time, a copy's weights stay in the cache for all steps
    firsts = [hx] if isinstance(hx, Tensor) else list(hx)

    def all_copies(x: Tensor, *stacks: Tensor) -> tuple[Tensor, ...]:
        starts, weights, ends = stacks[: len(firsts)], stacks[len(firsts) :], []
        x = x.transpose(1, 2) if batch_first else x
        for layer in range(layers):
            outputs = []
            for index in range(layer * directions, (layer + 1) * directions):
                own = weights[index * each : (index + 1) * each]
                is_reversed = index > layer * directions
                output, end = _layer(cell, x, tuple(s[:, index] for s in starts), own, is_reversed)
                outputs.append(output)
                ends.append(end)
            x = torch.cat(outputs, dim=3) if is_bidirectional else outputs[0]
        lasts = (torch.stack(states, dim=1) for states in zip(*ends, strict=True))
        return x.transpose(1, 2) if batch_first else x, *lasts

    return copies.stacked(all_copies, input, *firsts, *weights)


def _layer(
    cell: Cell, x: Tensor, states: States, weights: Sequence[Tensor], is_reversed: bool
) -> tuple[Tensor, States]:
    """`x` is `[copies, time, batch, width]`."""
    for_input, for_hidden, *biases = weights
    rows, zero = x.flatten(1, 2), for_input.new_zeros(for_input.shape[:2])
    own, other = (bias[:, None] for bias in biases or (zero, zero))
    is_gru = cell is _gru  # the only one that keeps the two terms apart
    of_input = torch.baddbmm(own if is_gru else own + other, rows, for_input.mT)
    past: list[Tensor] = [rows] * x.shape[1]  # each step's hidden state, as it goes in
    base = _Tap.apply(other.expand_as(of_input) if is_gru else of_input, for_hidden, past)
    inputs, bases = (t.unflatten(1, x.shape[1:3]).unbind(1) for t in (of_input, base))
    matrices, outputs = for_hidden.detach().mT, list(past)
    for step in sorted(range(len(past)), reverse=is_reversed):
        past[step] = states[0].detach()
        states = cell(inputs[step], torch.baddbmm(bases[step], states[0], matrices), states)
        outputs[step] = states[0]
    return torch.stack(outputs, dim=1), states


class _Tap(torch.autograd.Function):
    """Passes on what is added to each step's product, whose gradient is also the product's."""

    @staticmethod
    def forward(ctx: Any, base: Tensor, weights: Tensor, past: list[Tensor]) -> Tensor:
        ctx.past = past
        return base.view_as(base)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (gradient,), is_wanted = gradients, ctx.needs_input_grad[1]
        return gradient, gradient.mT @ torch.cat(ctx.past, dim=1) if is_wanted else None, None
