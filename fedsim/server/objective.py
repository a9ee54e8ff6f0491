"""What a run minimises, and what it reports of a model's predictions."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedsim.data.federation import Target
from fedsim.learning.batches import Criterion, example_losses


@dataclass(frozen=True)
class Objective:
    target: Target
    criterion: Criterion

    @property
    def metrics(self) -> tuple[str, ...]:
        """Their names, as in the columns `test_{name}`."""
        return "loss", "accuracy"

    def measure(self, prediction: Any, y: Tensor) -> dict[str, Tensor]:
        """Values for each example, from which `Scores` works out the metrics."""
        hits = prediction.argmax(dim=1) == y
        return {"loss": example_losses(self.criterion, prediction, y), "accuracy": hits, "label": y}
