"""Clipping every microbatch's gradient with one forward and one backward pass.

Each microbatch runs in a lane of its own, so no layer can carry one into another's gradient.
Weights that only a tapped layer uses get their norms from factors. Every other parameter is a
separate leaf in each lane, which is right for any use of it: tied, recurrent, or in no layer.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.inputs import Inputs, each_input
from fedsim.kernels import float32_products, without_autocast
from fedsim.privacy.gradients import Dense, LaneGradients
from fedsim.privacy.norms import clip_scales
from fedsim.privacy.taps import TAPS, Tap
from fedsim.tensors import widened
from fedsim.vmap import images, program
from fedsim.vmap.losses import Losses, lane_losses
from fedsim.vmap.rules import RULES
from fedsim.vmap.trace import Trace

_CPU_BYTES, _MOST_BYTES = 2**28, 2**31
_FEW_LANES = 32  # below this, calls cost more than a CPU gains from small pieces
# Lanes here differ in their inputs and not in their weights, so vmap's own pooling is the best.
_RULES = {function: rule for function, rule in RULES.items() if function not in images.POOLS}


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


class OnePass:
    def __init__(self, model: nn.Module, losses: Losses, criterion: object, trace: Trace) -> None:
        """`losses` applies `criterion`."""
        self._model = model
        self._losses = partial(lane_losses, losses, criterion)
        self._example_bytes = trace.example_bytes
        self._own = {name: p for name, p in model.named_parameters() if name in trace.uses}
        self._tapped = {
            name: kind
            for name, uses in trace.uses.items()
            for function, kind in TAPS.items()
            if trace.only_as(name, function, position=1)
            and all(kind.takes(*use.args, **use.kwargs) for use in uses)
        }

    @float32_products()  # or a norm would be that of another vector than the one that is summed
    def clip(self, values: Mapping[str, Tensor], batch: Microbatches, clip: float) -> Clipped:
        """`values` has each client's trainable parameters, `[clients, ...]`."""
        sums: dict[str, Tensor] = {}
        parts = []
        for piece in self._pieces(batch):
            gradients, shapers, *seen = self._lane_gradients(values, piece)
            with without_autocast(piece.y.device):
                squares = torch.stack([each.squared_norms() for each in gradients.values()]).sum(0)
                norms = squares.sqrt_().view(piece.weights.shape[:2])
                scales = clip_scales(norms, clip)
                totals = {name: each.weighted_sums(scales) for name, each in gradients.items()}
            for name, total in totals.items():
                total = (
                    shapers[name].shaped(total) if name in shapers else total.view_as(values[name])
                )
                sums[name] = sums[name].add_(total) if name in sums else total
            parts.append((norms, *seen))
        return Clipped(sums, *(torch.cat(column, dim=1) for column in zip(*parts, strict=True)))

    def _pieces(self, batch: Microbatches) -> Iterator[Microbatches]:
        """Clipped sums add up, so a batch can be cut to fit in memory."""
        clients, count, rows = batch.weights.shape
        copies = sum(p.nbytes for name, p in self._own.items() if name not in self._tapped)
        lane_bytes = 3 * (copies + rows * self._example_bytes)
        room = _MOST_BYTES // (clients * lane_bytes)
        if batch.y.is_cpu:
            room = min(room, max(_CPU_BYTES // lane_bytes, _FEW_LANES) // clients)
        pieces = -(-count // max(1, room))
        ends = [count * piece // pieces for piece in range(pieces + 1)]
        return (batch.part(first, last) for first, last in pairwise(ends))

    def _lane_gradients(
        self, values: Mapping[str, Tensor], batch: Microbatches
    ) -> tuple[dict[str, LaneGradients], dict[str, Tap], Tensor, Tensor]:
        shape = batch.weights.shape
        taps = {name: kind(values[name].detach()) for name, kind in self._tapped.items()}
        leaves = {
            name: _for_each_lane(value.detach(), shape[1]).requires_grad_()
            for name, value in values.items()
            if name not in taps
        }
        by_id = {id(self._own[name]): tap for name, tap in taps.items()}
        rules = _RULES | {f: partial(_route, by_id, _RULES.get(f)) for f in TAPS}
        x = each_input(lambda tensor: tensor.flatten(0, 1), batch.x)
        predictions = program.forward(self._model, leaves, {}, x, rules)
        losses = self._losses(predictions, batch.y.flatten(0, 1), batch.sizes.ravel()).reshape(
            shape
        )

        handles = [handle for tap in taps.values() for handle in tap.handles]
        wanted = [*leaves.values(), *handles, *self._own.values()]
        found = iter(torch.autograd.grad((losses * batch.weights).sum(), wanted, allow_unused=True))
        gradients: dict[str, LaneGradients | None] = {
            name: None if (gradient := next(found)) is None else Dense(widened(gradient))
            for name in leaves
        }
        with without_autocast(batch.y.device):
            for name, tap in taps.items():
                gradients[name] = tap.lane_gradients(list(islice(found, len(tap.handles))))
        program.refuse_strays(self._own, list(found))
        present = {name: each for name, each in gradients.items() if each is not None}
        return present, taps, losses.detach(), predictions.detach().unflatten(0, shape[:2])


def _for_each_lane(values: Tensor, count: int) -> Tensor:
    """`[clients, ...]` as `[clients * count, ...]`. For one client, nothing is copied."""
    return values.unsqueeze(1).expand(-1, count, *values.shape[1:]).flatten(0, 1)


def _route(
    taps: Mapping[int, Tap],
    usual: program.Rule | None,
    lanes: program.Lanes,
    input: Tensor,
    weight: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    rule = taps.get(id(weight), usual)
    return NotImplemented if rule is None else rule(lanes, input, weight, *args, **kwargs)
