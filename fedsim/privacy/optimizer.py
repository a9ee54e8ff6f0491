"""The private optimiser: any torch optimiser, stepping on clipped and noised gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fedsim.privacy.clipping import ClippedSum, Clipping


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
    """The package's own way in, for one-pass clipping and for a simulation's seeded slots."""
    return optimizer._sum
