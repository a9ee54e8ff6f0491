"""What a hook is given."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedsim.learning.batches import Batch

DEFAULT_MODEL_NAME = "model"
DEFAULT_OPTIMIZER = "default"


@dataclass(eq=False, repr=False, slots=True)
class Context:
    """The state of training, shared by all hooks. What does not apply is None.

    Attributes:
        optimizers: By name. A Learner's own is `default`.
        model_name: The Learner's, which starts the keys of `statistics`.
        round: In a federation, counted from 1. In the server's `on_fit_begin`, the number done.
        client: The client that is training, in a federation.
        epoch: Counted from 1. In `on_fit_begin`, the number done so far. None on the server.
        iteration: The batch's place in its pass, counted from 1.
        batch: Has `x`, `y` and `weights`, on the device.
        loss: The batch's mean loss, on the device.
        metrics: Of the epoch so far, or of the round.
        folder: The run folder. The built-in callbacks write under it.
        statistics: The round's row of statistics.csv, or what a StatisticsMonitor has measured.
        is_private: Whether the steps are taken by a private optimiser.
        is_stopping: Whether `stop` has been called.
    """

    model: nn.Module
    optimizers: dict[str, Any] = field(default_factory=dict)
    model_name: str = DEFAULT_MODEL_NAME
    round: int | None = None
    client: int | None = None
    epoch: int | None = None
    iteration: int | None = None
    batch: Batch | None = None
    prediction: Any = None
    loss: Tensor | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    is_training: bool = False
    folder: Path | None = None
    statistics: dict[str, float] | None = None
    is_private: bool = False
    is_stopping: bool = False

    def stop(self) -> None:
        """End after this batch or round. The hooks that close the epoch and the fit still run."""
        self.is_stopping = True
