"""MOON (Li et al., arXiv 2103.16257): a contrastive loss keeps features near the global model's."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fedsim.clients.methods.method import (
    CohortView,
    ExtraLoss,
    Method,
    Steps,
    Training,
    Weights,
    weights_of,
)
from fedsim.clients.methods.options import Name, NonNegative, Positive, check_options


@dataclass(frozen=True)
class Moon(Method):
    weight: NonNegative = 1.0  # the paper's mu
    temperature: Positive = 0.5
    layer: Name | None = None  # whose input is compared; by default, the last

    def __post_init__(self) -> None:
        check_options(self)

    def client_state(self, model: nn.Module) -> Weights:
        return weights_of(model)

    def fit_cohort(self, cohort: CohortView) -> Steps:
        loss = ExtraLoss(self.contrast, layer=self.layer, models=[cohort.received, cohort.state])
        cohort.state = yield Training(cohort.received, extra_loss=loss)
        return cohort.state

    def contrast(self, batch: Any) -> Tensor:
        z = batch.features.flatten(1)
        to_global, to_last = (F.cosine_similarity(z, other.flatten(1)) for other in batch.others)
        # Minus the log of the global model's share in a softmax over the two.
        return self.weight * F.softplus((to_last - to_global) / self.temperature)
