"""DP-SGD: how a batch is cut and clipped, and the optimiser that steps on the noised sum."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from fedsim.dpsgd.noise import NoiseSource, SecureNoise, with_noise
from fedsim.dpsgd.norms import clip_scales, finite, joint_norm
from fedsim.dpsgd.statistics import ClipStatistics
from fedsim.tensors import widened

PADDING = -1


@dataclass(frozen=True)
class Clipping:
    clip: float
    batch_size: float  # expected, never as drawn
    microbatch_size: int = 1

    def __post_init__(self) -> None:
        if not (self.clip > 0 and 0 < self.batch_size < math.inf):
            raise ValueError(f"clip and batch_size must be above 0, not as in {self}.")
        if not (isinstance(self.microbatch_size, int) and self.microbatch_size >= 1):
            raise ValueError(f"microbatch_size must be 1 or more, not {self.microbatch_size!r}.")

    @property
    def sensitivity(self) -> float:
        """An example that joins a slot replaces one clipped vector by another, which is twice."""
        return self.clip if self.microbatch_size == 1 else 2 * self.clip

    @property
    def divisor(self) -> float:
        if self.microbatch_size == 1:
            return self.batch_size
        return math.ceil(self.batch_size / self.microbatch_size)

    def microbatches(self, drawn: int, source: NoiseSource) -> np.ndarray:
        """Places in the batch, `[microbatches, rows]`, filled out with PADDING.

        Each example picks its slot on its own. Cutting the batch in order would let one added
        example shift every later one, and so change every slot.
        """
        if self.microbatch_size == 1 or not drawn:
            return np.arange(drawn)[:, None]
        return _grouped(source.integers(int(self.divisor), drawn))


def _grouped(groups: np.ndarray, width: int | None = None) -> np.ndarray:
    """A line for each group, with its places."""
    _, lines, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    table = np.full((len(sizes), width or sizes.max()), PADDING)
    table[np.arange(table.shape[1]) < sizes[:, None]] = np.argsort(lines, kind="stable")
    return table


def person_tables(persons: np.ndarray) -> list[np.ndarray]:
    """Tables of places in a batch, with a line for each person.

    A line is padded to the next power of two, so no person's rows decide another's padding.
    """
    _, lines, sizes = np.unique(persons, return_inverse=True, return_counts=True)
    widths, tables = (1 << np.frexp(sizes - 1)[1])[lines], []
    for width in np.unique(widths).tolist():
        places = np.flatnonzero(widths == width)
        table = _grouped(persons[places], width)
        tables.append(np.where(table == PADDING, PADDING, places[table]))
    return tables


def without_padding(table: np.ndarray) -> np.ndarray:
    """Padding repeats its microbatch's first row, so that it brings in nothing from another."""
    return np.where(table == PADDING, np.maximum(table[..., :1], 0), table)


@dataclass
class ClippedSum:
    """The sum of one step's clipped gradients, as it builds up."""

    clipping: Clipping
    slots: NoiseSource = field(default_factory=SecureNoise)
    spacing: float = 0.0  # of the grid to which the noised sum is rounded
    statistics: ClipStatistics = field(default_factory=ClipStatistics)
    # If this is a list, a microbatch that raises is noted in it and counts as zero. In a
    # federation, a client that failed instead would give that example away.
    errors: list[str] | None = None
    persons: np.ndarray | None = None  # of every row. Each one's mean gradient is a microbatch.
    _sums: dict[Tensor, Tensor] = field(default_factory=dict)  # by parameter

    def clip_and_add(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """One microbatch's gradients, clipped as one vector."""
        if gradients:
            norm = joint_norm(gradients.values())
            scale = clip_scales(norm, self.clipping.clip)
            self.add({p: widened(finite(each)) * scale for p, each in gradients.items()}, norm)

    def add(self, clipped: Mapping[Tensor, Tensor], norms: Tensor) -> None:
        """The sum of some microbatches that are clipped already. `norms` are from before."""
        for parameter, total in clipped.items():
            before = self._sums.get(parameter)
            self._sums[parameter] = total.contiguous() if before is None else before.add_(total)
        self.statistics.count(norms, self.clipping.clip)

    def clear(self) -> None:
        self._sums = {}

    def release(self, noise: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """The noised mean for each parameter in `noise`, whether or not it had a gradient."""
        sums, self._sums = self._sums, {}
        if sums:
            self.statistics.add(ClipStatistics(signal=joint_norm(sums.values())))
        means = {}
        for parameter, piece in noise.items():
            total = sums[parameter] if parameter in sums else widened(torch.zeros_like(parameter))
            total = with_noise(total, piece.view_as(total), self.spacing)
            means[parameter] = total.div_(self.clipping.divisor).to(parameter.dtype)
        return means


class PrivateOptimizer:
    """Clips each microbatch's gradient, and steps on `(their sum + noise) / divisor`.

    It neither draws batches nor counts epsilon. For the usual guarantee, batches must be Poisson
    samples, and the noise Gaussian with a deviation of the noise multiplier times `sensitivity`.

    Args:
        optimizer: Takes the steps. Build a scheduler on this one.
        clip: The largest norm of a microbatch's gradient, over all parameters together.
        batch_size: The expected size of a batch. The drawn size is private, so it divides nothing.
        microbatch_size: Above 1, examples fall at random into `ceil(batch_size / microbatch_size)`
            slots, and a slot's gradient is its sum over `microbatch_size`.
        one_pass: False makes a Learner loop over microbatches: the same result, slowly.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        clip: float,
        batch_size: float,
        microbatch_size: int = 1,
        *,
        one_pass: bool = True,
    ) -> None:
        self.optimizer = optimizer
        self.one_pass = one_pass
        self._sum = ClippedSum(Clipping(clip, batch_size, microbatch_size))

    @property
    def microbatch_size(self) -> int:
        return self._sum.clipping.microbatch_size

    @property
    def sensitivity(self) -> float:
        """How far one example, added or removed, can move the clipped sum."""
        return self._sum.clipping.sensitivity

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    def zero_microbatch_grad(self) -> None:
        self.optimizer.zero_grad(set_to_none=True)

    def zero_grad(self) -> None:
        """Also forget the microbatches since the last step."""
        self.zero_microbatch_grad()
        self._sum.clear()

    @torch.no_grad()
    def microbatch_step(self) -> None:
        """Clip what is in `.grad` as one vector, and add it to the sum. Not finite counts as 0."""
        trained = (parameter for parameter in self._parameters() if parameter.requires_grad)
        self._sum.clip_and_add({p: p.grad.to_dense() for p in trained if p.grad is not None})

    @torch.no_grad()
    def step(self, dp_noise: Tensor | None = None) -> None:
        """`dp_noise` is flat, over this optimiser's parameters in order. Frozen ones get none."""
        parameters = self._parameters()
        if dp_noise is None:
            raise ValueError("A private step needs dp_noise. To clip without noise, pass zeros.")
        sizes = [parameter.numel() for parameter in parameters]
        if dp_noise.shape != (sum(sizes),):
            raise ValueError(
                f"dp_noise must be a flat tensor of {sum(sizes)} values, one for each that the "
                f"optimizer holds, not shape {tuple(dp_noise.shape)}."
            )
        pieces = zip(parameters, dp_noise.split(sizes), strict=True)
        means = self._sum.release({p: noise for p, noise in pieces if p.requires_grad})
        for parameter in parameters:
            parameter.grad = means.get(parameter)
        self.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]


def clipped_sum_of(optimizer: PrivateOptimizer) -> ClippedSum:
    """The package's own way in, for ghost clipping and for a simulation's seeded slots."""
    return optimizer._sum
