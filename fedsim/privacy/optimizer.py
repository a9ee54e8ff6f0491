"""The private optimiser: any torch optimiser, stepping on clipped and noised gradients."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from fedsim.privacy.chance import Chance, SecureChance
from fedsim.privacy.clipping import Clipping
from fedsim.privacy.norms import clip_scales, finite
from fedsim.privacy.tally import Tally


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
        self._clipping = Clipping(clip, batch_size, microbatch_size)
        self._chance: Chance = SecureChance()  # of the slots; a simulation sets its own
        self._sums: dict[Tensor, Tensor] = {}
        self._tally = Tally()

    @property
    def microbatch_size(self) -> int:
        return self._clipping.microbatch_size

    @property
    def sensitivity(self) -> float:
        """How far one example, added or removed, can move the clipped sum."""
        return self._clipping.sensitivity

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    def zero_microbatch_grad(self) -> None:
        self.optimizer.zero_grad(set_to_none=True)

    def zero_grad(self) -> None:
        """Also forget the microbatches since the last step."""
        self.zero_microbatch_grad()
        self._sums = {}

    @torch.no_grad()
    def microbatch_step(self) -> None:
        """Clip what is in `.grad` as one vector, and add it to the sum. Not finite counts as 0."""
        gradients = {
            p: p.grad.to_dense()
            for p in self._parameters()
            if p.requires_grad and p.grad is not None
        }
        if gradients:
            norm = torch.stack([torch.linalg.vector_norm(g) for g in gradients.values()]).norm()
            scale = clip_scales(norm, self._clipping.clip)
            self._add(((p, finite(g) * scale) for p, g in gradients.items()), norm)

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
        sums, self._sums = self._sums, {}
        if sums:
            lengths = [torch.linalg.vector_norm(total) for total in sums.values()]
            self._tally.add(Tally(signal=torch.stack(lengths).norm()))
        for parameter, noise in zip(parameters, dp_noise.split(sizes), strict=True):
            parameter.grad = None
            if parameter.requires_grad:
                total = sums[parameter] if parameter in sums else torch.zeros_like(parameter)
                total.add_(noise.view(parameter.shape).to(total)).div_(self._clipping.divisor)
                parameter.grad = total
        self.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _microbatches(self, drawn: int) -> np.ndarray:
        return self._clipping.microbatches(drawn, self._chance)

    def _add(self, clipped: Iterable[tuple[Tensor, Tensor]], norms: Tensor) -> None:
        for parameter, total in clipped:
            before = self._sums.get(parameter)
            self._sums[parameter] = total.contiguous() if before is None else before.add_(total)
        self._tally.count(norms, self._clipping.clip)
