"""Ghost clipping: every microbatch's gradient, clipped with one forward and one backward pass.

Under vmap, each microbatch runs in its own copy of the model, so no layer can carry one into
another's gradient. Weights that only a hooked layer uses get their norms from factors. Every other
parameter is a separate leaf in each copy, which is right for any use: tied, recurrent or in no
layer.
"""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.dpsgd.ghost_hooks import HOOKS, Hook
from fedsim.dpsgd.norms import Dense, GradientStack, clip_scales
from fedsim.inputs import Inputs, each_input
from fedsim.kernels import float32_products, without_autocast
from fedsim.tensors import widened
from fedsim.vmap import program
from fedsim.vmap.inspection import Trace
from fedsim.vmap.program import Losses, stacked_losses
from fedsim.vmap.rules import POOLS, RULES

_CPU_BYTES, _MOST_BYTES = 2**28, 2**31
_FEW_COPIES = 32  # below this, calls cost more than a CPU gains from small pieces
# Copies here differ in their inputs and not in their weights, so vmap's own pooling is the best.
_RULES = {function: rule for function, rule in RULES.items() if function not in POOLS}


@dataclass(frozen=True)
class Microbatches:
    x: Inputs  # [clients, microbatches, rows, ...]
    y: Tensor
    weights: Tensor  # [clients, microbatches, rows]: of each row's loss, and zero for padding
    sizes: np.ndarray  # [clients, microbatches], without padding

    def part(self, first: int, last: int) -> "Microbatches":
        x = each_input(lambda tensor: tensor[:, first:last], self.x)
        part = slice(None), slice(first, last)
        return Microbatches(x, self.y[part], self.weights[part], self.sizes[part])


@dataclass(frozen=True)
class Clipped:
    sums: dict[str, Tensor]  # [clients, ...]; none for a parameter that the loss ignores
    norms: Tensor  # [clients, microbatches], before clipping
    losses: Tensor  # [clients, microbatches, rows]
    predictions: Tensor  # [clients, microbatches, rows, ...]


class GhostClipping:
    def __init__(self, model: nn.Module, losses: Losses, criterion: object, trace: Trace) -> None:
        """`losses` applies `criterion`."""
        self._model = model
        self._losses = partial(stacked_losses, losses, criterion)
        self._example_bytes = trace.example_bytes
        self._own = {name: p for name, p in model.named_parameters() if name in trace.uses}
        self._hooked = {
            name: kind
            for name, uses in trace.uses.items()
            for function, kind in HOOKS.items()
            if trace.only_as(name, function, position=1)
            and all(kind.takes(*use.args, **use.kwargs) for use in uses)
        }

    @float32_products()  # or a norm would be that of another vector than the one that is summed
    def clip(
        self,
        values: Mapping[str, Tensor],
        batch: Microbatches,
        clip: float,
        frozen: Container[str] = (),
    ) -> Clipped:
        """`values` has each client's trainable parameters, `[clients, ...]`, `frozen` ones too."""
        sums: dict[str, Tensor] = {}
        parts = []
        for piece in self._pieces(batch):
            gradients, hooks, *seen = self._gradients(values, piece)
            gradients = {name: each for name, each in gradients.items() if name not in frozen}
            with without_autocast(piece.y.device):
                squares = torch.stack([each.squared_norms() for each in gradients.values()]).sum(0)
                norms = squares.sqrt_().view(piece.weights.shape[:2])
                scales = clip_scales(norms, clip)
                totals = {name: each.weighted_sums(scales) for name, each in gradients.items()}
            for name, total in totals.items():
                total = hooks[name].shaped(total) if name in hooks else total.view_as(values[name])
                sums[name] = sums[name].add_(total) if name in sums else total
            parts.append((norms, *seen))
        return Clipped(sums, *(torch.cat(column, dim=1) for column in zip(*parts, strict=True)))

    def _pieces(self, batch: Microbatches) -> Iterator[Microbatches]:
        """Clipped sums add up, so a batch can be cut to fit in memory."""
        clients, count, rows = batch.weights.shape
        leaves = sum(p.nbytes for name, p in self._own.items() if name not in self._hooked)
        copy_bytes = 3 * (leaves + rows * self._example_bytes)
        room = _MOST_BYTES // (clients * copy_bytes)
        if batch.y.is_cpu:
            room = min(room, max(_CPU_BYTES // copy_bytes, _FEW_COPIES) // clients)
        pieces = -(-count // max(1, room))
        ends = [count * piece // pieces for piece in range(pieces + 1)]
        return (batch.part(first, last) for first, last in pairwise(ends))

    def _gradients(
        self, values: Mapping[str, Tensor], batch: Microbatches
    ) -> tuple[dict[str, GradientStack], dict[str, Hook], Tensor, Tensor]:
        shape = batch.weights.shape
        hooks = {name: kind(values[name].detach()) for name, kind in self._hooked.items()}
        leaves = {
            name: _repeated(value.detach(), shape[1]).requires_grad_()
            for name, value in values.items()
            if name not in hooks
        }
        by_id = {id(self._own[name]): hook for name, hook in hooks.items()}
        rules = _RULES | {f: partial(_route, by_id, _RULES.get(f)) for f in HOOKS}
        x = each_input(lambda tensor: tensor.flatten(0, 1), batch.x)
        predictions = program.forward(self._model, leaves, {}, x, rules)
        losses = self._losses(predictions, batch.y.flatten(0, 1), batch.sizes.ravel()).reshape(
            shape
        )

        handles = [handle for hook in hooks.values() for handle in hook.handles]
        wanted = [*leaves.values(), *handles, *self._own.values()]
        found = iter(torch.autograd.grad((losses * batch.weights).sum(), wanted, allow_unused=True))
        gradients: dict[str, GradientStack | None] = {
            name: None if (gradient := next(found)) is None else Dense(widened(gradient))
            for name in leaves
        }
        with without_autocast(batch.y.device):
            for name, hook in hooks.items():
                gradients[name] = hook.gradients(list(islice(found, len(hook.handles))))
        program.refuse_unbatched(self._own, list(found))
        present = {name: each for name, each in gradients.items() if each is not None}
        return present, hooks, losses.detach(), predictions.detach().unflatten(0, shape[:2])


def _repeated(values: Tensor, count: int) -> Tensor:
    """`[clients, ...]` as `[clients * count, ...]`. For one client, nothing is copied."""
    return values.unsqueeze(1).expand(-1, count, *values.shape[1:]).flatten(0, 1)


def _route(
    hooks: Mapping[int, Hook],
    usual: program.Rule | None,
    copies: program.Copies,
    input: Tensor,
    weight: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    rule = hooks.get(id(weight), usual)
    return NotImplemented if rule is None else rule(copies, input, weight, *args, **kwargs)
