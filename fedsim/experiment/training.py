"""The `[client]`, `[server]` and `[faults]` tables."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, WithJsonSchema, field_validator, model_validator

from fedsim.experiment.optimizing import OptimizerSettings, ScheduleSettings
from fedsim.experiment.sections import OR_NONE, Count, Fraction, Named, Section


class MethodSettings(Named):
    model_config = ConfigDict(extra="allow")

    name: str
    """The client method. Other keys are its options."""


class CallbackSettings(Named):
    model_config = ConfigDict(extra="allow")

    name: str
    """The callback. Other keys are its options."""


class ClientSettings(Section):
    epochs: Count | None = None
    """Passes over the client's rows in a round. 1 unless `steps` is given."""
    steps: Count | None = None
    """Batches in a round, instead of `epochs`."""
    batch_size: Count = 32
    """Examples in a step. Under sample-level privacy, the expected number."""
    sample_weights: Annotated[Any, OR_NONE, WithJsonSchema({"type": ["string", "array"]})] = None
    """`balanced`, a list with a weight for each class, or a `.npy` file with one for each row."""
    optimizer: OptimizerSettings = OptimizerSettings()
    """A client's optimiser. Its state starts afresh in every round."""
    schedule: Annotated[ScheduleSettings | None, OR_NONE] = None
    """How the clients' learning rate changes over the rounds."""
    method: Annotated[MethodSettings | None, OR_NONE] = None
    """What a client does with the model, beyond training it and sending it back."""
    callbacks: Annotated[list[CallbackSettings] | None, OR_NONE] = None
    """Called as a client trains. Each client gets its own copy of each."""

    @field_validator("sample_weights")
    @classmethod
    def _check_weights(cls, value: Any) -> Any:
        is_list = type(value) is list and any(value)
        if is_list and all(type(w) in (int, float) and 0 <= w < math.inf for w in value):
            return value
        if value in (None, "balanced") or (isinstance(value, str) and value.endswith(".npy")):
            return value
        raise ValueError(
            f'should be "balanced", a list of weights from 0 up, or a .npy file, not {value!r}'
        )

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("give epochs or steps, not both")
        return self


class StrategySettings(Named):
    model_config = ConfigDict(extra="allow")

    name: str = "FedAvg"
    """The Flower strategy. Other keys are its options."""


class ServerSettings(Section):
    strategy: StrategySettings = StrategySettings()
    """How the clients' replies become the next model."""
    optimizer: Annotated[OptimizerSettings | None, OR_NONE] = None
    """Steps on the pseudo-gradient, with the strategy left at FedAvg."""
    schedule: Annotated[ScheduleSettings | None, OR_NONE] = None
    """How the rate of `server.optimizer` changes over the rounds."""
    clients_per_round: Count | None = None
    """The size of a cohort, by default all clients. At the client level, the expected size."""
    evaluate_every: Count = 10
    """Rounds between scores on the test data. The last round is always scored."""
    callbacks: Annotated[list[CallbackSettings] | None, OR_NONE] = None
    """Called around the run, and around each round."""

    @model_validator(mode="after")
    def _check_optimizer(self) -> Self:
        if self.optimizer and (self.strategy.name != "FedAvg" or self.strategy.options):
            raise ValueError(f"optimizer takes the place of {self.strategy.name}. Remove one")
        if self.schedule and not self.optimizer:
            raise ValueError('schedule needs an optimizer. For FedAvg, add optimizer = "sgd"')
        return self


class FaultSettings(Section):
    dropout: Fraction = 0.0
    """The chance that a picked client misses its round."""
    hostile: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of clients that attack. They are the same ones throughout."""
    attack: Literal["scale", "flip"] = "scale"
    """`scale` multiplies their updates. `flip` trains on class `classes - 1 - k` in place of k."""
    scale: float = -10.0
    """What the attack `scale` multiplies an update by."""

    @model_validator(mode="after")
    def _check_attack(self) -> Self:
        if self.attack == "flip" and self.scale != FaultSettings.model_fields["scale"].default:
            raise ValueError('scale needs attack = "scale". Remove one of them')
        is_tuned = self.attack == "flip" or "scale" in self.model_fields_set
        if is_tuned and "hostile" not in self.model_fields_set:
            raise ValueError("an attack needs hostile, the share of clients that make it")
        return self
