"""The `[client]` and `[server]` tables."""

from typing import Literal, Self

from pydantic import ConfigDict, model_validator

from fedsim.experiment.sections import Count, Fraction, Named, NonNegative, Positive, Section


class OptimizerSettings(Named):
    name: Literal["sgd"] = "sgd"
    """`torch.optim.SGD`. Its momentum starts afresh in every round."""
    lr: Positive = 0.05
    """The learning rate."""
    momentum: Fraction = 0.0
    """As in torch."""
    dampening: Fraction = 0.0
    """As in torch."""
    nesterov: bool = False
    """As in torch."""
    weight_decay: NonNegative = 0.0
    """As in torch."""

    @model_validator(mode="after")
    def _check_nesterov(self) -> Self:
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("nesterov needs a momentum above 0, and no dampening")
        return self


class ClientSettings(Section):
    epochs: Count | None = None
    """Passes over the client's rows in a round. 1 unless `steps` is given."""
    steps: Count | None = None
    """Batches in a round, instead of `epochs`."""
    batch_size: Count = 32
    """An epoch's last batch may be smaller."""
    optimizer: OptimizerSettings = OptimizerSettings()

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("give epochs or steps, not both")
        return self


class StrategySettings(Named):
    model_config = ConfigDict(extra="allow")

    name: str = "FedAvg"
    """A Flower strategy, or `file.py:function`. Other keys are its options."""


class ServerSettings(Section):
    strategy: StrategySettings = StrategySettings()
    clients_per_round: Count | None = None
    """The size of a round's cohort. All clients by default."""
    evaluate_every: Count = 10
    """Rounds between scores on the test data. The last round is always scored."""
