"""Bounding the gradient's norm."""

from torch.nn.utils import clip_grad_norm_

from fedsim.learning.callbacks.context import Context
from fedsim.learning.callbacks.options import number


class GradientClipping:
    """Scales the gradient down to `max_norm` before each step, over all parameters together.

    It gives no privacy. With a private optimiser it acts on the noised gradient.
    """

    def __init__(self, max_norm: float = 1, norm_type: float = 2) -> None:
        self.max_norm = number("max_norm", max_norm)
        self.norm_type = number("norm_type", norm_type)

    def on_train_batch_before_step(self, context: Context) -> None:
        clip_grad_norm_(context.model.parameters(), self.max_norm, self.norm_type)
