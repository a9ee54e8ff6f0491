"""The `[privacy]` table."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedsim.experiment.sections import Count, NonNegative, Positive, Section


class Calibration(Section):
    rounds: Count
    """The rounds for which the noise was calibrated."""
    epsilon: Positive
    """The budget for which it was calibrated."""


class PrivacySettings(Section):
    level: Literal["sample", "client", "local"]
    """What is protected: an example, a client's data, or a client's data from the server too."""
    epsilon: Positive | None = None
    """The budget. The noise is calibrated to it. Beside `noise_multiplier`, it is a limit."""
    noise_multiplier: NonNegative | None = None
    """The noise's deviation over the sensitivity. 0 clips alone, and protects nothing."""
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    """The guarantee's delta. Keep it below one over the number of examples, or of clients."""
    clip: Positive | Literal["adaptive"] = 1.0
    """The largest norm of a gradient or an update. Only the client level takes `adaptive`."""
    microbatch_size: Count = 1
    """At the sample level, how many examples are clipped together, on average."""
    count_noise: Positive | None = None
    """The noise on an adaptive clip's count. A twentieth of the expected cohort by default."""
    secure: bool = False
    """Draw noise, batches and secret cohorts that no seed reproduces."""
    calibrated_for: Calibration | None = None
    """Filled in when a resumed run raises `rounds` or `epsilon`, since its noise stays the same."""

    @field_validator("clip", mode="before")
    @classmethod
    def _check_clip(cls, clip: Any) -> Any:
        if clip != "adaptive" and not (type(clip) in (int, float) and 0 < clip < math.inf):
            raise ValueError(f'should be a number above 0 or "adaptive", not {clip!r}')
        return clip

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.epsilon is None and self.noise_multiplier is None:
            raise ValueError("give epsilon or noise_multiplier")
        if self.epsilon is not None and self.noise_multiplier == 0:
            raise ValueError("no epsilon holds without noise. Remove it, or noise_multiplier")
        if self.clip == "adaptive" and self.level != "client":
            raise ValueError('an adaptive clip needs level = "client". Give clip a number')
        if self.count_noise is not None and self.clip != "adaptive":
            raise ValueError('count_noise needs clip = "adaptive"')
        if self.microbatch_size != 1 and self.level != "sample":
            raise ValueError('microbatch_size needs level = "sample". Remove it')
        return self
