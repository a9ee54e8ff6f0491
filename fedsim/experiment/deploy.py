"""The `[deploy]` table."""

from typing import Annotated

from pydantic import Field

from fedsim.experiment.sections import Count, Section


class DeploySettings(Section):
    round_seconds: Annotated[float, Field(gt=0, le=1e7)] = 600.0
    """How long a round waits for replies, and how long a run waits for its sites to join."""
    min_replies: Count = 1
    """With fewer sound replies than this, a round leaves the model as it was."""
    max_examples: Count = 100_000_000
    """The most training examples that a site may claim, and so the most weight."""
