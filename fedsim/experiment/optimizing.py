"""An optimiser's table, and its schedule over the rounds."""

import logging
import math
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from fedsim.experiment.sections import Count, Fraction, Named, Positive

if TYPE_CHECKING:
    from fedsim.learning.optimizers.configs import OptimizerConfig

logger = logging.getLogger(__name__)


class OptimizerSettings(Named):
    model_config = ConfigDict(extra="allow")

    name: Literal["sgd", "adam", "lamb"] = "sgd"
    """The optimiser. Other keys are its options."""
    lr: Positive | None = None
    """The learning rate. By default 0.001, but for `sgd` 0.05 at clients and 1 at the server."""

    @model_validator(mode="before")
    @classmethod
    def _from_config(cls, value: Any) -> Any:
        if isinstance(value, dict | str):
            return value
        from fedsim.learning.optimizers.configs import OptimizerConfig  # imports torch

        return options_of(value) if isinstance(value, OptimizerConfig) else value

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.options:
            self.config(sgd_lr=1.0)
        return self

    def config(self, sgd_lr: float) -> "OptimizerConfig":
        from fedsim.learning.optimizers.configs import CONFIGS, from_options  # imports torch

        lr = self.lr or (sgd_lr if self.name == "sgd" else CONFIGS[self.name].lr)
        return from_options(self.name, {"lr": lr, **self.options})


def options_of(config: "OptimizerConfig") -> dict[str, Any]:
    groups = [{**group, "params": list(group["params"])} for group in config.params]
    return {"name": config.name, **config.defaults, **({"params": groups} if groups else {})}


class ScheduleSettings(Named):
    name: Literal["constant", "linear", "cosine", "exponential", "steps"] = "constant"
    """How the rate falls after the warm-up."""
    warmup: Annotated[int, Field(ge=0)] = 0
    """Rounds in which the rate first rises, in equal steps."""
    rounds: Count | None = None
    """For `linear` and `cosine`, the last round of the fall. By default, the experiment's last."""
    final: Fraction | None = None
    """For `linear` and `cosine`, the share of the rate left after the fall. By default, 0."""
    factor: Annotated[float, Field(gt=0, le=1)] | None = None
    """Multiplies the rate after every round for `exponential`, and after some for `steps`."""
    after: Annotated[list[Count], Field(min_length=1)] | None = None
    """For `steps`, the rounds after which the rate falls."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        needed = {"exponential": ["factor"], "steps": ["factor", "after"]}.get(self.name, [])
        allowed = ["rounds", "final"] if self.name in ("linear", "cosine") else needed
        for key in ("rounds", "final", "factor", "after"):
            if getattr(self, key) is None and key in needed:
                raise ValueError(f"{self.name} needs {key}")
            if getattr(self, key) is not None and key not in allowed:
                raise ValueError(f"{self.name} takes no {key}. Remove it")
        return self

    def ending_at(self, rounds: int) -> Self:
        falls = self.name in ("linear", "cosine")
        if falls and (self.rounds or rounds) < rounds and not self.final:
            logger.warning("A schedule's rate is 0 after round %d. Raise its rounds.", self.rounds)
        return self.model_copy(update={"rounds": self.rounds or rounds}) if falls else self

    def factor_in(self, round: int) -> float:
        """What multiplies the rate in that round, counted from 1."""
        done = round - 1 - self.warmup
        if done < 0:
            return round / (self.warmup + 1)
        if self.factor is not None:
            return self.factor ** (sum(round > r for r in self.after) if self.after else done)
        if self.rounds is None:
            return 1.0
        progress, final = min(1, done / max(1, self.rounds - self.warmup)), self.final or 0
        left = 1 - progress if self.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return final + (1 - final) * left
