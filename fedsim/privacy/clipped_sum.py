"""The sum of one step's clipped gradients, as it builds up."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedsim.privacy.chance import Chance, SecureChance
from fedsim.privacy.clipping import Clipping
from fedsim.privacy.norms import clip_scales, finite, joint_norm
from fedsim.privacy.tally import Tally


@dataclass
class ClippedSum:
    clipping: Clipping
    slots: Chance = field(default_factory=SecureChance)
    tally: Tally = field(default_factory=Tally)
    # If this is a list, a microbatch that raises is noted in it and counts as zero. In a
    # federation, a client that failed instead would give that example away.
    errors: list[str] | None = None
    _sums: dict[Tensor, Tensor] = field(default_factory=dict)  # by parameter

    def clip_and_add(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """One microbatch's gradients, clipped as one vector."""
        if gradients:
            norm = joint_norm(gradients.values())
            scale = clip_scales(norm, self.clipping.clip)
            self.add({p: finite(gradient) * scale for p, gradient in gradients.items()}, norm)

    def add(self, clipped: Mapping[Tensor, Tensor], norms: Tensor) -> None:
        """The sum of some microbatches that are clipped already. `norms` are from before."""
        for parameter, total in clipped.items():
            before = self._sums.get(parameter)
            self._sums[parameter] = total.contiguous() if before is None else before.add_(total)
        self.tally.count(norms, self.clipping.clip)

    def clear(self) -> None:
        self._sums = {}

    def release(self, noise: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """The noised mean for each parameter in `noise`, whether or not it had a gradient."""
        sums, self._sums = self._sums, {}
        if sums:
            self.tally.add(Tally(signal=joint_norm(sums.values())))
        means = {}
        for parameter, piece in noise.items():
            total = sums[parameter] if parameter in sums else torch.zeros_like(parameter)
            means[parameter] = total.add_(piece.view_as(total).to(total)).div_(
                self.clipping.divisor
            )
        return means
